"""Faster forward passes for the layers that we know. The start-up self-check decides whether a model keeps them.

Modules, parameters and hooks stay as they are, so ZeRO, tensor parallelism, LoRA and saving see no change.
The pointwise layers keep only their inputs for the backward pass, and go through memory fewer times.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from transformers import PreTrainedModel

from training.models.attention import AttentionPlan
from training.models.blocks import blocks_of
from training.models.kernels import native
from training.models.overriding import overriding
from training.models.reach import reach_of
from training.models.row_attention import AttentionRule

LLAMA_LAYOUTS = ("Llama", "Mistral", "Qwen2", "Qwen3")
# What follows attention in a block, under the usual names. Each treats every position by itself.
_AFTER_ATTENTION = ("mlp", "self_attn.o_proj", "attn.c_proj", "attention.dense", "self_attn.out_proj")


def add_fast_layers(transformer: PreTrainedModel) -> None:
    """Replace the forward pass of each known layer, and of the last block."""
    for module in transformer.base_model.modules():
        if forward := _FORWARDS.get(type(module).__name__):
            module.forward = partial(forward, module)
    for block in blocks_of(transformer)[-1:]:
        # The router's loss needs every position, and a router may read what the shortcut leaves out.
        if not any("expert" in name for name, _ in block.named_modules()):
            block.forward = partial(_last_block, block)


def remove_fast_layers(transformer: PreTrainedModel) -> None:
    """Give every layer its own forward pass back."""
    for module in transformer.base_model.modules():
        if getattr(module.forward, "func", None) in (*_FORWARDS.values(), _last_block):
            del module.forward


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, hidden: Tensor) -> Tensor:
    if mlp.config.hidden_act != "silu":
        return type(mlp).forward(mlp, hidden)
    return mlp.down_proj(gated(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _gelu(_: nn.Module, hidden: Tensor) -> Tensor:
    return functional.gelu(hidden, approximate="tanh")


def _attention(attention: Any, hidden_states: Tensor, **options: Any) -> tuple[Tensor, None]:
    plan = options.get("attention_plan")
    reach = reach_of(attention)
    if plan is None or reach is None or (attention.training and attention.attention_dropout):
        return type(attention).forward(attention, hidden_states, **options)
    query, key, value = (
        projection(hidden_states).view(hidden_states.shape[1], -1, attention.head_dim)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query = attention.q_norm(query)
        key = attention.k_norm(key)
    cos, sin = (angles.transpose(0, 1) for angles in options["position_embeddings"])
    output = plan(rotated(query, cos, sin), rotated(key, cos, sin), value, AttentionRule(attention.scaling, reach))
    return attention.o_proj(output.reshape(1, len(output), -1)), None


def _last_block(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    """No later attention reads its output, so most of it runs only on the positions that are wanted."""
    plan: AttentionPlan | None = options.get("attention_plan")
    with ExitStack() as stack:
        if plan and plan.wanted is not None:
            for name, module in block.named_modules():
                if name in _AFTER_ATTENTION:
                    stack.enter_context(overriding(module, "forward", partial(_only_at, plan.wanted, module.forward)))
        return type(block).forward(block, *inputs, **options)


def _only_at(wanted: Tensor, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    output = forward(hidden.index_select(1, wanted))
    return output.new_zeros(*hidden.shape[:2], output.shape[2]).index_copy_(1, wanted, output)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension of `hidden`, [..., width]."""
    if not hidden.is_cpu:  # CUDA has a fused kernel
        return functional.rms_norm(hidden, hidden.shape[-1:], weight, epsilon)
    if native.suits(hidden, weight):
        return _NativeRMSNorm.apply(hidden.flatten(0, -2), weight, epsilon).view(hidden.shape)
    return _RMSNorm.apply(hidden, weight, epsilon) if torch.is_grad_enabled() else _normed(hidden, weight, epsilon)[0]


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of [tokens, heads, dim]. The angles are [tokens, 1, dim], with two equal halves."""
    return _Rotation.apply(states, cos, sin) if states.requires_grad else _rotate(states, cos, sin, 1)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SwiGLU of two tensors of one shape."""
    if native.suits(gate, up):
        return _NativeGate.apply(gate.flatten(0, -2), up.flatten(0, -2)).view(gate.shape)
    return _Gate.apply(gate, up) if torch.is_grad_enabled() else functional.silu(gate).mul_(up)


def _normed(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """And the inverse RMS. Both are computed in fp32."""
    wide = hidden.float()
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    scale = squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
    return (wide * scale).mul_(weight).to(hidden.dtype), scale


def _rotate(states: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if native.suits(states, cos, sin):
        return native.rotated(states.clone(), cos, sin * direction)
    half = states.shape[-1] // 2
    result = states * cos
    first, second = states.split(half, -1)
    new_first, new_second = result.split(half, -1)
    sin = sin[..., :half]
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scale = _normed(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale, upstream = (each.float() for each in (*ctx.saved_tensors, upstream))
        products = (upstream * hidden).flatten(0, -2)
        weight_gradient = scale.flatten() @ products
        along = (products @ weight).view_as(scale)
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


class _NativeRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.epsilon = epsilon
        return native.rms_norm(hidden, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight = ctx.saved_tensors
        return *native.rms_norm_gradients(hidden, weight, upstream, ctx.epsilon), None


class _NativeGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return native.gated(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return native.gate_gradients(gate, up, upstream)


_FORWARDS: dict[str, Callable[..., Any]] = {"NewGELUActivation": _gelu} | {
    layout + part: forward
    for layout in LLAMA_LAYOUTS
    for part, forward in (("RMSNorm", _norm), ("MLP", _mlp), ("Attention", _attention))
}
