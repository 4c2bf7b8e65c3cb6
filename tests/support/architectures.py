"""Tiny random models of the families that people tune, each with the features of its published checkpoints."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

WINDOW = 6  # shorter than any row of `tiny.pairs`
MEDIA = ("<image>", "<video>", "<audio>", "<media>", "</media>")
TOWERS = ("vision_tower", "visual", "audio_tower", "multi_modal_projector", "embed_vision", "embed_audio")
_LOCAL_THEN_GLOBAL = ["sliding_attention", "full_attention"]


@cache
def _backend():
    specials = ("<bos>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", *MEDIA)
    return tiny.byte_level_tokenizer(specials, pad_token="<pad>", eos_token="<eos>").backend_tokenizer.to_str()


def make_tokenizer():
    named = {"bos_token": "<bos>", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    backend = Tokenizer.from_str(_backend())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML, **named)


def _ids(**tokens):
    return {name: make_tokenizer().convert_tokens_to_ids(token) for name, token in tokens.items()}


def _text(**own):
    """Weights are large enough that attention and positions matter."""
    return {
        "vocab_size": len(make_tokenizer()),
        **_ids(bos_token_id="<bos>", eos_token_id="<|im_end|>", pad_token_id="<pad>"),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
    } | own


def _vision(**own):
    """Its stack of blocks is longer than the text's, as in the small published models."""
    return {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2} | own


def _gemma(**own):
    return _text(head_dim=16, sliding_window=WINDOW, layer_types=list(_LOCAL_THEN_GLOBAL)) | own


def _gemma3_text():
    rope = {"sliding_attention": {"rope_type": "default"}, "full_attention": {"rope_type": "linear", "factor": 8.0}}
    return transformers.Gemma3TextConfig(**_gemma(query_pre_attn_scalar=12, rope_parameters=rope))


def _gemma3():
    return transformers.Gemma3Config(
        text_config=_gemma3_text(),
        vision_config=transformers.SiglipVisionConfig(**_vision(image_size=8, patch_size=4, vision_use_head=False)),
        mm_tokens_per_image=4,
        **_ids(image_token_index="<image>", boi_token_index="<media>", eoi_token_index="</media>"),
    )


def _gemma4_text():
    """As E2B and E4B: per-layer inputs, and last layers that reuse the keys and values of earlier ones."""
    return transformers.Gemma4TextConfig(
        **_gemma(num_hidden_layers=4, layer_types=2 * _LOCAL_THEN_GLOBAL, head_dim=8),
        global_head_dim=16,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=len(make_tokenizer()),
        final_logit_softcapping=3.0,
    )


def _gemma4_moe_text():
    """As 26B-A4B: experts beside the dense MLP, and global layers with fewer heads, whose values are their keys."""
    return transformers.Gemma4TextConfig(
        **_gemma(head_dim=8),
        global_head_dim=16,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        use_bidirectional_attention="vision",
        final_logit_softcapping=3.0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=16,
    )


def _gemma4(text, hears):
    vision = _vision(num_key_value_heads=2, head_dim=8, patch_size=4, position_embedding_size=16)
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    return transformers.Gemma4Config(
        text_config=text,
        vision_config=vision | {"use_clipped_linears": hears, "standardize": not hears},
        audio_config=audio | {"subsampling_conv_channels": [8, 4]} if hears else None,
        **_ids(image_token_id="<image>", video_token_id="<video>", audio_token_id="<audio>"),
        **_ids(boi_token_id="<media>", eoi_token_id="</media>", boa_token_id="<media>", eoa_token_index="</media>"),
    )


def _qwen3_5_sizes():
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    return _text(
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        rope_parameters=rope,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        pad_token_id=None,
    )


def _qwen3_5_text():
    return transformers.Qwen3_5TextConfig(**_qwen3_5_sizes(), tie_word_embeddings=True)


def _qwen3_5_moe_text():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes = {name: value for name, value in _qwen3_5_sizes().items() if name != "intermediate_size"}
    return transformers.Qwen3_5MoeTextConfig(**sizes, **experts, shared_expert_intermediate_size=16)


