"""Cuts a model into the stages of a pipeline, whatever its family.

Every rank keeps all the modules and runs the model's own forward pass. Another stage's blocks hand their input on, its
weights are zeros that take no memory, and the hidden states are swapped in where this stage's blocks begin.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed, replica_group
from training.engine.weights import Model, Weights, whole_values
from training.errors import UserError
from training.models.agreement import agree
from training.models.blocks import blocks_of
from training.models.heads import HeadOutput, LogProbHead
from training.models.rounding import is_finer
from training.models.self_check import probe_states
from training.models.shards import whole_shape
from training.models.stored_weights import narrow_the_rest
from training.models.wrappers import LanguageModel, WrappedModel

_WAY_OUT = "ZeRO-3 shards any model."
_SHARE_THROUGH_THE_HEAD = 0.5  # of a pass's tokens. A fixed one, as a run must resume with the same cuts.
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)

Owners = dict[nn.Parameter, tuple[int, ...]]  # the stages that use each weight; more than one if it is tied


class _Trace(NamedTuple):
    """What a pass of the whole model has shown."""

    hidden: list[Tensor]  # what each block was given, and last the model's `probe_states`
    is_late: dict[str, bool]  # by the name of each module that ran: whether the first block had begun
    extra_outputs: dict[int, int]  # of the blocks that return a tuple


class StagedWeights(Weights[Model]):
    """A pass of `model` outside `scheduled` goes through the stages in turn, and all of them get its result."""

    def __init__(self, model: Model, ranks: Ranks, cuts: Sequence[int], owners: Owners, trace: _Trace) -> None:
        super().__init__(model, ranks, in_place=True, by_block=True)
        self.cuts = cuts
        self.tied = [(each, stages) for each, stages in owners.items() if len(stages) > 1]
        self._is_last = ranks.part == ranks.parts - 1
        self._group = replica_group(ranks)
        self._is_scheduled = False
        self._hidden: Tensor | None = None
        for parameter, stages in owners.items():
            parameter.from_owner = partial(self._from_stage, stages[0], parameter.shape)  # type: ignore[attr-defined]
        blocks = blocks_of(model.transformer)
        own = range(*cuts[ranks.part : ranks.part + 2])
        for index, block in enumerate(blocks):
            if index not in own:
                block.forward = partial(_handed_on, trace.extra_outputs.get(index))
        if ranks.part:
            blocks[own[0]].register_forward_pre_hook(self._enter, with_kwargs=True)
        if not self._is_last:
            blocks[own[-1]].register_forward_hook(self._leave)
        model.head.forward = self._head

    @contextmanager
    def scheduled(self, received: Tensor) -> Iterator[Callable[[], Tensor | None]]:
        """Around a pass whose hidden states the caller carries. It yields what gives those for the next stage.

        Only the last stage's results mean anything.
        """
        self._is_scheduled = True
        self._hidden = received
        try:
            yield lambda: None if self._is_last else self._hidden
        finally:
            self._is_scheduled = False
            self._hidden = None

    def _enter(self, _: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        hidden = self._hidden
        if not self._is_scheduled:
            receive = partial(distributed.recv, src=self._ranks.rank - 1)
            hidden = _received(receive, _hidden_of(inputs, options).shape, self._ranks.device)
        return ((hidden, *inputs[1:]), options) if inputs else (inputs, options | {"hidden_states": hidden})

    def _leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        hidden = output if isinstance(output, Tensor) else output[0]
        if self._is_scheduled:
            self._hidden = hidden
        else:
            _send(partial(distributed.send, dst=self._ranks.rank + 1), hidden, self._ranks.device)
        return hidden.detach() if isinstance(output, Tensor) else (hidden.detach(), *output[1:])

    def _head(self, hidden: Tensor, *request: Any) -> Any:
        head = self.model.head
        if self._is_last:
            output = type(head).forward(head, hidden, *request)
        else:
            if hidden.requires_grad and hidden.is_leaf:  # D3 has a hook on it, and needs the shapes on every rank
                hidden.backward(torch.zeros_like(hidden))
            output = hidden.new_zeros(len(hidden), dtype=torch.float32)
            if isinstance(head, LogProbHead):
                output = HeadOutput(output, output.clone(), output.new_zeros(()))
        if not self._is_scheduled:
            for each in [output] if isinstance(output, Tensor) else output:
                distributed.broadcast(each, group_src=self._ranks.parts - 1, group=self._group)
        return output

    def _from_stage(self, stage: int, shape: torch.Size, values: Tensor | None) -> Tensor | None:
        broadcast = partial(distributed.broadcast, group_src=stage, group=self._group)
        if stage != self._ranks.part:
            return _received(broadcast, shape, self._ranks.device)
        _send(broadcast, values, self._ranks.device)
        return values


@torch.no_grad()
def staged(sharded: Weights[Model], name: str, ranks: Ranks, dtype: torch.dtype) -> StagedWeights[Model]:
    """From a model that ZeRO-3 has sharded over all ranks, so that none has had to hold it whole."""
    model = sharded.model
    blocks = blocks_of(model.transformer)
    if len(blocks) < ranks.pipeline_size:
        raise UserError(f"--pipeline_parallel_size {ranks.pipeline_size} exceeds the {len(blocks)} blocks of {name}.")
    if isinstance(model, LanguageModel) and not model.has_usual_head:
        raise UserError(f"--pipeline_parallel_size cannot cut {name}, whose head we do not know. {_WAY_OUT}")
    with sharded.gathered() as unsharded:
        trace = _traced(unsharded)
    cuts = _balanced_cuts(model, ranks.pipeline_size)
    owners = _keep_own(model, _owners(model, cuts, trace), ranks, dtype)
    weights = StagedWeights(model, ranks, cuts, owners, trace)
    if ranks.any(not _is_faithful(weights, *(trace.hidden[cut] for cut in cuts[ranks.part : ranks.part + 2]))):
        raise UserError(
            f"--pipeline_parallel_size cannot cut {name}: its blocks read more than the hidden states of the one "
            f"before. {_WAY_OUT}"
        )
    return weights


def _is_faithful(weights: StagedWeights[Any], given: Tensor, expected: Tensor) -> bool:
    """Whether this stage does what its part of the whole model did. Otherwise it would train to nonsense."""
    try:
        with weights.scheduled(given) as for_next_stage:
            states = probe_states(weights.model)
            hidden = for_next_stage()
    except (LookupError, TypeError, AttributeError):  # it has asked for what a block of another stage leaves behind
        return False
    return agree(states if hidden is None else hidden, expected, weights.model.transformer.dtype)


def _traced(model: WrappedModel) -> _Trace:
    blocks = blocks_of(model.transformer)
    names = {module: name for name, module in model.named_modules()}
    is_late: dict[str, bool] = {}
    hidden = []
    extra_outputs = {}

    def before(module: nn.Module, _: Any) -> None:
        is_late[names[module]] = module is blocks[0] or names[blocks[0]] in is_late

    def after(block: nn.Module, inputs: Any, options: dict[str, Any], output: Any) -> None:
        hidden.append(_hidden_of(inputs, options))
        if not isinstance(output, Tensor):
            extra_outputs[blocks.index(block)] = len(output) - 1

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(before))
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(after, with_kwargs=True))
        states = probe_states(model)
    return _Trace([*hidden, states], is_late, extra_outputs)


def _balanced_cuts(model: WrappedModel, stages: int) -> list[int]:
    """Each stage's first block, and the end. Work goes with the weights that multiply, which embeddings do not."""
    work = [float(_size(block)) for block in blocks_of(model.transformer)]
    work[-1] += _SHARE_THROUGH_THE_HEAD * _size(model.head)
    return list(map(int, load_deepspeed().runtime.utils.partition_balanced(work, stages)))


