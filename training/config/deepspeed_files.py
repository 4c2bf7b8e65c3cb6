"""Reads DeepSpeed's JSON files, and finds the settings that a `--deepspeed_config` file stands for."""

import json
import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from data_utils.readers.records import nested_too_deeply
from training.config.fields import Values, checked
from training.config.files import TOO_DEEP
from training.errors import UserError

# A key of the file, and the settings that mean the same in one command or another.
_SAME_AS = {
    "zero_optimization.stage": ("zero_stage", "actor_zero_stage", "critic_zero_stage"),
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", "per_device_training_batch_size"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "gradient_clipping": ("max_grad_norm",),
    "tensor_parallel.autotp_size": ("tensor_parallel_size",),
    "hybrid_engine.enabled": ("enable_hybrid_engine",),
}
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
SHIPPED = "`d3rlhf init DIR` writes these files."
NO_INFERENCE_TP = (
    "DeepSpeed's rollout cannot split generation alone: it shares out the prompts but not their masks. "
    "--tensor_parallel_size splits both training and generation."
)


def read_json(path: Path, advice: str) -> dict[str, Any]:
    """Without its "auto" values, which leave a key to the flags or to DeepSpeed's default."""
    too_deep = f"{path} {TOO_DEEP}. {advice}"
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). {advice}") from None
    except RecursionError:
        raise UserError(too_deep) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if nested_too_deeply([values]):
        raise UserError(too_deep)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one JSON object. {advice}")
    return _without_auto(values)


def read_own_file(name: str) -> tuple[Path, dict[str, Any]]:
    """The path and the content of --deepspeed_config."""
    path = Path(os.path.expanduser(name))
    return path, read_json(path, "Check --deepspeed_config.")


def read_shipped_or_edited(name: str, folder: str | None) -> tuple[Path, dict[str, Any]]:
    """The path and the content of a file of `folder`, which is --ds_config_dir."""
    path = Path(os.path.expanduser(folder or "ds_configs")) / name
    if folder is None and not path.is_file():
        path = bundled_folder("ds_configs") / name
    return path, read_json(path, SHIPPED)


def lookup(values: dict[str, Any], dotted_key: str) -> Any:
    """The value under a key such as "fp16.enabled", or None."""
    found: Any = values
    for key in dotted_key.split("."):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def implied_settings(name: str, kind: type, chosen: Values) -> Values:
    """The settings of the config class `kind` that the file gives. One that was `chosen` otherwise is an error."""
    path, values = read_own_file(name)
    known = {declared.name: declared for declared in fields(kind)}
    implied: Values = {}
    for key, setting, value in _equivalents(values):
        if setting in known:
            try:
                value = checked(known[setting], value)
            except UserError as error:
                raise UserError(f'"{key}" in {path} stands for a flag, and {error}') from None
            other = implied.get(setting, chosen.get(setting))
            if other is not None and checked(known[setting], other) != value:
                raise UserError(
                    f'{path} has "{key}": {json.dumps(lookup(values, key))}, but --{setting} is {other}. '
                    'Make them agree, or write "auto" in the file.'
                )
            implied[setting] = value
    return implied


def _equivalents(values: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for key, settings in _SAME_AS.items():
        if (value := lookup(values, key)) is not None:
            for setting in settings:
                yield key, setting, (value or 1) if setting == "tensor_parallel_size" else value
    for section, dtype in _PRECISIONS.items():
        if lookup(values, f"{section}.enabled"):
            yield f"{section}.enabled", "dtype", dtype


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value != "auto"
    }


def bundled_folder(name: str) -> Path:
    """Inside the package when installed from a wheel, beside it in a clone."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "bundled" / name
    return installed if installed.is_dir() else package.parent / name
