"""Reads the DeepSpeed config of a ZeRO stage from `ds_configs/`."""

import json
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
    "fp16": "--dtype",
}


class ZeroConfig(NamedTuple):
    path: Path
    stage: int
    values: dict[str, Any]


def read_zero_config(stage: int, folder: str | None) -> ZeroConfig:
    name = f"zero{stage}.json"
    path = Path(folder or "ds_configs").expanduser() / name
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
    for key, flags in _SET_BY_FLAGS.items():
        if key in values:
            raise UserError(f'{path} sets "{key}", which comes from {flags}. Remove it from the file.')
    return ZeroConfig(path, stage, values)