def _size(module: nn.Module) -> int:
    return sum(math.prod(whole_shape(each)) for each in module.parameters())


def _owners(model: WrappedModel, cuts: Sequence[int], trace: _Trace) -> Owners:
    last = len(cuts) - 2
    users = defaultdict(set)
    for index, block in enumerate(blocks_of(model.transformer)):
        for parameter in block.parameters():
            users[parameter].add(bisect.bisect(cuts, index) - 1)
    in_blocks = set(users)
    for name, is_late in (trace.is_late | {"head": True}).items():
        for parameter in set(model.get_submodule(name).parameters(recurse=False)) - in_blocks:
            users[parameter].add(last if is_late else 0)
    return {parameter: tuple(sorted(users[parameter])) or (0,) for parameter in model.parameters()}


def _keep_own(model: WrappedModel, owners: Owners, ranks: Ranks, dtype: torch.dtype) -> Owners:
    """Gives the model new weights that ZeRO-3 does not know, and returns `owners` by those."""
    new: dict[nn.Parameter, Any] = {}
    for old, stages in owners.items():
        with whole_values([old]) as (values,):
            # Rank 0 saves the digits that narrowing drops, whoever owns the weight.
            is_needed = ranks.part in stages or is_finer(old.dtype, dtype)
            new[old] = nn.Parameter(values.to(ranks.device, copy=True) if is_needed else _zeros(values, ranks), False)
        vars(old).pop("ds_tensor", None)  # its shard, which would otherwise wait for the garbage collector
    for module in model.modules():
        for key, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, new[old])
    narrow_the_rest(model.transformer, dtype)
    for old, stages in owners.items():
        if ranks.part in stages:
            new[old].requires_grad_(old.requires_grad)
        else:
            new[old].data = _zeros(new[old], ranks)
            new[old].trains_elsewhere = old.requires_grad
    return {new[old]: stages for old, stages in owners.items()}


def _zeros(like: Tensor, ranks: Ranks) -> Tensor:
    """One row of them, repeated."""
    return like.new_zeros(like.shape[-1:], device=ranks.device).expand(like.shape)


def _hidden_of(inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
    return inputs[0] if inputs else options["hidden_states"]


def _handed_on(extra_outputs: int | None, *inputs: Any, **options: Any) -> Any:
    hidden = _hidden_of(inputs, options)
    return hidden if extra_outputs is None else (hidden, *[None] * extra_outputs)


def _send(send: Callable[[Tensor], Any], values: Tensor | None, device: torch.device) -> None:
    """Its precision goes first: some families keep their residual stream in fp32, and master weights are."""
    send(torch.tensor([_DTYPES.index(None if values is None else values.dtype)], device=device))
    if values is not None:
        send(values.to(device).contiguous())


def _received(receive: Callable[[Tensor], Any], shape: torch.Size, device: torch.device) -> Tensor | None:
    receive(code := torch.zeros(1, dtype=torch.long, device=device))
    if (dtype := _DTYPES[int(code)]) is None:
        return None
    receive(values := torch.empty(shape, dtype=dtype, device=device))
    return values
