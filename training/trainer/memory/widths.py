"""How many numbers a token takes up in a model's blocks, which need not be alike."""

from typing import Any

from torch import nn

from training.models.blocks import layer_configs

_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "mlp", "moe")  # any state of theirs does not grow


def inner_width(config: Any, blocks: list[nn.Module], width: int) -> int:
    """Of the MLPs and experts that a token goes through in a block, on average."""
    layers = layer_configs(config, len(blocks))
    widths = [_inner_width(layer, block, width) for layer, block in zip(layers, blocks, strict=False)]
    return sum(widths) // len(widths) if widths else 4 * width


def cached_width(config: Any, blocks: int, width: int) -> int:
    """Of a token's keys and values in all blocks. Our decoder keeps them even for a block that reuses another's."""
    layers = layer_configs(config, max(blocks, 1))
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    return sum(
        _cached_width(each, width) for index, each in enumerate(layers) if kinds.get(index) not in _WITHOUT_CACHE
    )


def _inner_width(layer: Any, block: nn.Module, width: int) -> int:
    chosen = getattr(layer, "num_experts_per_tok", None) or getattr(layer, "top_k_experts", None) or 1
    found = 0
    for name, parameter in block.named_parameters():
        if name.endswith("down_proj.weight"):
            found += parameter.numel() // width
        elif name.endswith("down_proj"):  # all experts in one tensor; each that is chosen has a copy of the token too
            found += chosen * (parameter[0].numel() // width + width)
    named = getattr(layer, "intermediate_size", None)
    return found or (named if isinstance(named, int) else 4 * width)


def _cached_width(layer: Any, width: int) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    if getattr(layer, "kv_lora_rank", None):  # latent attention, which our decoder keeps expanded
        return heads * (layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim)
    head_width = getattr(layer, "head_dim", None) or width // heads
    return 2 * head_width * (getattr(layer, "num_key_value_heads", None) or heads)
