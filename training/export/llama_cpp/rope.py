"""Rotary position embeddings, as llama.cpp's keys or as a factor for each frequency."""

import logging
import math
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from training.export.llama_cpp.errors import InexpressibleError

logger = logging.getLogger(__name__)

_UNSCALED = ("default", "dynamic")  # the second scales only beyond the model's context
_STILL = 1e30  # divides a frequency that must not turn at all


def add_rope(writer: GGUFWriter, config: Any, width: int, takes_factors: bool) -> torch.Tensor | None:
    """Of the layers that see the whole context; `width` dimensions of a head turn.

    Returns what each frequency is to be divided by, [width / 2], if no key can say it.
    """
    layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope["rope_type"]
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if layer_type:
        _add_local_rope(writer, config.rope_parameters["sliding_attention"])
    if kind in _UNSCALED:
        return None
    if kind == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
        return None
    # YaRN's scale of the attention would reach the sliding layers too.
    if kind not in ("llama3", "proportional") and (kind != "yarn" or layer_type):
        raise InexpressibleError(f"its rope_type is {kind}")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if _is_plain_yarn(rope, config.model_type):
            factor = rope["factor"]
            writer.add_rope_scaling_type(RopeScalingType.YARN)
            writer.add_rope_scaling_factor(factor)
            writer.add_rope_scaling_attn_factors(scale / (1 + 0.1 * math.log(factor)))  # llama.cpp applies the rest
            return None
        writer.add_rope_scaling_attn_factors(scale)
    if not takes_factors:
        raise InexpressibleError(f"its {kind} rope_parameters are not among those that llama.cpp has for this family")
    unscaled = rope["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return (unscaled / frequencies).clamp(max=_STILL).float()


def _add_local_rope(writer: GGUFWriter, rope: dict[str, Any]) -> None:
    if rope["rope_type"] != "default" or rope.get("partial_rotary_factor", 1) != 1:
        raise InexpressibleError("the rope_parameters of its sliding layers are not the default ones")
    writer.add_rope_freq_base_swa(rope["rope_theta"])


def _is_plain_yarn(rope: dict[str, Any], model_type: str) -> bool:
    """llama.cpp has one pair of betas, and rounds the ends of the ramp between them."""
    if (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) != (32, 1) or (rope["factor"] or 0) <= 1:
        return False
    is_rounded = rope.get("truncate", True)
    if not is_rounded and model_type == "gpt_oss":
        logger.warning("llama.cpp rounds the ends of YaRN's ramp in every gpt-oss, so its logits differ slightly.")
        return True
    return bool(is_rounded)
