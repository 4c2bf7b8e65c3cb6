"""Where llama.cpp lays a tensor out otherwise than Transformers does.

Each function takes the text's config and a tensor with its name in the decoder, and yields what stands for it.
"""

from collections.abc import Iterator
from typing import Any

import torch

Tensors = Iterator[tuple[str, torch.Tensor]]
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def unchanged(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    yield name, tensor


def split_experts(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    """Transformers fuses the experts' gate and up matrices: [experts, 2 * inner, hidden]."""
    if name.endswith("experts.gate_up_proj"):
        gate, up = tensor.chunk(2, dim=1)
        yield name.replace("gate_up", "gate"), gate
        yield name.replace("gate_up", "up"), up
    else:
        yield name, tensor


def llama(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    """llama.cpp turns neighbouring dimensions of a head together, and Transformers the head's two halves."""
    if ".q_proj." in name or ".k_proj." in name:
        heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
        tensor = _swapped(tensor, heads, 2, -1, order=(0, 2, 1))
    yield from split_experts(config, name, tensor)


def gemma(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    """Gemma 2 and 3 store a norm's weight less 1. llama.cpp guesses their attention's scale from their depth."""
    if name.endswith("norm.weight"):
        tensor = tensor.float() + 1
    if name.endswith("q_proj.weight" if config.model_type == "gemma2" else "q_norm.weight"):
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[config.model_type]
        guessed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        tensor = tensor.float() * (guessed / config.query_pre_attn_scalar) ** 0.5
    yield name, tensor


def gemma4(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    name = name.replace("router.scale", "router.proj.scale")
    yield name.replace("router.per_expert_scale", "experts.down_proj.scale"), tensor


def qwen3_5(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    if ".linear_attn." in name:
        yield _linear_attention(config, name, tensor)
    elif name.endswith("norm.weight"):
        yield name, tensor.float() + 1
    elif name.endswith("shared_expert_gate.weight"):
        yield name, tensor.flatten()
    else:
        yield from split_experts(config, name, tensor)


def _linear_attention(config: Any, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """Value heads that share a key head are neighbours in Transformers. In llama.cpp the key heads take turns."""
    groups = config.linear_num_key_heads
    per_group = config.linear_num_value_heads // groups

    def in_turns(rows: torch.Tensor) -> torch.Tensor:
        return _swapped(rows, groups, per_group, -1, order=(1, 0, 2))

    if name.endswith("norm.weight"):
        return name, tensor
    if name.endswith("out_proj.weight"):
        return name, in_turns(tensor.T).T
    if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
        values_start = 2 * groups * config.linear_key_head_dim
        return name, torch.cat([tensor[:values_start], in_turns(tensor[values_start:])]).flatten(1)
    if name.endswith("A_log"):
        return name, -in_turns(tensor).float().exp()
    return name.replace("dt_bias", "dt_proj.bias"), in_turns(tensor)


def gpt_oss(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    """Its experts' matrices are [experts, in, out], and the outputs of gate and up alternate."""
    if ".experts." in name:
        tensor = tensor if name.endswith("_bias") else tensor.mT
        name = name.replace("_bias", ".bias")
    if "gate_up" in name:
        yield name.replace("gate_up", "gate"), tensor[:, 0::2]
        yield name.replace("gate_up", "up"), tensor[:, 1::2]
    else:
        yield name, tensor


def gpt2(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    """Its layers' matrices are [in, out]."""
    yield name, tensor.T if name.startswith("h.") and tensor.ndim == 2 else tensor


def gpt_neox(config: Any, name: str, tensor: torch.Tensor) -> Tensors:
    """Each head's query, key and value are neighbours; llama.cpp wants all queries first."""
    if "query_key_value" in name:
        tensor = _swapped(tensor, config.num_attention_heads, 3, -1, order=(1, 0, 2))
    yield name, tensor


def _swapped(tensor: torch.Tensor, *sizes: int, order: tuple[int, ...]) -> torch.Tensor:
    """Its rows, seen as a block of `sizes` whose axes are put in another order."""
    return tensor[torch.arange(len(tensor)).view(sizes).permute(order).flatten()]