def _qwen3_5(config_class, text):
    vision = {"depth": 6, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
    return config_class(
        text_config=text,
        vision_config=vision | {"out_hidden_size": 32, "num_position_embeddings": 16},
        tie_word_embeddings=text.tie_word_embeddings,
        **_ids(image_token_id="<image>", video_token_id="<video>"),
        **_ids(vision_start_token_id="<media>", vision_end_token_id="</media>"),
    )


def _mistral3():
    return transformers.Mistral3Config(
        text_config=transformers.MistralConfig(**_text(head_dim=16, sliding_window=None)),
        vision_config=transformers.PixtralVisionConfig(**_vision(image_size=16, patch_size=4)),
        tie_word_embeddings=False,
        **_ids(image_token_index="<image>"),
    )


def _ministral3():
    """Mistral 3's small models: the same wrapper, tied embeddings, and queries scaled by their position."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 8}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    return transformers.Mistral3Config(
        text_config=transformers.Ministral3Config(**_text(head_dim=16, rope_parameters=rope, tie_word_embeddings=True)),
        vision_config=transformers.PixtralVisionConfig(**_vision(image_size=16, patch_size=4)),
        **_ids(image_token_index="<image>"),
    )


def _gpt_oss():
    """MXFP4 needs widths that are multiples of 32."""
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
    sizes = _text(head_dim=16, intermediate_size=32, sliding_window=WINDOW, rope_parameters=rope)
    return transformers.GptOssConfig(**sizes, num_local_experts=4, num_experts_per_tok=2)


def _deepseek_v3():
    return transformers.DeepseekV3Config(
        **_text(num_key_value_heads=4),
        first_k_dense_replace=1,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=8,
    )


def _processor(processor, image_processor, **others):
    """The files as they are published. Most of the classes that write them need torchvision."""
    named = {"processor_class": processor}
    images = named | {"image_processor_type": image_processor, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    files = {"preprocessor_config.json": images, "processor_config.json": named}
    return files | {f"{name}.json": named | content for name, content in others.items()}


_GEMMA4_FILES = {
    "processor_config.json": {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "patch_size": 4},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
}
_PIXTRAL_FILES = _processor("PixtralProcessor", "PixtralImageProcessor")
_QWEN_FILES = _processor(
    "Qwen3VLProcessor",
    "Qwen2VLImageProcessor",
    video_preprocessor_config={"video_processor_type": "Qwen3VLVideoProcessor"},
)
_MTP = ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")


@dataclass(frozen=True)
class Architecture:
    title: str
    class_name: str
    config: Callable[[], transformers.PreTrainedConfig]
    has_experts: bool = False
    processor_files: dict[str, dict] = field(default_factory=dict)
    unloaded: tuple[str, ...] = ()  # tensors of the checkpoint that its class does not load


ARCHITECTURES = {
    "llama": Architecture("Llama", "LlamaForCausalLM", lambda: transformers.LlamaConfig(**_text())),
    "qwen3": Architecture(
        "Qwen3", "Qwen3ForCausalLM", lambda: transformers.Qwen3Config(**_text(head_dim=16, tie_word_embeddings=True))
    ),
    "mistral": Architecture(
        "Mistral", "MistralForCausalLM", lambda: transformers.MistralConfig(**_text(sliding_window=WINDOW))
    ),
    "phi3": Architecture("Phi-3", "Phi3ForCausalLM", lambda: transformers.Phi3Config(**_text(sliding_window=WINDOW))),
    "gemma2": Architecture(
        "Gemma 2",
        "Gemma2ForCausalLM",
        lambda: transformers.Gemma2Config(
            **_gemma(query_pre_attn_scalar=12, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)
        ),
    ),
    "gemma3_text": Architecture("Gemma 3, text", "Gemma3ForCausalLM", _gemma3_text),
    "gemma3": Architecture(
        "Gemma 3",
        "Gemma3ForConditionalGeneration",
        _gemma3,
        processor_files=_processor("Gemma3Processor", "Gemma3ImageProcessor"),
    ),
    "gemma4_text": Architecture("Gemma 4, text", "Gemma4ForCausalLM", _gemma4_text),
    "gemma4": Architecture(
        "Gemma 4",
        "Gemma4ForConditionalGeneration",
        lambda: _gemma4(_gemma4_text(), hears=True),
        processor_files=_GEMMA4_FILES,
    ),
    "gemma4_moe": Architecture(
        "Gemma 4 MoE",
        "Gemma4ForConditionalGeneration",
        lambda: _gemma4(_gemma4_moe_text(), hears=False),
        has_experts=True,
        processor_files=_GEMMA4_FILES,
    ),
    "qwen3_5_text": Architecture("Qwen3.5, text", "Qwen3_5ForCausalLM", _qwen3_5_text),
    "qwen3_5": Architecture(
        "Qwen3.5",
        "Qwen3_5ForConditionalGeneration",
        lambda: _qwen3_5(transformers.Qwen3_5Config, _qwen3_5_text()),
        processor_files=_QWEN_FILES,
        unloaded=_MTP,
    ),
    "qwen3_5_moe": Architecture(
        "Qwen3.5 MoE",
        "Qwen3_5MoeForConditionalGeneration",
        lambda: _qwen3_5(transformers.Qwen3_5MoeConfig, _qwen3_5_moe_text()),
        has_experts=True,
        processor_files=_QWEN_FILES,
        unloaded=_MTP,
    ),
    "mistral3": Architecture("Mistral 3", "Mistral3ForConditionalGeneration", _mistral3, False, _PIXTRAL_FILES),
    "ministral3": Architecture("Ministral 3", "Mistral3ForConditionalGeneration", _ministral3, False, _PIXTRAL_FILES),
    "gpt_oss": Architecture("gpt-oss", "GptOssForCausalLM", _gpt_oss, has_experts=True),
    "qwen3_moe": Architecture(
        "Qwen3-MoE",
        "Qwen3MoeForCausalLM",
        lambda: transformers.Qwen3MoeConfig(
            **_text(head_dim=16), num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, norm_topk_prob=True
        ),
        has_experts=True,
    ),
    "mixtral": Architecture(
        "Mixtral",
        "MixtralForCausalLM",
        lambda: transformers.MixtralConfig(**_text(), num_local_experts=4, num_experts_per_tok=2),
        has_experts=True,
    ),
    "deepseek_v3": Architecture("DeepSeek-V3", "DeepseekV3ForCausalLM", _deepseek_v3, has_experts=True),
}
MULTIMODAL = [name for name, each in ARCHITECTURES.items() if each.processor_files]
MIXTURES = [name for name, each in ARCHITECTURES.items() if each.has_experts]


def make_model(name, **text_settings):
    """`text_settings` replace values of the text's config, such as `output_router_logits=True`."""
    architecture = ARCHITECTURES[name]
    config = architecture.config()
    config.get_text_config().update(text_settings)
    torch.manual_seed(0)
    model = getattr(transformers, architecture.class_name)(config)
    # Norms, biases, scales and some routers start as constants, which would hide a mistake in their use.
    for key, tensor in model.state_dict().items():
        if key.endswith("sinks"):
            tensor.normal_()
        elif tensor.isinf().any():
            tensor.clamp_(-10, 10)  # the bounds of Gemma 4's clipped layers
        elif tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model.eval()


def save_model(name, folder, **text_settings):
    """A checkpoint's folder as it is published, with a tiny ChatML tokenizer."""
    architecture = ARCHITECTURES[name]
    make_model(name, **text_settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    for file, content in architecture.processor_files.items():
        Path(folder, file).write_text(json.dumps(content, indent=2))
    if architecture.unloaded:
        path = Path(folder, "model.safetensors")
        others = {key: torch.randn(32, 32) for key in architecture.unloaded}
        save_file(load_file(path) | others, path, metadata={"format": "pt"})
    return str(folder)


def load_plain(name, folder, **options):
    """By plain Transformers, as the family's own class."""
    return getattr(transformers, ARCHITECTURES[name].class_name).from_pretrained(folder, **options)
