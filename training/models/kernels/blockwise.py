"""Causal attention from plain products, a block of queries at a time, for the CPUs on which MKL is slow.

PyTorch's fused kernel multiplies through MKL, and skips none of the masked scores within 512 keys.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from training.models.kernels.products import mkl_is_slow, through_one_dnn

_BLOCK = 128
_STEP = 32  # rows are padded to a multiple of it, as oneDNN builds a kernel for each shape
# The weights of later queries are computed again for the backward pass, or memory would grow with a row's square.
_KEPT_KEYS = 512
# Below these counts of multiplications in the scores, the fused kernel wins by its single call.
_LEAST_WORK = {torch.float32: 2**25, torch.bfloat16: 2**19}


def suits_blockwise(query: Tensor, key: Tensor) -> bool:
    """Whether `blockwise_attention` is faster than the fused kernel."""
    is_large = query.numel() * key.shape[2] >= _LEAST_WORK.get(query.dtype, torch.inf)
    return is_large and query.is_cpu and mkl_is_slow()


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """[1, heads, tokens, dim] in and out. The queries are those of the row's end, and may have more heads."""
    query, key, value = (states.squeeze(0) for states in (query, key, value))
    tokens = query.shape[1]
    before = (key.shape[1] - tokens) % _STEP
    after = -key.shape[1] % _STEP
    query = functional.pad(query.unflatten(0, (len(key), -1)).transpose(1, 2), (0, 0, 0, 0, before, after))
    key, value = (functional.pad(states, (0, 0, 0, after)) for states in (key, value))
    output = _Attention.apply(query, key, value, scale, torch.is_grad_enabled())
    return output[before : before + tokens].flatten(1, 2).transpose(0, 1)[None]


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, int]]:
    """Each block's queries, and how many keys it sees. Most counts are multiples of the block, so shapes recur."""
    keys = key.shape[1]
    shared = keys - query.shape[1]
    for start, stop in pairwise([shared, *range(shared + _BLOCK - shared % _BLOCK, keys, _BLOCK), keys]):
        yield slice(start - shared, stop - shared), stop


@cache
def _mask(size: int) -> Tensor:
    return torch.full((size, size), -torch.inf, device="cpu").triu(1)[:, None]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN loses more time on a second factor with other strides than its copy takes."""
    return torch.bmm(left, right.contiguous())


def _weights(query: Tensor, scaled_key: Tensor) -> Tensor:
    """[key heads, queries * group, keys]. The scores are fp32, as in the fused kernel."""
    count = query.shape[1]
    scores = _product(query.float().flatten(1, 2), scaled_key)
    scores.unflatten(1, (count, -1))[..., -count:].add_(_mask(count))
    return scores.softmax(dim=2).to(query.dtype)


class _Attention(torch.autograd.Function):
    """Queries are [key heads, tokens, group, dim], keys and values [key heads, tokens, dim]."""

    @staticmethod
    @through_one_dnn()
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, keeps: bool) -> Tensor:
        heads, tokens, group, _ = query.shape
        output = query.new_empty(tokens, heads, group, value.shape[2])
        scaled_key = key.mT.contiguous().float() * scale
        kept = []
        for rows, seen in _blocks(query, key):
            weights = _weights(query[:, rows], scaled_key[..., :seen])
            output[rows] = _product(weights, value[:, :seen]).unflatten(1, (-1, group)).transpose(0, 1)
            kept.append(weights if keeps and seen <= _KEPT_KEYS else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale = scale
        return output

    @staticmethod
    @once_differentiable
    @through_one_dnn()
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        query_gradient = torch.empty_like(query)
        value = value.mT.contiguous()
        # Transposed, so that their products transpose the smaller factor.
        key_gradient, value_gradient = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key.mT, value))
        for (rows, seen), saved in zip(_blocks(query, key), kept, strict=True):
            weights = _weights(query[:, rows], key[:, :seen].mT.float() * ctx.scale) if saved is None else saved
            slopes = upstream[rows].transpose(0, 1).flatten(1, 2)
            value_gradient[..., :seen].add_(_product(slopes.mT, weights))
            slopes = torch._softmax_backward_data(_product(slopes, value[..., :seen]), weights, 2, weights.dtype)
            query_gradient[:, rows] = _product(slopes, key[:, :seen]).unflatten(1, (-1, query.shape[2]))
            key_gradient[..., :seen].add_(_product(query[:, rows].flatten(1, 2).mT, slopes))
        return query_gradient.mul_(ctx.scale), key_gradient.mul_(ctx.scale).mT, value_gradient.mT, None, None
