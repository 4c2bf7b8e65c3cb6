"""Reads a model whose weights are sharded or offloaded, without the engine that trains it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from training.engine.host_memory import Spill
from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed
from training.models.blocks import blocks_of
from training.models.lora.layers import is_lora
from training.models.shards import is_sharded
from training.models.stored_weights import StoredWeights, stored_weights
from training.models.wrappers import WrappedModel

Model = TypeVar("Model", bound=WrappedModel)
# For a trained parameter, fp32 values to save in its place, if there are any. All ranks call it together.
Finer = Callable[[nn.Parameter], Tensor | None]


class _Pair(NamedTuple):
    own: nn.Parameter
    copy: nn.Parameter


class Weights(Generic[Model]):
    """A model and its unsharded copy: the same modules with no weights, and none of ZeRO's hooks.

    Weights are gathered into the copy whole, or with `by_block` each block for the length of its pass. All ranks start
    to gather together, and each may then run any number of passes.
    """

    def __init__(self, model: Model, ranks: Ranks, in_place: bool, by_block: bool) -> None:
        self.model = model
        self.unsharded = _weightless_copy(model, ranks.device)
        self.by_block = by_block
        self._ranks = ranks
        self._in_place = in_place
        self._streamed: list[list[str]] = []

    def reading(self) -> AbstractContextManager[Model]:
        """A context with a model that runs without gradients. The ranks of a replica must run the same passes."""
        return nullcontext(self.model) if self._in_place else self.gathered()

    @contextmanager
    def gathered(self, dtype: torch.dtype | None = None) -> Iterator[Model]:
        """The unsharded copy with its weights, on this rank's device. The engine sees none of its passes."""
        pairs = self._pairs(self.unsharded)
        blocks = self._blocks_without_gradients() if self.by_block else []
        self._streamed = _names_by_block(self.unsharded, blocks)
        streamed = {name for names in self._streamed for name in names}
        with ExitStack() as stack:
            stack.enter_context(self._fill([pairs[name] for name in pairs if name not in streamed], dtype))
            for block, names in zip(blocks, self._streamed, strict=True):
                stack.enter_context(self._fill_per_pass(block, [pairs[name] for name in names], dtype, blocks[0]))
            yield self.unsharded
            self.keep_in_step()

    def keep_in_step(self) -> None:
        """Inside `gathered`, before any other collective: hand out shards for as long as another rank runs passes."""
        own = dict(self.model.named_parameters()) if self._streamed else {}
        while self._streamed and self._ranks.any(False):
            for names in self._streamed:
                with whole_values([own[name] for name in names]):
                    pass

    def on_host(
        self,
        finer: Finer = lambda _: None,
        as_run: bool = False,
        wanted: Callable[[str], bool] = lambda _: True,
        spill_to: Path | None = None,
    ) -> Model | None:
        """A whole copy for rank 0 to save, no coarser than the files that the model came from, unless `as_run`.

        No more than a block is gathered on a device at a time. Parameters whose names are not `wanted` stay empty.
        What host memory has no room for lies in files in `spill_to`.
        """
        spill = spill_to and Spill(spill_to)
        copied = _weightless_copy(self.unsharded, torch.device("cpu"))
        stored = StoredWeights(copied.transformer.dtype) if as_run else stored_weights(copied.transformer)
        pairs = self._pairs(copied)
        groups = _names_by_block(copied, blocks_of(copied.transformer))
        in_blocks = {name for names in groups for name in names}
        for group in [*groups, *([name] for name in pairs if name not in in_blocks)]:
            names = list(filter(wanted, group))
            with whole_values([pairs[name].own for name in names]) as tensors:
                for name, tensor in zip(names, tensors, strict=True):
                    own, target = pairs[name]
                    exact = _joined(own, finer(own) if own.requires_grad else None)
                    value = tensor if exact is None else exact
                    if not self._ranks.is_main:
                        continue
                    if is_lora(name):
                        target.data = value.cpu()
                    else:
                        target.data = stored.restored(name.removeprefix("transformer."), value, own.dtype)
                    is_a_copy = is_sharded(own) or target.data_ptr() != own.data_ptr()
                    if spill and is_a_copy:
                        target.data = spill.kept(target.data)
        stored.restore_the_rest(copied.transformer)
        return copied if self._ranks.is_main else None

    def _pairs(self, target: Model) -> dict[str, _Pair]:
        own = dict(self.model.named_parameters())
        return {name: _Pair(own[name], other) for name, other in target.named_parameters()}

    def _blocks_without_gradients(self) -> list[nn.Module]:
        """A backward pass needs the blocks that it runs through, so those stay."""
        blocks = blocks_of(self.unsharded.transformer)
        probed = (index for index, block in enumerate(blocks) if any(each.requires_grad for each in block.parameters()))
        return blocks[: next(probed, len(blocks))] if torch.is_grad_enabled() else blocks

    @contextmanager
    def _fill(self, pairs: Sequence[_Pair], dtype: torch.dtype | None) -> Iterator[None]:
        with whole_values([own for own, _ in pairs]) as tensors:
            try:
                for (_, target), tensor in zip(pairs, tensors, strict=True):
                    target.data = tensor.to(self._ranks.device, dtype or tensor.dtype)
                yield
            finally:
                for _, target in pairs:
                    target.data = target.new_empty(0)

    @contextmanager
    def _fill_per_pass(
        self, block: nn.Module, pairs: list[_Pair], dtype: torch.dtype | None, first: nn.Module
    ) -> Iterator[None]:
        def fill(*_: Any) -> None:
            if block is first:
                self._ranks.any(True)  # ranks that are done wait for this in `keep_in_step`
            filled.enter_context(self._fill(pairs, dtype))

        with (
            ExitStack() as filled,
            block.register_forward_pre_hook(fill),
            block.register_forward_hook(lambda *_: filled.close(), always_call=True),
        ):
            yield


@contextmanager
def whole_values(parameters: Sequence[nn.Parameter]) -> Iterator[Iterable[Tensor]]:
    """Of weights that ZeRO-3 has sharded, that are split, or that another stage has. All ranks call it together."""
    sharded = list(filter(is_sharded, parameters))
    with load_deepspeed().zero.GatheredParameters(sharded, enabled=bool(sharded)):
        yield [_joined(parameter, parameter.data) for parameter in parameters]


def _joined(parameter: Any, values: Tensor | None) -> Any:
    """All of a weight that the ranks of a replica hold between them, from this rank's `values` of it."""
    if hasattr(parameter, "from_owner"):
        return parameter.from_owner(values)
    if values is None or not hasattr(parameter, "gather_params"):
        return values
    holder = nn.Parameter(values, requires_grad=False)  # AutoTP gathers in place
    parameter.gather_params([holder])
    return holder.data


def _names_by_block(model: nn.Module, blocks: Sequence[nn.Module]) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [[names[parameter] for parameter in block.parameters()] for block in blocks]


def _weightless_copy(model: Model, device: torch.device) -> Model:
    stand_ins = {
        id(parameter): nn.Parameter(torch.empty(0, dtype=parameter.dtype, device=device), requires_grad=False)
        for parameter in model.parameters()
    }
    # The dicts themselves are shared, because moving or casting a model replaces its buffers.
    return copy.deepcopy(model, stand_ins | {id(module._buffers): module._buffers for module in model.modules()})
