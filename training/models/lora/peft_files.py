"""An `Update` in PEFT's files."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from training.models.libraries import load_peft
from training.models.lora.targets import Factors, Matrix, matrices_in_blocks, matrices_of
from training.models.lora.update import Update

WEIGHTS = "adapter_model.safetensors"
BASE_NOTE = "d3rlhf_base"
_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"  # whole rows, despite the name
# With any other of PEFT's settings, an adapter is more than its factors, or PEFT has changed the base to start it.
_PLAIN_SETTINGS = {
    "r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "inference_mode", "task_type", "peft_version",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern",
    "modules_to_save", "trainable_token_indices", "base_model_name_or_path", "revision", "auto_mapping",
    "init_lora_weights", "runtime_config", "alpha_pattern",
}  # fmt: skip


def write_update(update: Update, transformer: Any, scale: float, folder: Path, base: str, fingerprint: str) -> None:
    """`PeftModel.from_pretrained` puts the folder on the model `base`, of which `transformer` has the layout."""
    matrices = {name: matrix for name, matrix in matrices_of(transformer).items() if name in update.factors}
    rank = max(factors.down.shape[-2] for factors in update.factors.values())
    tensors = dict(update.score)
    for name, key in _keys(matrices).items():
        up, down = update.factors[name]
        # One rank for all, as servers expect.
        up = functional.pad(up / scale, (0, rank - up.shape[-1]))
        down = functional.pad(down, (0, 0, 0, rank - down.shape[-2]))
        tensors[f"{key}.lora_B.weight"] = up.permute(1, 2, 0).flatten(1) if matrices[name].is_stack else up
        tensors[f"{key}.lora_A.weight"] = down.flatten(0, -2)
    embeddings = transformer.get_input_embeddings()
    layers = {name: transformer.get_submodule(name) for name in update.rows}
    untied = [name for name, layer in layers.items() if layer is embeddings or layer.weight is not embeddings.weight]
    tensors |= {name + _ROWS: torch.stack(list(update.rows[name].values())) for name in untied}
    alpha = scale * rank
    config = load_peft().LoraConfig(
        r=rank,
        lora_alpha=round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
        target_modules=[name for name, matrix in matrices.items() if matrix.is_layer],
        target_parameters=[name for name, matrix in matrices.items() if not matrix.is_layer] or None,
        fan_in_fan_out=any(_is_conv1d(matrix) for matrix in matrices.values()),
        trainable_token_indices={name: list(update.rows[name]) for name in untied} or None,
        modules_to_save=["score"] if update.score else None,
        task_type="SEQ_CLS" if update.score else "CAUSAL_LM",
        base_model_name_or_path=base,
        inference_mode=True,
    )
    config.save_pretrained(str(folder))
    named = {_PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named, folder / WEIGHTS, {"format": "pt", BASE_NOTE: f"{fingerprint} {base}"})


def read_update(config: Any, tensors: dict[str, Tensor], transformer: Any) -> Update | None:
    """None unless the adapter is plain LoRA, and its tensors are those that `transformer` needs."""
    if not _is_plain(config):
        return None
    left = {_bare(key.removeprefix(_PREFIX)): tensor.float() for key, tensor in tensors.items()}
    head = transformer.get_output_embeddings()
    parameters = [f".{_bare(name)}" for name in config.target_parameters or ()]
    matrices = {
        name: matrix
        for name, matrix in matrices_of(transformer).items()
        if matrix.module is not head and (matrix.is_layer or f".{_bare(name)}".endswith(tuple(parameters)))
    }
    in_blocks = matrices_in_blocks(transformer)
    update = Update()
    for name, key in _keys(matrices).items():
        up, down = (left.pop(_bare(f"{key}.lora_{side}.weight"), None) for side in "BA")
        if up is None or down is None:
            is_target = name in in_blocks and load_peft().tuners.tuners_utils.check_target_module_exists(config, name)
            if up is not down or (is_target and not matrices[name].is_stack):
                return None
            continue
        *count, outputs, inputs = matrices[name].shape
        if (len(up), down.shape[1]) != (outputs, inputs):
            raise ValueError(f"its factors for {name} are of another size than the layer")
        if count:
            up = up.view(outputs, -1, *count).permute(2, 0, 1)
            down = down.view(*count, -1, inputs)
        rank = down.shape[-2]
        pattern = load_peft().utils.other.get_pattern_key(config.alpha_pattern, name)
        if config.alpha_pattern and f"{_PREFIX}{key}.lora_A.weight" not in tensors:
            return None  # its patterns are for another class's names
        alpha = config.alpha_pattern.get(pattern, config.lora_alpha)
        update.factors[name] = Factors(up * alpha / (math.sqrt(rank) if config.use_rslora else rank), down)
    indices = config.trainable_token_indices
    for name, _ in transformer.named_modules() if indices else ():
        if (rows := left.pop(_bare(name + _ROWS), None)) is not None:
            named = indices if isinstance(indices, dict) else {"": indices}
            tokens = next(each for end, each in named.items() if _bare(name).endswith(_bare(end)))
            update.rows[name] = dict(zip(tokens, rows, strict=True))
    if head is None:  # a classifier
        left.pop(f"lm_head{_ROWS}", None)
        update.score = {name: left.pop(name) for name in ("score.weight", "score.bias") if name in left}
    return None if left or not update.factors else update


def _is_plain(config: Any) -> bool:
    plain = load_peft().LoraConfig()
    if type(config) is not type(plain) or config.init_lora_weights not in (True, False, "gaussian"):
        return False
    return all(getattr(config, name) == value for name, value in vars(plain).items() if name not in _PLAIN_SETTINGS)


def _keys(matrices: dict[str, Matrix]) -> dict[str, str]:
    """PEFT wraps a module once for each of its stacks, the first one innermost."""
    keys = {}
    depths: dict[str, int] = defaultdict(int)
    for name, matrix in reversed(matrices.items()):
        owner = name if matrix.is_layer else name.rpartition(".")[0]
        keys[name] = owner + ".base_layer" * depths[owner]
        depths[owner] += 1
    return keys


def _bare(name: str) -> str:
    """The same for a multimodal class and its text class, which the same checkpoint may have been loaded as."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))


def _is_conv1d(matrix: Matrix) -> bool:
    return not matrix.is_stack and getattr(matrix.module, "was_transposed", matrix.is_transposed)
