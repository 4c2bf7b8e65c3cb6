"""Reads a quantised checkpoint into plain weights."""

import copy
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.integrations import is_deepspeed_zero3_enabled

from training.errors import UserError
from training.models.families import build, without_zero3
from training.models.libraries import load_bitsandbytes
from training.models.weight_files import find_file

_BITSANDBYTES = "bitsandbytes"
_COMPRESSED_TENSORS = "compressed-tensors"
_METHODS = ("mxfp4", "fp8", _BITSANDBYTES, _COMPRESSED_TENSORS)


def take_quantization(config: PreTrainedConfig, name: str, flag: str) -> dict[str, Any] | None:
    """Remove the `quantization_config` from `config`, and return it. Refuses one that cannot be undone."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    if not (quantization := found[0] or found[1]):
        return None
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        quantization["quant_method"] = _BITSANDBYTES  # early checkpoints name none
    method = quantization.get("quant_method", "an unnamed method")
    if method not in _METHODS:
        raise UserError(
            f"{name} is quantised with {method}, and only {', '.join(_METHODS)} can be dequantised for training. "
            f"Give {flag} the unquantised model."
        )
    if method == _COMPRESSED_TENSORS and find_spec("compressed_tensors") is None:
        raise UserError(f"{name} is quantised with {method}. To dequantise it: pip install {method}")
    if method == _BITSANDBYTES:
        load_bitsandbytes()
    return quantization


def load_dequantised(
    stored_class: Any,
    wanted_class: Any,
    location: str,
    config: PreTrainedConfig,
    quantization: dict[str, Any],
    reading: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    """Loads twice: the files with `reading`, then their plain weights with `options` too, as any other model's."""
    # ZeRO-3 fills its shards from rank 0, so the other ranks need only the names.
    reads = not is_deepspeed_zero3_enabled() or torch.distributed.get_rank() == 0
    with without_zero3():
        stored = build(stored_class, config)
        wanted = build(wanted_class, config)
        weights = {name: each for name, each in stored.state_dict().items() if name not in stored.all_tied_weights_keys}
        if reads:
            weights = _read(type(stored), location, stored.config, quantization, reading, weights)
    if wanted.can_generate() and find_file(location, "generation_config.json"):
        options = options | {"generation_config": GenerationConfig.from_pretrained(location)}
    return type(wanted).from_pretrained(None, config=wanted.config, state_dict=weights, **reading, **options)


def _read(
    model_class: Any,
    location: str,
    config: PreTrainedConfig,
    quantization: dict[str, Any],
    reading: dict[str, Any],
    names: Iterable[str],
) -> dict[str, Tensor]:
    afterwards = quantization["quant_method"] == _BITSANDBYTES  # the others are undone while they load
    config = copy.deepcopy(config)
    config.quantization_config = quantization if afterwards else quantization | {"dequantize": True}
    model, report = model_class.from_pretrained(location, config=config, device_map={"": "cpu"}, **reading)
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks weights such as {min(missing)}")
    weights = (model.dequantize() if afterwards else model).state_dict()
    return {name: weights[name] for name in names}
