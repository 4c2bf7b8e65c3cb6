"""Attention over a packed batch, plugged into any model through Transformers' `AttentionInterface`.

The model's forward pass is given an `attention_plan`, which reaches every layer among its keyword arguments.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from data_utils.batching import Segment

IMPLEMENTATION = "d3rlhf_packed"
# Arguments that change attention in ways too slight for a numeric check on a few tokens to be sure to see.
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias")


class AttentionPlan(Protocol):
    wanted: Tensor | None  # the positions whose last hidden states will be read, each once; None for all

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[tokens, heads, dim] in and out. Keys and values may have fewer heads."""
        ...


class _Layout(NamedTuple):
    key_index: Tensor | None  # the keys that each segment sees, the shared ones first; None if none are shared
    query_offsets: Tensor
    key_offsets: Tensor
    longest_key: int


class PackedAttention:
    """Each segment attends causally to itself, and fully to the start of its trunk."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, wanted: Tensor | None = None) -> None:
        self.wanted = wanted
        self._segments = segments
        self._device = device
        self._lengths = [segment.length for segment in segments]
        self.calls = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self.calls += 1
        kernel = self.variable_length if _has_flash_kernel(query, value) else self.per_segment
        return kernel(query, key, value, scale)

    def per_segment(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float = 0) -> Tensor:
        """One call of PyTorch's attention for each segment: for any device and precision."""
        # One split, not a slice per segment: each slice's backward would fill a tensor of the whole size.
        queries, keys, values = (states.split(self._lengths) for states in (query, key, value))
        outputs = []
        for index, (segment, mask) in enumerate(zip(self._segments, self._masks, strict=True)):
            seen = [keys[index], values[index]]
            if segment.trunk is not None:
                seen = [torch.cat([each[segment.trunk][: segment.shared], each[index]]) for each in (keys, values)]
            q, k, v = (states.transpose(0, 1)[None] for states in (queries[index], *seen))
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def variable_length(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """One flash kernel for all segments. Its causal mask ends at the last key, which suits a prefix."""
        layout = self._variable_length_layout
        if layout.key_index is not None:
            key = key.index_select(0, layout.key_index)
            value = value.index_select(0, layout.key_index)
        if (group := query.shape[1] // key.shape[1]) > 1:  # torch 2.11's kernel wants equal head counts
            key = key.repeat_interleave(group, dim=1)
            value = value.repeat_interleave(group, dim=1)
        bounds = (layout.query_offsets, layout.key_offsets, max(self._lengths), layout.longest_key)
        output = varlen_attn(query, key, value, *bounds, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output

    @cached_property
    def _masks(self) -> list[Tensor | None]:
        return [
            torch.ones(length, shared + length, dtype=torch.bool, device=self._device).tril(shared) if shared else None
            for length, _, shared in self._segments
        ]

    @cached_property
    def _variable_length_layout(self) -> _Layout:
        own = torch.arange(sum(self._lengths)).split(self._lengths)
        seen = [
            own[index] if trunk is None else torch.cat([own[trunk][:shared], own[index]])
            for index, (_, trunk, shared) in enumerate(self._segments)
        ]
        key_lengths = [len(positions) for positions in seen]
        query_offsets, key_offsets = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self._device)
            for lengths in (self._lengths, key_lengths)
        )
        key_index = None if key_lengths == self._lengths else torch.cat(seen).to(self._device)
        return _Layout(key_index, query_offsets, key_offsets, max(key_lengths))


def _has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    dim = query.shape[-1]
    return (
        query.is_cuda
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
    **arguments: Any,
) -> tuple[Tensor, None]:
    if attention_plan is None:
        raise NotImplementedError("its layers do not hand keyword arguments on to attention")
    for name in _UNSUPPORTED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    if attention_mask is not None:
        raise NotImplementedError("its attention builds a mask of its own")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if dropout:  # only in training, and the flash kernel has none
        assert isinstance(attention_plan, PackedAttention)
        return attention_plan.per_segment(query, key, value, scaling, dropout)[None], None
    return attention_plan(query, key, value, scaling)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
