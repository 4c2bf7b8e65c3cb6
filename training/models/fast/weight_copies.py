"""A matrix as decoding reads it fastest: in the order of oneDNN's kernels, and in bf16 or int8 if asked."""

import platform
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from training.models.kernels import native
from training.models.kernels.build import has_kernels

Product = Callable[[Tensor], Tensor]  # [..., inputs] -> [..., outputs], in the precision of what it is given

_TYPICAL_ROWS = 16
_ZERO_POINT = 128  # x86 multiplies unsigned bytes by signed ones
# What CUDA's int8 product asks of its shapes.
_FEWEST_ROWS = 17
_MULTIPLE = 8


def packs(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for it. With the usual order it rearranges the weights in every product."""
    if device.type != "cpu" or platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    is_supported = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return is_supported or dtype in (torch.float32, torch.int8)


def copied(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    """The linear layer of `weight`, [outputs, inputs], as it is now."""
    if dtype == torch.int8:
        return _in_int8(weight, bias)
    weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if not packs(weight.device, dtype):
        return lambda hidden: functional.linear(hidden.to(dtype), weight, bias).to(hidden.dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda hidden: linear(hidden.to(dtype), packed, bias, "none", [], "").to(hidden.dtype)


def _in_int8(weight: Tensor, bias: Tensor | None) -> Product:
    """With a scale for each output and each token, so that a token's result depends on no other."""
    kernel = _with_one_dnn if packs(weight.device, torch.int8) else _with_int_mm
    levels, scales = _quantised(weight, 63 if weight.is_cpu and _sums_saturate(kernel) else 127)
    multiply = kernel(levels.view(torch.int8), scales.flatten())

    def product(hidden: Tensor) -> Tensor:
        output = multiply(hidden.flatten(0, -2))
        return (output if bias is None else output.add_(bias)).to(hidden.dtype).unflatten(0, hidden.shape[:-1])

    return product


def _quantised(matrix: Tensor, largest: int = 127, offset: int = 0) -> tuple[Tensor, Tensor]:
    """As `native.quantised`, on any device."""
    if has_kernels(matrix):
        return native.quantised(matrix, largest, offset)
    scales = matrix.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-30).div_(largest)
    return (matrix / scales).round_().add_(offset).short().byte().contiguous(), scales


def _with_one_dnn(levels: Tensor, scales: Tensor) -> Product:
    packed = torch.ops.onednn.qlinear_prepack(levels, [_TYPICAL_ROWS, levels.shape[1]])
    zeros = torch.zeros_like(scales, dtype=torch.long)
    linear = torch.ops.onednn.qlinear_pointwise.default
    has_bf16 = packs(levels.device, torch.bfloat16)

    def multiply(hidden: Tensor) -> Tensor:
        rows, row_scales = _quantised(hidden, offset=_ZERO_POINT)
        dtype = torch.bfloat16 if has_bf16 and hidden.dtype == torch.bfloat16 else torch.float32
        output = linear(rows, 1.0, _ZERO_POINT, packed, scales, zeros, None, 1.0, 0, dtype, "none", [], "")
        return output.mul_(row_scales.to(dtype))

    return multiply


def _with_int_mm(levels: Tensor, scales: Tensor) -> Product:
    outputs, inputs = levels.shape
    padded = functional.pad(levels, (0, -inputs % _MULTIPLE, 0, -outputs % _MULTIPLE))

    def multiply(hidden: Tensor) -> Tensor:
        rows, row_scales = _quantised(hidden)
        left = functional.pad(rows.view(torch.int8), (0, -inputs % _MULTIPLE, 0, max(0, _FEWEST_ROWS - len(rows))))
        return (torch._int_mm(left, padded.T)[: len(rows), :outputs] * scales).mul_(row_scales)

    return multiply


@cache
def _sums_saturate(kernel: Callable[[Tensor, Tensor], Product]) -> bool:
    """Without VNNI, pairs of products are summed in 16 bits, which leaves room for weights of only 7."""
    largest = torch.full((64, 64), 127.0)
    return bool(kernel(largest.to(torch.int8), torch.ones(64))(largest).ne(64 * 127**2).any())
