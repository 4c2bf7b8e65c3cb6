"""The families that are written here, and each one's settings under llama.cpp's keys.

llama.cpp has much of a family built in, such as its activation. A config that departs from that is refused.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gguf import MODEL_ARCH, GGUFWriter

from training.export.llama_cpp import layouts
from training.export.llama_cpp.errors import InexpressibleError
from training.export.llama_cpp.rope import add_rope

logger = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 2048
_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH
    layout: Callable[[Any, str, torch.Tensor], layouts.Tensors]
    built_in: Mapping[str, tuple[object, ...]]  # the values that a setting may have
    add_own_settings: Callable[[GGUFWriter, Any], None]
    has_windows: bool = False
    ties_head: bool = True  # whether llama.cpp takes the embeddings for a missing head


def add_settings(writer: GGUFWriter, family: Family, config: Any) -> torch.Tensor | None:
    """`config` is the text's. Returns the factors of the rotary frequencies, if the file needs them."""
    for name, allowed in family.built_in.items():
        if (value := getattr(config, name, allowed[0])) not in allowed:
            raise InexpressibleError(f"its {name} is {value}, where llama.cpp has {allowed[0]}")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings if family.has_windows else _context(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    family.add_own_settings(writer, config)
    if family.architecture == MODEL_ARCH.GPT2:
        return None

    is_gemma4 = family.architecture == MODEL_ARCH.GEMMA4
    head_size = _head_size(config.per_layer_config[-1] if is_gemma4 else config)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    turns_partly = family.architecture in (MODEL_ARCH.GPTNEOX, MODEL_ARCH.QWEN35, MODEL_ARCH.QWEN35MOE)
    width = int(head_size * config.rope_parameters.get("partial_rotary_factor", 1)) if turns_partly else head_size
    takes_factors = is_gemma4 or family.architecture in (MODEL_ARCH.LLAMA, MODEL_ARCH.MISTRAL3)
    factors = add_rope(writer, config, width, takes_factors)
    return torch.ones(width // 2) if is_gemma4 and factors is None else factors


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _context(config: Any) -> int:
    """Of a family whose sliding window llama.cpp ignores. Within the window that makes no difference."""
    slides = config.model_type != "llama" and _SLIDING in (getattr(config, "layer_types", None) or [_SLIDING])
    window = getattr(config, "sliding_window", None) if slides else None
    if not window or window >= config.max_position_embeddings:
        return config.max_position_embeddings
    if window < _SHORTEST_CONTEXT:
        raise InexpressibleError(f"its sliding_window is {window}, and llama.cpp has none for this family")
    logger.warning("llama.cpp has no sliding window for this family, so the file's context is %d tokens.", window)
    return window


def _period(config: Any) -> int:
    """llama.cpp knows only patterns in which every so-manieth layer has full attention."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    period = [*is_full, True].index(True) + 1
    if is_full != [(layer + 1) % period == 0 for layer in range(len(is_full))]:
        raise InexpressibleError("its layer_types do not repeat regularly")
    return period


def _llama(writer: GGUFWriter, config: Any) -> None:
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if inner := getattr(config, "intermediate_size", None):
        writer.add_feed_forward_length(inner)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(getattr(config, "num_experts", None) or config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(
            getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        )


def _ministral3(writer: GGUFWriter, config: Any) -> None:
    _llama(writer, config)
    if beta := config.rope_parameters.get("llama_4_scaling_beta"):
        if config.rope_parameters["rope_type"] != "yarn":
            writer.add_rope_scaling_orig_ctx_len(config.rope_parameters["original_max_position_embeddings"])
        writer.add_attn_temperature_scale(beta)


def _qwen2(writer: GGUFWriter, config: Any) -> None:
    if _head_size(config) * config.num_attention_heads != config.hidden_size:
        raise InexpressibleError("its heads together are not as wide as its hidden_size")
    _llama(writer, config)


def _qwen3_5(writer: GGUFWriter, config: Any) -> None:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise InexpressibleError("its linear_key_head_dim and linear_value_head_dim differ")
    _llama(writer, config)
    writer.add_full_attention_interval(_period(config))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_rope_dimension_sections([*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0])
    if shared := getattr(config, "shared_expert_intermediate_size", None):
        writer.add_expert_shared_feed_forward_length(shared)


def _windowed(writer: GGUFWriter, config: Any) -> None:
    _llama(writer, config)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(_period(config))
    if cap := getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(cap)


def _gemma2(writer: GGUFWriter, config: Any) -> None:
    if not (config.attn_logit_softcapping and config.final_logit_softcapping):
        raise InexpressibleError("it lacks the soft caps that llama.cpp always applies")
    _windowed(writer, config)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)


def _gemma4(writer: GGUFWriter, config: Any) -> None:
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    slides = [kind == _SLIDING for kind in config.layer_types]
    sizes = {(is_local, layer.head_dim) for is_local, layer in zip(slides, layers, strict=True)}
    if len(sizes) != 2 or slides[-1] or not any(slides):
        raise InexpressibleError("its layers are not of one sliding and one global kind, with a global one last")
    first_sharing = len(layers) - config.num_kv_shared_layers
    # A layer that reuses keys and values gets those of the last two layers that have their own.
    if config.num_kv_shared_layers and slides[first_sharing - 2 : first_sharing] != [True, False]:
        raise InexpressibleError("its num_kv_shared_layers do not begin after a sliding and a global layer")
    is_wide = [config.use_double_wide_mlp and index >= first_sharing for index in range(len(layers))]
    writer.add_feed_forward_length([config.intermediate_size * (2 if wide else 1) for wide in is_wide])
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(slides)
    local_size = dict(sizes)[True]
    writer.add_key_length_swa(local_size)
    writer.add_value_length_swa(local_size)
    writer.add_rope_dimension_count_swa(local_size)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
    writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        raise InexpressibleError("its vocab_size_per_layer_input is not its vocab_size")
    if config.enable_moe_block:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _gpt2(writer: GGUFWriter, config: Any) -> None:
    writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def _gpt_neox(writer: GGUFWriter, config: Any) -> None:
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_parallel_residual(config.use_parallel_residual)


_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")  # the last is within 5e-4 of the others
_SILU = {"hidden_act": ("silu", "swish")}
_QWEN3 = _SILU | {"attention_bias": (False,)}
_QWEN3_MOE: dict[str, tuple[object, ...]] = _QWEN3 | {
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
}
_GEMMA = {
    "hidden_activation": _GELU,
    "attention_bias": (False,),
    "use_bidirectional_attention": (False, None, "vision"),
}
_GEMMA3 = _GEMMA | {"attn_logit_softcapping": (None,)}
_GPT_OSS = {"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7.0,)}
_GPT2 = {
    "activation_function": _GELU,
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_GPT_NEOX = {"hidden_act": _GELU, "attention_bias": (True,)}

# By the `model_type` of the text's config.
FAMILIES = {
    "llama": Family(MODEL_ARCH.LLAMA, layouts.llama, _SILU, _llama),
    "mistral": Family(MODEL_ARCH.LLAMA, layouts.llama, _SILU, _llama),
    "mixtral": Family(MODEL_ARCH.LLAMA, layouts.llama, _SILU, _llama),
    "ministral3": Family(MODEL_ARCH.MISTRAL3, layouts.llama, _SILU, _ministral3),
    "qwen2": Family(MODEL_ARCH.QWEN2, layouts.unchanged, _SILU, _qwen2),
    "qwen3": Family(MODEL_ARCH.QWEN3, layouts.unchanged, _QWEN3, _llama),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE, layouts.split_experts, _QWEN3_MOE, _llama),
    "qwen3_5_text": Family(MODEL_ARCH.QWEN35, layouts.qwen3_5, _QWEN3, _qwen3_5),
    "qwen3_5_moe_text": Family(MODEL_ARCH.QWEN35MOE, layouts.qwen3_5, _QWEN3, _qwen3_5),
    "gemma2": Family(MODEL_ARCH.GEMMA2, layouts.gemma, _GEMMA | {"tie_word_embeddings": (True,)}, _gemma2, True),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, layouts.gemma, _GEMMA3, _windowed, has_windows=True),
    "gemma4_text": Family(MODEL_ARCH.GEMMA4, layouts.gemma4, _GEMMA, _gemma4, has_windows=True),
    "gpt_oss": Family(MODEL_ARCH.GPT_OSS, layouts.gpt_oss, _GPT_OSS, _windowed, has_windows=True, ties_head=False),
    "gpt2": Family(MODEL_ARCH.GPT2, layouts.gpt2, _GPT2, _gpt2),
    "gpt_neox": Family(MODEL_ARCH.GPTNEOX, layouts.gpt_neox, _GPT_NEOX, _gpt_neox, ties_head=False),
}
