"""Linear layers for the few rows of a decoding pass. MKL computes those sooner with the weight as the left factor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.models.overriding import overriding

_FEW_ROWS = range(4, 57)  # with fewer or more, the usual order is as fast or faster


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
        yield


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    return linear(hidden, layer.weight, layer.bias)


def _is_for_mkl(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkl.is_available()
