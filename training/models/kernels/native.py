"""The kernels of rows.cpp and decoding.cpp. They check nothing, so every size and stride is settled here."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from training.models.kernels.build import call, has_kernels, library

WIDTH_STEP = 32
_FEWEST_NUMBERS = 2**15  # with fewer, a pass would not win back the compiler's second
_ROWS_PER_SUM = 64


def suits(states: Tensor, *others: Tensor) -> bool:
    """Whether a training pass takes the kernels for these."""
    is_alike = all(each.dtype == states.dtype for each in others)
    return states.numel() >= _FEWEST_NUMBERS and is_alike and has_kernels(states)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`hidden` is [rows, width]."""
    hidden = hidden.contiguous()
    output = torch.empty_like(hidden)
    call(library("rows", hidden.dtype).rms_norm, hidden, weight.to(hidden.dtype), output, *hidden.shape, float(epsilon))
    return output


def rms_norm_gradients(hidden: Tensor, weight: Tensor, upstream: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Those of `hidden`, [rows, width], and in fp32 of `weight`."""
    rows, width = hidden.shape
    gradient = hidden.new_empty(rows, width)
    sums = hidden.new_zeros(-(-rows // _ROWS_PER_SUM), width, dtype=torch.float32)
    inputs = (each.contiguous() for each in (hidden, weight, upstream))
    kernel = library("rows", hidden.dtype).rms_norm_backward
    call(kernel, *inputs, gradient, sums, rows, width, _ROWS_PER_SUM, float(epsilon))
    return gradient, sums.sum(dim=0)


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of [rows, heads, dim], which it uses up. The angles are [rows, dim], with equal halves."""
    states = _with_dense_rows(states)
    angles = (each.to(states.dtype).contiguous().view(len(states), states.shape[2]) for each in (cos, sin))
    call(library("rows", states.dtype).rotate, states, *angles, states.stride(0), *states.shape)
    return states


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SwiGLU of two [rows, width]."""
    if gate.stride() != up.stride() or gate.stride(1) != 1:
        gate, up = (each.contiguous() for each in (gate, up))
    output = gate.new_empty(gate.shape)
    call(library("rows", gate.dtype).gate, gate, up, output, *output.shape, gate.stride(0))
    return output


def gate_gradients(gate: Tensor, up: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Those of `gated`'s two inputs, of any shape."""
    gradients = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    inputs = (each.contiguous() for each in (gate, up, upstream))
    call(library("rows", gate.dtype).gate_backward, *inputs, *gradients, gate.numel())
    return gradients


def add(total: Tensor, term: Tensor) -> None:
    """`total += term`, of one shape. `total` is dense and in fp32, and PyTorch would first copy `term` to that."""
    call(library("rows", term.dtype).add, total, term.contiguous(), total.numel())


def quantised(matrix: Tensor, largest: int, offset: int) -> tuple[Tensor, Tensor]:
    """Bytes of whole numbers within `largest`, plus `offset`, and each row's scale, [rows, 1]."""
    levels = matrix.new_empty(matrix.shape, dtype=torch.uint8)
    scales = matrix.new_empty(len(matrix), 1, dtype=torch.float32)
    call(library("rows", matrix.dtype).quantise, matrix.contiguous(), levels, scales, *matrix.shape, largest, offset)
    return levels, scales


def attend(new: Sequence[Tensor], cached: tuple[Tensor, Tensor], seen: Tensor, scale: float) -> Tensor:
    """Attention of one token for each of a cache's first slots, which also stores that token's key and value.

    `new` has the queries, keys and values, [slots, heads, dim], and `cached` is [slots or more, heads, capacity, dim].
    `seen` is [2, slots]: the first position that each token sees, and its own, which must be within the capacity.
    """
    keys, values = cached
    query, key, value = (_with_dense_rows(states.to(keys.dtype)) for states in new)
    output = query.new_empty(*query.shape[:2], value.shape[2])
    sizes = (query.stride(0), key.stride(0), value.stride(0), len(query), *keys.shape[1:3])
    call(_attention(query, value).attend, query, key, value, keys, values, *seen, output, *sizes, float(scale))
    return output


def attend_prompts(new: Sequence[Tensor], bounds: Tensor, firsts: Tensor, scale: float) -> Tensor:
    """Causal attention of prompts that lie end to end between their `bounds`, [prompts + 1].

    `new` is as in `attend`, with a row for each token. `firsts` has the first position in its prompt that each sees.
    """
    query, key, value = (_with_dense_rows(states.to(new[2].dtype)) for states in new)
    output = query.new_empty(*query.shape[:2], value.shape[2])
    sizes = (query.stride(0), key.stride(0), value.stride(0), len(bounds) - 1, key.shape[1])
    call(_attention(query, value).attend_prompts, query, key, value, bounds, firsts, output, *sizes, float(scale))
    return output


def logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """[rows, width] times the transpose of [vocabulary, width], in fp32. The width is a multiple of `WIDTH_STEP`."""
    padded = functional.pad(hidden.to(weight.dtype), (0, 0, 0, -len(hidden) % 4)).contiguous()
    output = padded.new_empty(len(padded), len(weight), dtype=torch.float32)
    call(library("rows", weight.dtype).logits, padded, weight.contiguous(), output, *padded.shape, len(weight))
    return output[: len(hidden)]


def _attention(query: Tensor, value: Tensor) -> ctypes.CDLL:
    group = query.shape[1] // value.shape[1]
    return library("decoding", value.dtype, GROUP=group, KEY_DIM=query.shape[2], VALUE_DIM=value.shape[2])


def _with_dense_rows(states: Tensor) -> Tensor:
    return states if states.stride()[1:] == (states.shape[2], 1) else states.contiguous()
