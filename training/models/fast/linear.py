"""Linear layers that multiply through a CPU's faster library, and may add their weight's gradient in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

from training.models.kernels.products import add_product, faster_library, mkl_is_slow, product


def use_faster_library(model: nn.Module) -> None:
    """Where there is one for the model's weights."""
    for layer in linear_layers(model):
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32 and mkl_is_slow():
            layer.forward = partial(linear, layer)


def linear_layers(model: nn.Module) -> list[Any]:
    """Those that `linear` can stand in for."""
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def linear(layer: Any, hidden: Tensor, in_place: bool = False) -> Tensor:
    """The layer's forward pass. With `in_place`, the backward pass adds to the weight's `.grad`, if it has one."""
    return _Linear.apply(hidden, layer.weight, layer.bias, layer, layer.weight.grad if in_place else None)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, _: Tensor | None, layer: Any, into: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight)
        ctx.is_transposed = isinstance(layer, Conv1D)
        ctx.into = into
        with faster_library(hidden, weight if ctx.is_transposed else weight.T):
            # Autograd would refuse a later change in place if this were a view.
            return type(layer).forward(layer, hidden).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        needs_hidden, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        rows = upstream.reshape(-1, upstream.shape[-1])
        hidden_gradient = weight_gradient = None
        if needs_hidden:
            hidden_gradient = product(rows, weight.T if ctx.is_transposed else weight)
            hidden_gradient = hidden_gradient.view(*upstream.shape[:-1], hidden_gradient.shape[1])
        if needs_weight:
            hidden = hidden.reshape(-1, hidden.shape[-1])
            factors = (hidden.T, rows) if ctx.is_transposed else (rows.T, hidden)
            weight_gradient = add_product(ctx.into, *factors)
        bias_gradient = rows.sum(dim=0, dtype=torch.float32) if needs_bias else None
        return hidden_gradient, weight_gradient if ctx.into is None else None, bias_gradient, None, None
