"""Reads a model whose weights are sharded or offloaded, without the engine that trains it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed
from training.models.blocks import blocks_of
from training.models.wrappers import WrappedModel

Model = TypeVar("Model", bound=WrappedModel)


class Weights(Generic[Model]):
    """A model and its twin: the same modules with no weights, and without the hooks by which ZeRO communicates.

    The twin borrows the weights whole, or with `by_block` each block for the length of its pass. All ranks enter a
    loan together, and each may then run any number of passes.
    """

    def __init__(self, model: Model, ranks: Ranks, in_place: bool, by_block: bool) -> None:
        self.model, self.twin = model, _weightless_copy(model, ranks.device)
        self._ranks, self._in_place, self.by_block = ranks, in_place, by_block
        self._streamed: list[list[str]] = []

    def reading(self) -> Any:
        """A context with a model that runs without gradients. The ranks of a replica must run the same passes."""
        return nullcontext(self.model) if self._in_place else self.lent()

    @contextmanager
    def lent(self, dtype: torch.dtype | None = None) -> Iterator[Model]:
        """The twin, on this rank's device. The engine sees none of its passes."""
        pairs = self._pairs(self.twin)
        blocks = self._blocks_without_gradients() if self.by_block else []
        self._streamed = _names_by_block(self.twin, blocks)
        streamed = {name for names in self._streamed for name in names}
        with ExitStack() as stack:
            stack.enter_context(self._loan([pairs[name] for name in pairs if name not in streamed], dtype))
            for block, names in zip(blocks, self._streamed, strict=True):
                stack.enter_context(self._loan_per_pass(block, [pairs[name] for name in names], dtype, blocks[0]))
            yield self.twin
            self.keep_in_step()

    def keep_in_step(self) -> None:
        """Inside a loan, before any other collective: hand out shards for as long as another rank runs passes."""
        own = dict(self.model.named_parameters()) if self._streamed else {}
        while self._streamed and self._ranks.any(False):
            for names in self._streamed:
                with _whole([own[name] for name in names]):
                    pass

    def on_host(self) -> Model | None:
        """A whole copy for rank 0 to save. No more than a block is gathered on a device at a time."""
        copied = _weightless_copy(self.twin, torch.device("cpu"))
        pairs, groups = self._pairs(copied), _names_by_block(copied, blocks_of(copied.transformer))
        in_blocks = {name for names in groups for name in names}
        for names in [*groups, *([name] for name in pairs if name not in in_blocks)]:
            with _whole([pairs[name][0] for name in names]) as tensors:
                for name, tensor in zip(names if self._ranks.is_main else (), tensors, strict=False):
                    pairs[name][1].data = tensor.cpu()
        return copied if self._ranks.is_main else None

    def _pairs(self, borrower: Model) -> dict[str, tuple[nn.Parameter, nn.Parameter]]:
        own = dict(self.model.named_parameters())
        return {name: (own[name], borrowed) for name, borrowed in borrower.named_parameters()}

    def _blocks_without_gradients(self) -> list[nn.Module]:
        """A backward pass needs the blocks that it runs through, so those stay."""
        blocks = blocks_of(self.twin.transformer)
        probed = (index for index, block in enumerate(blocks) if any(each.requires_grad for each in block.parameters()))
        return blocks[: next(probed, len(blocks))] if torch.is_grad_enabled() else blocks

    @contextmanager
    def _loan(self, pairs: Sequence[tuple[nn.Parameter, nn.Parameter]], dtype: torch.dtype | None) -> Iterator[None]:
        with _whole([own for own, _ in pairs]) as tensors:
            try:
                for (_, borrower), tensor in zip(pairs, tensors, strict=True):
                    borrower.data = tensor.to(self._ranks.device, dtype or tensor.dtype)
                yield
            finally:
                for _, borrower in pairs:
                    borrower.data = borrower.new_empty(0)

    @contextmanager
    def _loan_per_pass(
        self, block: nn.Module, pairs: list[tuple[nn.Parameter, nn.Parameter]], dtype: Any, first: nn.Module
    ) -> Iterator[None]:
        def borrow(*_: Any) -> None:
            if block is first:
                self._ranks.any(True)  # ranks that are done wait for this in `keep_in_step`
            loan.enter_context(self._loan(pairs, dtype))

        with (
            ExitStack() as loan,
            block.register_forward_pre_hook(borrow),
            block.register_forward_hook(lambda *_: loan.close(), always_call=True),
        ):
            yield


def is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


@contextmanager
def _whole(parameters: Sequence[nn.Parameter]) -> Iterator[Iterable[Tensor]]:
    sharded = list(filter(is_sharded, parameters))
    with load_deepspeed().zero.GatheredParameters(sharded, enabled=bool(sharded)):
        yield [_joined(parameter) for parameter in parameters]


def _joined(parameter: Any) -> Tensor:
    """All of a matrix that tensor parallelism has split."""
    if not hasattr(parameter, "gather_params"):
        return parameter.data
    holder = nn.Parameter(parameter.data, requires_grad=False)  # AutoTP gathers in place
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
