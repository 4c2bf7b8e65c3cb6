"""Attention over a packed batch, plugged into any model through Transformers' `AttentionInterface`.

The model's forward pass is given an `attention_plan`, which reaches every layer among its keyword arguments.
"""

import inspect
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from data_utils.batching import Segment, like_lengths
from training.models.kernels.flash import flash_attention, suits_flash
from training.models.reach import reach_of
from training.models.row_attention import AttentionRule, RowAttention

IMPLEMENTATION = "d3rlhf_packed"
_MIXER_CALL_COST = 64  # in tokens; linear attention works in chunks of this many anyway
_VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11's does not


class AttentionPlan(Protocol):
    wanted: Tensor | None  # the positions whose last hidden states will be read, each once; None for all

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """[tokens, heads, dim] in and out. Keys and values may have fewer heads."""
        ...


class _Layout(NamedTuple):
    key_index: Tensor | None  # the keys that each segment sees, the shared ones first; None if none are shared
    offsets: tuple[Tensor, Tensor]  # of the segments' queries, and of their keys
    longest_key: int
    first_keys: Tensor  # for each key that a segment sees, the place of its first

    def seen(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Keys are centred, as in `RowAttention`. In fp32 only our own kernel gets them, which is right without."""
        if self.key_index is not None:
            key, value = key.index_select(0, self.key_index), value.index_select(0, self.key_index)
        if value.dtype != torch.float32:
            key = key - key.detach().index_select(0, self.first_keys)
        return key, value


class PaddedRows(NamedTuple):
    """The flat run as whole rows, in right-padded batches."""

    shapes: list[torch.Size]  # each batch's rows and length
    sources: Tensor  # for each position of the batches, end to end, its token of the flat run
    places: Tensor  # [tokens], the other way


class PackedAttention:
    """Each segment attends causally to itself, and fully to the start of its trunk."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, wanted: Tensor | None = None) -> None:
        self.wanted = wanted
        self.segments = segments
        self._device = device
        self._lengths = [segment.length for segment in segments]
        self._row_attention = RowAttention()
        self.visited: set[nn.Module] = set()  # the layers that have used this plan

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if _has_flash_kernel(query, value, rule):
            return self.variable_length(query, key, value, rule)
        if suits_flash(query) and rule.sinks is None and not (rule.softcap or rule.dropout):
            layout = self._variable_length_layout
            if not 0 < rule.reach.size < layout.longest_key:
                return flash_attention(query, *layout.seen(key, value), *layout.offsets, rule.scale)
        return self.per_segment(query, key, value, rule)

    def own_tokens(self, per_token: Tensor) -> Tensor:
        """Of values for all the segments' tokens, those for the tokens that this rank runs."""
        return per_token

    def per_segment(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Each segment by itself: for any device, precision and rule."""
        # One split, not a slice per segment: each slice's backward would fill a tensor of the whole size.
        queries, keys, values = (states.split(self._lengths) for states in (query, key, value))
        outputs = []
        for index, segment in enumerate(self.segments):
            seen = [keys[index], values[index]]
            if segment.trunk is not None:
                seen = [torch.cat([each[segment.trunk][: segment.shared], each[index]]) for each in (keys, values)]
            q, k, v = (states.transpose(0, 1)[None] for states in (queries[index], *seen))
            outputs.append(self._row_attention(q, k, v, rule).squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    def variable_length(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """One flash kernel for all segments. Its causal mask and window end at the last key, which suits a prefix."""
        layout = self._variable_length_layout
        key, value = layout.seen(key, value)
        options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_TAKES_GROUPS else {}
        if not _VARLEN_TAKES_GROUPS and (group := query.shape[1] // key.shape[1]) > 1:
            key = key.repeat_interleave(group, dim=1)
            value = value.repeat_interleave(group, dim=1)
        bounds = (*layout.offsets, max(self._lengths), layout.longest_key)
        earlier = rule.reach.size - 1 if 0 < rule.reach.size < layout.longest_key else -1  # -1 is all of them
        output = varlen_attn(query, key, value, *bounds, scale=rule.scale, window_size=(earlier, 0), **options)
        assert isinstance(output, Tensor)
        return output

    @cached_property
    def rows_by_length(self) -> PaddedRows:
        """For layers that carry a state. A shared prefix is there for each of its rows."""
        return self._padded_rows(_MIXER_CALL_COST)

    @cached_property
    def rows_together(self) -> PaddedRows:
        """The same in one batch."""
        return self._padded_rows(math.inf)

    def _padded_rows(self, call_cost: float) -> PaddedRows:
        rows = self._whole_rows
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        batches = []
        places = {}
        end = 0
        for batch in like_lengths([len(rows[index]) for index in order], call_cost, math.inf, math.inf):
            batches.append(pad_sequence([rows[index] for index in order[batch]], batch_first=True))
            for index in order[batch]:
                places[index] = torch.arange(end + self.segments[index].shared, end + len(rows[index]))
                end += batches[-1].shape[1]
        return PaddedRows(
            [batch.shape for batch in batches],
            torch.cat([batch.flatten() for batch in batches]).to(self._device),
            torch.cat([places[index] for index in range(len(rows))]).to(self._device),
        )

    @cached_property
    def _whole_rows(self) -> list[Tensor]:
        """For each segment, the tokens of the flat run that it shares and then its own."""
        own = torch.arange(sum(self._lengths)).split(self._lengths)
        return [
            own[index] if trunk is None else torch.cat([own[trunk][:shared], own[index]])
            for index, (_, trunk, shared) in enumerate(self.segments)
        ]

    @cached_property
    def _variable_length_layout(self) -> _Layout:
        seen = self._whole_rows
        key_lengths = [len(positions) for positions in seen]
        query_offsets, key_offsets = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self._device)
            for lengths in (self._lengths, key_lengths)
        )
        key_index = None if key_lengths == self._lengths else torch.cat(seen).to(self._device)
        first_keys = key_offsets[:-1].repeat_interleave(key_offsets.diff(), output_size=sum(key_lengths))
        return _Layout(key_index, (query_offsets, key_offsets), max(key_lengths), first_keys)


def _has_flash_kernel(query: Tensor, value: Tensor, rule: AttentionRule) -> bool:
    """Sinks cannot be added from its log-sum-exp, which has no gradient."""
    dim = query.shape[-1]
    return (
        query.is_cuda
        and rule.sinks is None
        and not (rule.softcap or rule.dropout or rule.reach.chunked)
        and query.dtype in (torch.bfloat16, torch.float16)
        and dim == value.shape[-1]
        and dim % 8 == 0
        and dim <= 256
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_plan: AttentionPlan | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if attention_plan is None:
        raise NotImplementedError("its layers do not hand keyword arguments on to attention")
    if arguments.get("position_bias") is not None:  # too slight for a numeric check on a few tokens to be sure to see
        raise NotImplementedError("its attention uses position_bias")
    reach = reach_of(module)
    if attention_mask is not None or reach is None:
        raise NotImplementedError("its attention builds a mask of its own")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    rule = AttentionRule(query.shape[2] ** -0.5 if scaling is None else scaling, reach, softcap, s_aux, dropout)
    return attention_plan(query, key, value, rule)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
