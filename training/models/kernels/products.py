"""Matrix products: through a CPU's faster library, and with an fp32 result from half-precision factors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from training.models.kernels import native

# A CPU converts between precisions in blocks of this many numbers, which stay in its cache.
_BLOCK = 2**20
# With fewer multiplications, oneDNN does not win back the millisecond in which it builds a kernel for the shape.
_LEAST_FOR_ONE_DNN = 2**22


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` of two matrices, in their precision."""
    with faster_library(left, right):
        return left @ right


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which is never rounded to half precision."""
    if left.dtype == torch.float32:
        return product(left, right)
    if not left.is_cpu:
        return torch.mm(left, right, out_dtype=torch.float32)
    result = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    columns = _lines_per_block(max(left.shape))
    in_two_parts = left.dtype == torch.bfloat16 and _has_amx()  # elsewhere one fp32 product is faster than two in bf16
    left = left if in_two_parts else left.float()
    for block, part in zip(right.split(columns, dim=1), result.split(columns, dim=1), strict=True):
        if in_two_parts:
            # PyTorch rounds a CPU's product, but only after it has subtracted. So a second gives what the first lost.
            rounded = left @ block
            part.copy_(rounded).add_(rounded.addmm_(left, block, beta=-1))
        else:
            with faster_library(left, block):
                torch.mm(left, block.float(), out=part)
    return result


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`, in fp32. A CPU rounds each term to its factors' precision, but never the sum."""
    if total is None:
        if left.dtype == torch.float32 or not left.is_cpu:
            return fp32_product(left, right)
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    if left.dtype == torch.float32:
        with faster_library(left, right):
            return total.addmm_(left, right)
    if not left.is_cpu:
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    rows = _lines_per_block(right.shape[1])
    for block, part in zip(left.split(rows), total.split(rows), strict=True):
        term = block @ right
        native.add(part, term) if part.is_contiguous() and native.suits(term) else part.add_(term)
    return total


@cache
def mkl_is_slow() -> bool:
    """MKL, which multiplies PyTorch's fp32 matrices, leaves AVX-512 unused on AMD's CPUs. Only they have SSE4a."""
    capabilities = torch.cpu.get_capabilities()
    if not (capabilities.get("sse4a") and capabilities.get("avx512_bf16") and torch.backends.mkl.is_available()):
        return False
    if _has_amx() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    # Of 1 + 2**-20 any lower precision leaves 1.
    factor = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with through_one_dnn():
        return bool((factor @ torch.ones_like(factor).triu())[:, 0].eq(factor[0]).all())


@contextmanager
def through_one_dnn() -> Iterator[None]:
    """Only where `mkl_is_slow`. PyTorch gives oneDNN the fp32 products that it may round, which it does only on AMX."""
    backend: Any = torch.backends.mkldnn
    before = backend.enabled, backend.matmul.fp32_precision
    backend.enabled = True
    backend.matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        backend.enabled, backend.matmul.fp32_precision = before


def faster_library(left: Tensor, right: Tensor) -> AbstractContextManager[None]:
    """Around the product of these two, [..., inputs] and [inputs, outputs]."""
    is_large = left.numel() * right.shape[1] >= _LEAST_FOR_ONE_DNN
    suits = is_large and left.is_cpu and left.dtype == torch.float32 and mkl_is_slow()
    return through_one_dnn() if suits else nullcontext()


def _lines_per_block(length: int) -> int:
    return max(1, _BLOCK // max(1, length) // 256) * 256


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))
