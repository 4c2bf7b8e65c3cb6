"""Layers that add their weight's gradient straight to its `.grad`.

Autograd makes a new tensor for it in every pass and then adds that, which on a CPU costs page faults and fragments
the heap. Hooks on a weight never see these gradients, so this is not for ZeRO, which reduces them from hooks.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from training.models.fast.linear import linear, linear_layers
from training.models.heads import LogProbHead


def accumulate_in_place(model: nn.Module) -> None:
    """The gradients are fp32, also of half-precision weights. The caller must zero them rather than drop them."""
    for parameter in model.parameters():
        # From the first pass on, or a resumed run would round differently.
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad_dtype = torch.float32
            parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
    for layer in linear_layers(model):
        layer.forward = partial(linear, layer, in_place=True)
    module: Any
    for module in model.modules():
        if isinstance(module, LogProbHead):
            module.accumulates_in_place = True
        elif type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq):
            module.forward = partial(_embedding, module)  # type: ignore[method-assign]


def _embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or layer.weight.grad is None:
        return nn.Embedding.forward(layer, ids)
    return _Embedding.apply(layer.weight, ids, layer)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, layer: nn.Embedding) -> Tensor:
        ctx.ids = ids.flatten()
        ctx.layer = layer
        return functional.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        ids = ctx.ids
        rows = upstream.flatten(0, -2)
        if (padding := ctx.layer.padding_idx) is not None:
            rows = rows[ids != padding]
            ids = ids[ids != padding]
        ctx.layer.weight.grad.index_add_(0, ids, rows.float())
        return None, None, None
