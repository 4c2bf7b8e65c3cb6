"""LoRA through PEFT. The adapters go into the model's own modules, so the rest of the code sees no other class."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from training.config.roles import Lora
from training.errors import UserError
from training.models.blocks import blocks_of
from training.models.libraries import load_peft
from training.models.wrappers import ScalarModel, WrappedModel

_ADAPTER = "default"
_PEFT_PREFIX = "base_model.model."


def lora_targets(transformer: Any, module_name: str | None, flag: str) -> dict[str, Any]:
    """By name, the blocks' linear layers whose names contain `module_name`, or all of them."""
    in_blocks = {module for block in blocks_of(transformer) for module in block.modules()}
    linear = {
        name: module
        for name, module in transformer.named_modules()
        if module in in_blocks and type(module) in (nn.Linear, Conv1D)
    }
    targets = {name: module for name, module in linear.items() if (module_name or "") in name}
    if module_name and not targets:
        candidates = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in linear)) or "none"
        raise UserError(
            f"{flag} {module_name} is in the name of no linear layer of the blocks. They are: {candidates}. "
            "Without the flag, LoRA goes on them all."
        )
    return targets


def add_lora(model: WrappedModel, lora: Lora, flag: str, seed: int) -> None:
    """As in DeepSpeed-Chat, an adapted matrix is frozen, and the rest trains unless LoRA is to train alone."""
    peft = load_peft()
    transformer = model.transformer
    targets = lora_targets(transformer, lora.module_name, flag)
    others = {parameter for parameter in model.parameters() if parameter.requires_grad}
    others -= {module.weight for module in targets.values()}
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    with torch.random.fork_rng([]):  # PEFT draws on the host
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, transformer, _ADAPTER)
    if lora.alone:
        others = set(model.head.parameters()) if isinstance(model, ScalarModel) else set()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_lora(name) or parameter in others)
    model.eval()


def is_lora(parameter_name: str) -> bool:
    return ".lora_" in parameter_name


@contextmanager
def without_lora(model: WrappedModel) -> Iterator[None]:
    """The frozen base: the model as it was loaded, if LoRA trains alone."""
    trains = {parameter: parameter.requires_grad for parameter in model.parameters()}
    layers = _lora_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for parameter, flag in trains.items():  # PEFT sets them as a side effect
            parameter.requires_grad_(flag)


def merge_lora(model: WrappedModel) -> None:
    """Leaves a plain model. Its tensors are replaced and not edited, as they may be the trainer's own."""
    for name, layer in _lora_layers(model).items():
        base = layer.get_base_layer()
        merged = base.weight.float() + layer.get_delta_weight(_ADAPTER).float()
        base.weight.data = merged.to(base.weight.dtype)
        model.transformer.set_submodule(name, base)
    vars(model.transformer).pop("peft_config", None)


def save_lora(model: WrappedModel, folder: Path, base: str) -> None:
    """A folder that `PeftModel.from_pretrained` puts on the model `base`."""
    config = copy.deepcopy(model.transformer.peft_config[_ADAPTER])
    is_scalar = isinstance(model, ScalarModel)
    config.base_model_name_or_path = base
    config.inference_mode = True
    config.task_type = "SEQ_CLS" if is_scalar else "CAUSAL_LM"
    config.modules_to_save = ["score"] if is_scalar else None
    tensors = {
        _PEFT_PREFIX + name.replace(f".{_ADAPTER}.", "."): parameter.data.clone()
        for name, parameter in model.transformer.named_parameters()
        if is_lora(name) or (is_scalar and name.startswith("score."))
    }
    config.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _lora_layers(model: WrappedModel) -> dict[str, Any]:
    return {name: module for name, module in model.transformer.named_modules() if hasattr(module, "lora_A")}
