"""Recognises what runs, models, caches and `init` leave in a folder, so that none of it is taken for data."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from data_utils.errors import DataError
from data_utils.readers.records import Origin
from data_utils.readers.streams import file_stamp, open_stream

CACHE_NAME = re.compile(r"\.?((?:sft|reward|ppo|scan|dedup|text|reference)-[0-9a-f]{24})(\.building)?")
_RUN_RECORD = ".d3rlhf-files.json"
_RUN_FOLDERS = ("checkpoints", "tensorboard", "wandb", "mlruns")
_UNVERSIONED_RUN_FILES = (
    "metrics.jsonl", "d3_windows.jsonl", "config.yaml", "report.html", "wandb_run_id", "mlflow_run_id",
)  # fmt: skip
# Names as common as these may be the user's data, so the file must also start as ours do.
_RUN_FILES = (
    "identity.json", "summary.json", "data.json", "times.json", "audit.json", "best.json", "samples.jsonl",
    "warnings.jsonl", "expert_load.jsonl", "comparisons.json", "suspect_rows.jsonl",
)  # fmt: skip
_MODEL_FILES = re.compile(
    r"(\w+_)?config\.json|(tokenizer|special_tokens_map|added_tokens)\.json"
    r"|(chat_template|d3rlhf|vocab)\.json|(vocab|merges)\.txt|tokenizer\.model|chat_template\.jinja"
    r"|(\w+_)?model.*\.(safetensors|bin)(\.index\.json)?|seen_prompts\.arrow|(held_out_answers|best)\.json"
    r"|(trainer_state|(all|train|eval)_results|modules|config_sentence_transformers)\.json"
)
_WEIGHTS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin")
_VERSIONED = rb'\{\s*"format_version": \d+,\s*'
# The log of `dedup --removed`, and the file of `eval --output`. Their names are the user's choice.
REMOVAL_LOG = re.compile(_VERSIONED + rb'"row": \d+, "kept_row": ')
_EVAL_RESULT = re.compile(_VERSIONED + rb'"prompts": \d+,\s*"(win_rate|samples_per_prompt)": ')
_RUN_IDENTITY = re.compile(_VERSIONED + rb'"(settings|batches)": \{')
_INDEX_MANIFEST = re.compile(_VERSIONED + rb'"settings": \{"preset": ')
_DEEPSPEED_KEYS = {"zero_optimization", "hybrid_engine", "train_micro_batch_size_per_gpu", "train_batch_size"}
_LARGEST_CONFIG = 2**16


def is_artifact_folder(folder: Path) -> bool:
    """Whether nothing in it is data, unless the user names the folder itself.

    The folder of a run, a model or an index is not one: the user's data may lie there too.
    """
    manifest = folder.parent / "manifest.json"
    return (
        folder.name == "ds_configs"
        or bool(CACHE_NAME.fullmatch(folder.name))
        or (bool(re.fullmatch(r"run-\d+-[0-9a-f]+", folder.name)) and starts_like(manifest, _INDEX_MANIFEST))
        or (folder.name.endswith("_Pooling") and _holds_model(folder.parent))
        or (folder.name in _RUN_FOLDERS and _holds_run(folder.parent))
    )


def is_artifact(path: Path) -> bool:
    """For a file, which may lie beside the user's data after `--output_dir .`."""
    is_script = path.name == "train.py"  # which `init` writes
    return is_script or _is_named_as_a_result(path) or _has_our_content(path.absolute(), file_stamp(path))


@lru_cache(maxsize=2**16)
def _has_our_content(path: Path, stamp: tuple[int, ...] | None) -> bool:
    """A run lists its data's folder several times, and the stamp spares it opening each file again."""
    head = _head(path, _LARGEST_CONFIG + 1 if path.suffix == ".json" else 128)
    is_config = path.suffix == ".json" and len(head) <= _LARGEST_CONFIG and _is_deepspeed_config(head)
    return is_config or any(pattern.match(head) for pattern in (_INDEX_MANIFEST, _EVAL_RESULT, REMOVAL_LOG))


def is_part_of_a_result(path: Path) -> bool:
    """Whether a run, a model or an index needs this file."""
    return _is_named_as_a_result(path) or starts_like(path, _INDEX_MANIFEST)


def starts_like(path: Path, pattern: re.Pattern[bytes] | bytes) -> bool:
    return bool(re.match(pattern, _head(path, 128)))


def _head(path: Path, size: int) -> bytes:
    """One NUL for a file that cannot be read; its reader will say why."""
    with suppress(OSError, DataError):
        if path.is_file():
            with open_stream(Origin(path)) as stream:
                return stream.content().read(size)
    return b"\0"


def _is_named_as_a_result(path: Path) -> bool:
    folder = path.parent
    if path.name in _UNVERSIONED_RUN_FILES + _RUN_FILES and _holds_run(folder):
        return path.name in _UNVERSIONED_RUN_FILES or starts_like(path, _VERSIONED + rb"|\Z")
    return bool(_MODEL_FILES.fullmatch(path.name)) and (_holds_model(folder) or _has(folder, "tokenizer_config.json"))


def _has(folder: Path, *patterns: str) -> bool:
    try:
        return any(any(folder.glob(pattern)) for pattern in patterns)
    except OSError:
        return False


def _holds_run(folder: Path) -> bool:
    # Folders from before the record have only these. A config.yaml alone may be a copy that the user keeps.
    if _has(folder, _RUN_RECORD) or starts_like(folder / "identity.json", _RUN_IDENTITY):
        return True
    has_settings = starts_like(folder / "config.yaml", rb"format_version:")
    return has_settings and any(starts_like(folder / name, _VERSIONED) for name in ("identity.json", "summary.json"))


def _holds_model(folder: Path) -> bool:
    return _has(folder, "config.json", "adapter_config.json") and _has(folder, *_WEIGHTS)


def _is_deepspeed_config(content: bytes) -> bool:
    try:
        values = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(values, dict) and bool(_DEEPSPEED_KEYS & values.keys())
