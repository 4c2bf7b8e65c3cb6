"""Pointwise layers that keep only their inputs for the backward pass, and go through memory fewer times."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.dtype != torch.float32 or hidden.is_cuda:  # CUDA has a fused kernel
        return functional.rms_norm(hidden, hidden.shape[-1:], weight, epsilon)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(hidden, weight, epsilon)
    return (hidden * _inverse_rms(hidden, epsilon)).mul_(weight)


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of [tokens, heads, dim]. The angles are [tokens, 1, dim], with two equal halves."""
    return _Rotation.apply(states, cos, sin) if states.requires_grad else _rotate(states, cos, sin, 1)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SwiGLU."""
    return _Gate.apply(gate, up) if torch.is_grad_enabled() else functional.silu(gate).mul_(up)


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    return squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result, half = states * cos, states.shape[-1] // 2
    (first, second), (new_first, new_second), sin = states.split(half, -1), result.split(half, -1), sin[..., :half]
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(hidden, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        products = (upstream * hidden).flatten(0, -2)
        weight_gradient, along = scale.flatten() @ products, (products @ weight).view_as(scale)
        gradient = torch.mul(upstream, weight, out=products.view_as(hidden))
        return gradient.addcmul_(hidden, along * scale**2, value=-1 / len(weight)).mul_(scale), weight_gradient, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(states, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(upstream, cos, sin, -1), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_gradient = upstream * up
        torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient)
        return gate_gradient, functional.silu(gate).mul_(upstream)
