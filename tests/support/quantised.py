"""Checkpoints in the quantised formats that are published. Each function returns the plain tensors that one holds."""

import json
import re
from pathlib import Path

import torch
import transformers
from architectures import load_plain
from runs import weights
from safetensors.torch import save_file

from training.models.libraries import load_bitsandbytes

_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BLOCK = 16


def _write(folder, tensors, quantization):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))


def _cloned(folder):
    return {key: tensor.clone() for key, tensor in weights(folder).items()}  # their file is about to be replaced


def mxfp4(name, folder):
    """As gpt-oss: the experts have two 4-bit codes to a byte, and a power of two for every 32."""
    plain = _cloned(folder)
    stored = dict(plain)
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in plain if re.search(r"experts\.\w+_proj$", key)]:
        experts, inputs, outputs = stored.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-6, -3, codes.shape[:-1], generator=generator)
        stored[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{key}_scales"] = (exponents + 127).to(torch.uint8)
        plain[key] = (_FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2)
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _write(folder, stored, {"quant_method": "mxfp4", "modules_to_not_convert": unconverted})
    return plain


def fp8(name, folder, by_block=True):
    """As Qwen and DeepSeek, with a scale for each block of a matrix; or as Ministral 3, with one for all of it."""
    plain = _cloned(folder)
    stored = dict(plain)
    for key in [key for key in plain if re.search(r"(mlp|self_attn)\..*_proj\.weight$", key) and "vis" not in key]:
        rows, columns = plain[key].shape
        scales = (torch.rand((rows // _BLOCK, columns // _BLOCK) if by_block else ()) + 1) / 256
        spread = torch.kron(scales, torch.ones(_BLOCK, _BLOCK)) if by_block else scales
        stored[key] = (plain[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = scales
        if not by_block:
            stored[key.replace(".weight", ".activation_scale")] = torch.ones(())
        plain[key] = stored[key].float() * spread
    scheme = {"activation_scheme": "dynamic" if by_block else "static"}
    _write(folder, stored, {"quant_method": "fp8", "weight_block_size": [_BLOCK] * 2 if by_block else None} | scheme)
    return plain


def fp8_by_tensor(name, folder):
    return fp8(name, folder, by_block=False)


def _bitsandbytes(name, folder, restore, **settings):
    plain = _cloned(folder)
    quantization = transformers.BitsAndBytesConfig(**settings)
    model = load_plain(name, folder, quantization_config=quantization, device_map={"": "cpu"}, use_kernels=False)
    model.save_pretrained(Path(folder, "quantised"))
    stored = weights(Path(folder, "quantised"))
    _write(folder, stored, quantization.to_dict())
    return {key: restore(key, stored) if stored[key].dtype != plain[key].dtype else plain[key] for key in plain}


def nf4(name, folder):
    functional = load_bitsandbytes().functional

    def restore(key, stored):
        state = {other.removeprefix(f"{key}."): each for other, each in stored.items() if other.startswith(f"{key}.")}
        return functional.dequantize_4bit(stored[key], functional.QuantState.from_dict(state, "cpu"))

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return _bitsandbytes(name, folder, restore, **settings)


def int8(name, folder):
    load_bitsandbytes()

    def restore(key, stored):
        return stored[key] * stored[key.replace(".weight", ".SCB")][:, None] / 127

    return _bitsandbytes(name, folder, restore, load_in_8bit=True)
