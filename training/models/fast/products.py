"""Matrix products with an fp32 result, whatever the precision of their factors."""

import torch
from torch import Tensor

# A CPU converts between precisions in blocks of this many numbers, which stay in its cache.
_BLOCK = 2**20


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which is never rounded to half precision."""
    if left.dtype == torch.float32:
        return left @ right
    if not left.is_cpu:
        return torch.mm(left, right, out_dtype=torch.float32)
    result = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    columns = _lines_per_block(max(left.shape))
    in_two_parts = left.dtype == torch.bfloat16 and _has_bf16_instructions()
    left = left if in_two_parts else left.float()
    for block, part in zip(right.split(columns, dim=1), result.split(columns, dim=1), strict=True):
        if in_two_parts:
            # PyTorch rounds a CPU's product, but only after it has subtracted. So a second gives what the first lost.
            rounded = left @ block
            part.copy_(rounded).add_(rounded.addmm_(left, block, beta=-1))
        else:
            part.copy_(left @ block.float())
    return result


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`, in fp32. A CPU rounds each term to its factors' precision, but never the sum."""
    if total is None:
        if left.dtype == torch.float32 or not left.is_cpu:
            return fp32_product(left, right)
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    if not left.is_cpu:
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    rows = _lines_per_block(right.shape[1])
    for block, part in zip(left.split(rows), total.split(rows), strict=True):
        part.add_(block @ right)
    return total


def _lines_per_block(length: int) -> int:
    return max(1, _BLOCK // max(1, length) // 256) * 256


def _has_bf16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and torch.ops.mkldnn._is_mkldnn_bf16_supported()
