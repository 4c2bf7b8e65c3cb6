"""Linear layers for the few rows of a decoding pass. MKL computes those sooner with the weight as the left factor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.models.heads import LogProbHead
from training.models.overriding import overriding

_FEW_ROWS = range(4, 57)  # with fewer or more, the usual order is as fast or faster
# With this many rows, one product with a large matrix is half as fast as one per block that fits the CPU's cache.
_ROWS_IN_BLOCKS = range(4, 16)
_BLOCK = 96


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`: [..., inputs] -> [..., outputs]."""
    rows = hidden.shape[:-1]
    if rows.numel() not in _FEW_ROWS or not _is_for_mkl(hidden):
        return functional.linear(hidden, weight, bias)
    output = (weight @ hidden.flatten(0, -2).T).T.contiguous().unflatten(0, rows)
    return output if bias is None else output.add_(bias)


@contextmanager
def with_few_rows(model: nn.Module) -> Iterator[None]:
    """For passes without gradients. GPT-2's layers hold their weights transposed, and would lose by it."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is nn.Linear and _is_for_mkl(module.weight):
                stack.enter_context(overriding(module, "forward", partial(_forward, module)))
            elif isinstance(module, LogProbHead) and _is_for_mkl(module.weight):
                stack.enter_context(overriding(module, "product", partial(_logits, module)))
        yield


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    return linear(hidden, layer.weight, layer.bias)


def _logits(head: LogProbHead, hidden: Tensor) -> Tensor:
    if len(hidden) not in _ROWS_IN_BLOCKS:
        return linear(hidden, head.weight, head.bias)
    whole = len(head.weight) // _BLOCK * _BLOCK
    blocks = head.weight[:whole].unflatten(0, (whole // _BLOCK, _BLOCK))
    parts = torch.bmm(hidden.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1)
    logits = torch.cat([parts, hidden @ head.weight[whole:].T], dim=1)
    return logits if head.bias is None else logits + head.bias


def _is_for_mkl(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkl.is_available()
