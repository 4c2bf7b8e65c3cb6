"""Our flash attention, from flash.cpp, for the CPUs on which MKL is slow.

PyTorch's fused kernel multiplies through MKL, takes one row at a time, and skips no masked score within 512 keys.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from training.models.kernels.build import call, has_kernels, library
from training.models.kernels.products import mkl_is_slow

_FEWEST_NUMBERS = 2**15  # in the queries; smaller passes would not win back the compiler's second


def suits_flash(query: Tensor) -> bool:
    """Whether `flash_attention` is faster than PyTorch's."""
    return query.is_cpu and query.numel() >= _FEWEST_NUMBERS and mkl_is_slow() and has_kernels(query)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor, scale: float
) -> Tensor:
    """[tokens, heads, dim] in and out. Between the int32 bounds lie segments, whose queries are their last keys'."""
    group = query.shape[1] // key.shape[1]
    if (len(key_bounds) - 1) * key.shape[1] < torch.get_num_threads():  # a thread takes a segment's key head
        key, value = (states.repeat_interleave(group, dim=1) for states in (key, value))
    states = (each.to(value.dtype).contiguous() for each in (query, key, value))
    return _Attention.apply(*states, query_bounds, key_bounds, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor, scale: float
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        softmax = query.new_empty(*query.shape[:2], 2, dtype=torch.float32)
        tensors = query, key, value, query_bounds, key_bounds, output, softmax
        ctx.kernels = library("flash", query.dtype, KEY_DIM=key.shape[2], VALUE_DIM=value.shape[2])
        ctx.sizes = len(key_bounds) - 1, key.shape[1], query.shape[1] // key.shape[1], float(scale)
        call(ctx.kernels.forward, *tensors, *ctx.sizes)
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        gradients = [torch.empty_like(states) for states in tensors[:3]]
        call(ctx.kernels.backward, *tensors, upstream.contiguous(), *gradients, *ctx.sizes)
        return *gradients, None, None, None
