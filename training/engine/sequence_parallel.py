"""DeepSpeed's Ulysses: each rank of a replica runs a share of a pass's tokens, and in attention of the heads.

Every rank gets the whole pass's outputs and computes the same loss. Its gradient is that of its own tokens alone, so
for ZeRO the ranks are data-parallel like any others.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from data_utils.batching import PackedBatch
from training.engine.ranks import Ranks
from training.engine.runtime import replica_group
from training.engine.weights import Weights
from training.errors import UserError
from training.models.agreement import agrees_with_pass
from training.models.attention import PackedAttention
from training.models.heads import HeadOutput, LogProbHead, ScalarHead, SequenceLoss
from training.models.overriding import overriding
from training.models.row_attention import AttentionRule
from training.models.self_check import probe_states
from training.models.wrappers import WrappedModel

_WAY_OUT = "--gradient_checkpointing and --pipeline_parallel_size also make room for long rows."


@torch.no_grad()
def split_sequences(weights: Weights[Any], name: str, ranks: Ranks) -> None:
    """From now on, the ranks of a replica must run the same passes of the model and of its unsharded copy."""
    if not weights.model.shares_prefixes:
        reason = "has layers that carry a state along the row" if weights.model.packed else "runs on the padded path"
        raise UserError(f"--sequence_parallel_size cannot split the rows of {name}, which {reason}. {_WAY_OUT}")
    shares = _Shares(ranks)
    with weights.gathered() as unsharded:
        with overriding(unsharded, "wanted_hidden", partial(_wanted_hidden, shares, unsharded)):
            split = probe_states(unsharded)
        differs = not agrees_with_pass(split, unsharded, lambda: probe_states(unsharded))
        for model in (weights.model, unsharded):
            model.wanted_hidden = partial(_wanted_hidden, shares, model)
            model.head.forward = partial(
                _log_probs if isinstance(model.head, LogProbHead) else _scores, shares, model.head
            )
    if ranks.any(differs):
        raise UserError(f"Split by --sequence_parallel_size, {name} gives other outputs than whole. {_WAY_OUT}")


class _Shares:
    """Cuts tensors along their first dimension into one even share for each rank of the replica."""

    def __init__(self, ranks: Ranks) -> None:
        self.group = replica_group(ranks)
        self.count = ranks.sequence_size
        self._part = ranks.part

    def __deepcopy__(self, memo: dict[int, object]) -> "_Shares":
        return self

    def bounds(self, length: int) -> range:
        size = -(-length // self.count)
        return range(self._part * size, (self._part + 1) * size)

    def own(self, whole: Tensor) -> Tensor:
        """With zeros where `whole` has ended."""
        bounds = self.bounds(len(whole))
        return _extended(whole[bounds.start : bounds.stop], 0, len(bounds)).clone()

    def whole(self, own: Tensor, length: int) -> Tensor:
        gathered = own.new_empty(self.count, *own.shape)
        distributed.all_gather(list(gathered), own.contiguous(), self.group)
        return gathered.flatten(0, 1)[:length]


class _Scatter(torch.autograd.Function):
    """From a tensor that all ranks have alike, to this rank's share."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, shares: _Shares) -> Tensor:
        ctx.gather = partial(shares.whole, length=len(whole))
        return shares.own(whole)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.gather(upstream), None


class _Gather(torch.autograd.Function):
    """The other way. What follows is the same on all ranks, so its gradient is cut and not summed."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, shares: _Shares, length: int) -> Tensor:
        ctx.shares = shares
        return shares.whole(own, length)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.shares.own(upstream), None, None


class _UlyssesAttention(PackedAttention):
    """Our attention inside DeepSpeed's all-to-all. Its own, for Transformers, would let packed rows see each other."""

    def __init__(self, batch: PackedBatch, device: torch.device, shares: _Shares) -> None:
        from deepspeed.sequence.layer import DistributedAttention

        self._tokens = len(batch.input_ids)
        self._shares = shares
        bounds = shares.bounds(self._tokens)
        wanted = batch.wanted[(batch.wanted >= bounds.start) & (batch.wanted < bounds.stop)] - bounds.start
        # At least one, as ZeRO needs every rank in every layer.
        super().__init__(batch.segments, device, (wanted.unique() if len(wanted) else wanted.new_zeros(1)).to(device))
        self._exchange = partial(DistributedAttention, sequence_process_group=shares.group, gather_idx=1)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Key-value heads are repeated until each rank can have one, and then filled up with zeros to divide evenly."""
        ranks = self._shares.count
        heads = query.shape[1]
        group = heads // key.shape[1]
        repeats = next((each for each in range(1, group) if group % each == 0 and key.shape[1] * each >= ranks), group)
        key_heads = -(-key.shape[1] * repeats // ranks) * ranks
        query = _extended(query, 1, key_heads * group // repeats)
        key, value = (_extended(each.repeat_interleave(repeats, dim=1), 1, key_heads) for each in (key, value))
        if rule.sinks is not None:
            own = self._shares.bounds(query.shape[1])
            rule = rule._replace(sinks=_extended(rule.sinks, 0, query.shape[1])[own.start : own.stop])
        attention = self._exchange(partial(self._on_own_heads, rule))
        return attention(query[None], key[None], value[None], batch_dim_idx=0).squeeze(0)[:, :heads]

    def own_tokens(self, per_token: Tensor) -> Tensor:
        return self._shares.own(per_token)

    def _on_own_heads(self, rule: AttentionRule, *states: Tensor) -> Tensor:
        """Each is [1, all tokens and their filling, heads, dim]."""
        query, key, value = (each.squeeze(0)[: self._tokens] for each in states)
        return _extended(super().__call__(query, key, value, rule), 0, states[0].shape[1])[None]


def _wanted_hidden(shares: _Shares, model: WrappedModel, batch: PackedBatch) -> Tensor:
    plan = _UlyssesAttention(batch, model.device, shares)
    hidden = model.run_packed(shares.own(batch.input_ids), shares.own(batch.positions), plan)
    return _Gather.apply(hidden, shares, len(batch.input_ids))[batch.wanted.to(model.device)]


def _scores(shares: _Shares, head: ScalarHead, hidden: Tensor) -> Tensor:
    return _Gather.apply(ScalarHead.forward(head, _Scatter.apply(hidden, shares)), shares, len(hidden))


def _log_probs(
    shares: _Shares,
    head: LogProbHead,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    with_entropy: bool,
    loss: SequenceLoss | None,
    support: None,
) -> HeadOutput:
    """The positions are shared out anew: those of a long row's answer would all lie with the last rank."""
    own = LogProbHead.forward(head, _Scatter.apply(hidden, shares), shares.own(targets), temperature, with_entropy)
    log_probs, entropy = _Gather.apply(torch.column_stack([own.log_probs, own.entropy]), shares, len(hidden)).T
    return HeadOutput.of(log_probs, entropy.detach(), loss)


def _extended(tensor: Tensor, dim: int, length: int) -> Tensor:
    """With zeros."""
    missing = length - tensor.shape[dim]
    return nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing]) if missing else tensor
