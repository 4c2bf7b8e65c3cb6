"""The actor as files that vLLM loads: whole, or its adapter."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers.core_model_loading import revert_weight_conversion

from training.errors import ServerError
from training.folders.layout import ADAPTER_CONFIG
from training.models.lora.peft_files import write_update
from training.models.lora.targets import matrices_of
from training.models.lora.update import Update
from training.models.rounding import rounded
from training.models.saving import follow_umask

# vLLM's classes for these have no head to load into, and refuse one.
_WITHOUT_HEAD = ("gemma2", "gemma3n_text")
_SPARE_BYTES = 2**26


def write_whole(transformer: Any, update: Update, dtype: torch.dtype, folder: Path) -> None:
    """`transformer` is a copy without LoRA's layers, and `update` is merged into what is written."""
    tensors = _merged(transformer, update, dtype)
    # A tied head is written too. On a CPU, vLLM keeps a packed copy of it, which the embeddings do not refresh.
    if transformer.config.get_text_config().model_type in _WITHOUT_HEAD:
        tensors.pop("lm_head.weight", None)
    tensors = _apart(revert_weight_conversion(transformer, tensors))
    _make_room(folder, sum(tensor.nbytes for tensor in tensors.values()))
    transformer.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    follow_umask(folder, "config.json")


def write_adapter(transformer: Any, update: Update, scale: float, base: str, folder: Path) -> None:
    """In PEFT's format. `transformer` gives only its layout."""
    _make_room(folder, sum(factor.nbytes for factors in update.factors.values() for factor in factors))
    write_update(update, transformer, scale, folder, base, "")
    follow_umask(folder, ADAPTER_CONFIG)


def _merged(transformer: Any, update: Update, dtype: torch.dtype) -> dict[str, Tensor]:
    """Not `Update.merge_into`, which would change the matrices in four bits that the copy shares with the actor."""
    tensors = {name: tensor.cpu() for name, tensor in transformer.state_dict().items()}
    for name, matrix in matrices_of(transformer).items():
        key = f"{name}.weight" if matrix.is_layer else name
        weight = matrix.four_bit.whole(transformer.dtype).cpu() if matrix.four_bit else tensors[key]
        if name in update.factors:
            up, down = matrix.as_stored(update.factors[name])
            weight = weight + up @ down
        tensors[key] = rounded(weight.T if getattr(matrix.module, "was_transposed", False) else weight, dtype)
    for name, rows in update.rows.items():
        weight = tensors[f"{name}.weight"] = rounded(tensors[f"{name}.weight"], dtype).clone()
        weight[list(rows)] = rounded(torch.stack(list(rows.values())), dtype)
    # vLLM would round to the nearest, which undoes a small update.
    names = [name for name, _ in transformer.named_parameters(remove_duplicate=False)]
    return tensors | {name: rounded(tensors[name], dtype) for name in names if name in tensors}


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two names for the same numbers."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    last = {tensor.data_ptr(): name for name, tensor in contiguous.items()}
    return {name: each if last[each.data_ptr()] == name else each.clone() for name, each in contiguous.items()}


def _make_room(folder: Path, size: int) -> None:
    folder.mkdir(parents=True)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size + _SPARE_BYTES:  # some network mounts report no size
        needed = tqdm.format_sizeof(size + _SPARE_BYTES, "B")
        raise ServerError(f"The weights for the vLLM server need {needed} in {folder.parent}. Make room.")
