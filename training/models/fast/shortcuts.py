"""Faster forward passes for the layers that we know. The start-up self-check decides whether a model keeps them.

Modules, parameters and hooks stay as they are, so ZeRO, tensor parallelism, LoRA and saving see no change.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from training.models.attention import AttentionPlan
from training.models.blocks import blocks_of
from training.models.fast.lean_ops import gated, rms_norm, rotated
from training.models.overriding import overriding

_LLAMA_LAYOUTS = ("Llama", "Mistral", "Qwen2", "Qwen3")
# What follows attention in a block, under the usual names. Each treats every position by itself.
_AFTER_ATTENTION = ("mlp", "self_attn.o_proj", "attn.c_proj", "attention.dense", "self_attn.out_proj")


def add_shortcuts(transformer: Any) -> None:
    for module in transformer.base_model.modules():
        if forward := _FORWARDS.get(type(module).__name__):
            module.forward = partial(forward, module)
    for block in blocks_of(transformer)[-1:]:
        block.forward = partial(_last_block, block)


def remove_shortcuts(transformer: Any) -> None:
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
    if plan is None or (attention.training and attention.attention_dropout):
        return type(attention).forward(attention, hidden_states, **options)
    query, key, value = (
        projection(hidden_states).view(hidden_states.shape[1], -1, attention.head_dim)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    cos, sin = (angles.transpose(0, 1) for angles in options["position_embeddings"])
    output = plan(rotated(query, cos, sin), rotated(key, cos, sin), value, attention.scaling)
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


_FORWARDS: dict[str, Callable[..., Any]] = {"NewGELUActivation": _gelu} | {
    layout + part: forward
    for layout in _LLAMA_LAYOUTS
    for part, forward in (("RMSNorm", _norm), ("MLP", _mlp), ("Attention", _attention))
}
