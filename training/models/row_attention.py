"""Causal attention within one row, on any device and in any precision, with windows, sinks and capped scores."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from training.models.reach import Reach

# Where a mask or the scores are held, queries go in blocks, so that neither grows with the square of a long row.
_BLOCK = 256
_WIDEST_BLOCK = 1024
_ALIGNMENT = 8  # of a head's size, for the fused kernels


class AttentionRule(NamedTuple):
    """What one layer's attention computes."""

    scale: float
    reach: Reach = Reach()
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a score that takes its share of each softmax, and has no value
    dropout: float = 0.0


class _Block(NamedTuple):
    """All that a block's mask depends on."""

    queries: int
    keys: int  # the last of them are the queries' own
    reach: Reach
    has_sink: bool


class RowAttention:
    """It keeps its masks, which the rows and layers of a pass share."""

    def __init__(self) -> None:
        self._masks: dict[_Block, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """[1, heads, tokens, dim] in and out. The keys are the whole row's, and the queries those of its end."""
        shared = key.shape[2] - query.shape[2]
        if key.shape[2] <= rule.reach.size:
            rule = rule._replace(reach=Reach())
        if not (rule.reach.size or rule.softcap):
            return self._fused(query, key, value, rule)
        sizes = list(_block_sizes(shared, key.shape[2], rule))
        outputs = []
        start = shared
        for block in query.split(sizes, dim=2):
            seen = slice(max(0, rule.reach.first_seen(start)), start + block.shape[2])
            kernel = self._capped if rule.softcap else self._fused
            outputs.append(kernel(block, key[:, :, seen], value[:, :, seen], rule))
            start = seen.stop
        return torch.cat(outputs, dim=2)

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        count = query.shape[2]
        dim = value.shape[3]
        is_causal = count == key.shape[2] and not (rule.reach.size and count > rule.reach.size)
        mask = None if is_causal else self._mask(query, key, rule.reach, rule.sinks is not None)
        if rule.sinks is not None:
            query, key, value = _with_sink_key(query, key, value, rule.sinks / rule.scale)
            if is_causal:  # the sink needs a query of its own, to keep the diagonal in place
                query = functional.pad(query, (0, 0, 1, 0))
        else:
            # A softmax ignores what all keys share, but where that is large, as in Pythia, the kernel's gradient is
            # mostly its rounding.
            key = key - key[:, :, :1].detach()
        if query.is_cuda and (group := query.shape[1] // key.shape[1]) > 1:  # or it may hold all the scores
            key = key.repeat_interleave(group, dim=1)
            value = value.repeat_interleave(group, dim=1)
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, rule.dropout, is_causal=is_causal, scale=rule.scale, enable_gqa=True
        )
        return output if rule.sinks is None else output[:, :, -count:, :dim]

    def _capped(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """No fused kernel caps scores. They are computed again for the backward pass, and so is their mask."""

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            mask = _new_mask(_Block(query.shape[2], key.shape[2], rule.reach, has_sink=False), query)
            return explicit_attention(query, key, value, mask, rule)

        if torch.is_grad_enabled():
            return checkpoint(attend, query, key, value, use_reentrant=False)
        return attend(query, key, value)

    def _mask(self, query: Tensor, key: Tensor, reach: Reach, has_sink: bool) -> Tensor:
        block = _Block(query.shape[2], key.shape[2], reach, has_sink)
        if block not in self._masks:
            self._masks[block] = _new_mask(block, query)
        return self._masks[block]


def explicit_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """[rows, heads, tokens, dim] in and out, with all its scores in memory. `mask` is added to them."""
    scores = _per_key_head(query, key.mT).float() * rule.scale
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores + mask
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(dim=3)[..., : key.shape[2]].to(value.dtype)
    return _per_key_head(functional.dropout(weights, rule.dropout), value)


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as one that is added to the scores, or every layer would convert it."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _per_key_head(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `right` has fewer heads and is not copied."""
    return (left.reshape(*right.shape[:2], -1, left.shape[3]) @ right).view(*left.shape[:3], -1)


def _block_sizes(start: int, stop: int, rule: AttentionRule) -> Iterator[int]:
    """No block lies across two chunks, so a mask can count positions from its block's first key."""
    reach = rule.reach
    most = _BLOCK if rule.softcap else min(max(_BLOCK, reach.size // 2), _WIDEST_BLOCK)
    while start < stop:
        size = min(most, stop - start, reach.size - start % reach.size if reach.chunked else most)
        yield size
        start += size


def _new_mask(block: _Block, like: Tensor) -> Tensor:
    keys = torch.arange(block.keys, device=like.device)
    seen = block.reach.sees(keys[-block.queries :, None], keys)
    return additive(functional.pad(seen, (1, 0), value=True) if block.has_sink else seen, like.dtype)


def _with_sink_key(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sink as a first key with a value of zero, so that a fused kernel computes it and its gradient.

    The heads grow by a dimension in which the queries hold their sink, that key holds 1 and the other keys 0.
    """
    column = sinks.to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
    dim = query.shape[3]
    query = torch.cat([query, functional.pad(column, (0, _ALIGNMENT - 1))], dim=3)
    key, value = (functional.pad(states, (0, _ALIGNMENT, 1, 0)) for states in (key, value))
    key[:, :, 0, dim] = 1
    return query, key, value
