"""Reads the DeepSpeed config of a ZeRO stage from `ds_configs/`."""

import difflib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from training.bundled_files import bundled_folder
from training.errors import UserError

# Keys that a run sets from its flags. In a file they would be overridden in silence.
_SET_BY_FLAGS = {
    "train_batch_size": "the batch size flags",
    "train_micro_batch_size_per_gpu": "the batch size flags",
    "gradient_accumulation_steps": "--gradient_accumulation_steps",
    "managed_gradient_accumulation": "--gradient_accumulation_steps",
    "gradient_clipping": "--max_grad_norm",
    "optimizer": "the learning rate, weight decay and Adam flags",
    "scheduler": "--lr_scheduler_type",
    "bf16": "--dtype",
    "bfloat16": "--dtype",
    "fp16": "--dtype",
    "torch_autocast": "--dtype",
}
_UNSUPPORTED = ("offload_optimizer", "offload_param", "cpu_offload", "tensor_parallel", "hybrid_engine")


class ZeroConfig(NamedTuple):
    path: Path
    stage: int
    values: dict[str, Any]


def read_zero_config(stage: int, folder: str | None) -> ZeroConfig:
    name = f"zero{stage}.json"
    path = Path(os.path.expanduser(folder or "ds_configs")) / name
    if folder is None and not path.is_file():
        path = bundled_folder("ds_configs") / name
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). `d3rlhf init DIR` writes these files.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    zero = values.get("zero_optimization") if isinstance(values, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") != stage:
        raise UserError(f'{path} must have "zero_optimization": {{"stage": {stage}}}.')
    for key in values:
        # Near misses too: DeepSpeed passes over a top-level key that it does not know.
        for meant in difflib.get_close_matches(key, _SET_BY_FLAGS, n=1, cutoff=0.92):
            raise UserError(f'{path} sets "{key}", which comes from {_SET_BY_FLAGS[meant]}. Remove it from the file.')
    for key in _UNSUPPORTED:
        if values.get(key) or zero.get(key) not in (None, False, {"device": "none"}):
            raise UserError(f'{path} sets "{key}", which d3-rlhf does not support. Remove it from the file.')
    return ZeroConfig(path, stage, values)
