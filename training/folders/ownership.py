"""Which files in a folder a run wrote. No others are ever replaced or removed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from training.algorithms.tables import ADVANTAGE_ESTIMATORS
from training.config.files import load_yaml, read_settings
from training.errors import UserError
from training.folders import layout
from training.folders.files import damaged, json_object, read_record, start_of, write_record
from training.folders.layout import RUN_CONFIG

_MODEL_FILES = (
    "config.json", "generation_config.json", "model.safetensors",
    "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", layout.SEEN_PROMPTS, layout.KEPT_ANSWERS,
)  # fmt: skip
_ADAPTER_FILES = (
    layout.ADAPTER_CONFIG, "adapter_model.safetensors", layout.ADAPTER_SETTINGS, "generation_config.json",
    "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", layout.SEEN_PROMPTS,
)  # fmt: skip
_SHARD_INDEX = "model.safetensors.index.json"
_CHECKPOINT_FILES = (
    *(f"run/{name}" for name in layout.LOGS),
    *(f"{model}/*mp_rank_*_states.pt" for model in ("model", "actor", "critic")),
    "ppo/pool.safetensors",
    "d3_rows/window.safetensors",
    "ema/replica-*-part-*.safetensors",
)


def own_files(folder: Path) -> set[str]:
    """The files of the run in `folder` that are there now, with those of its checkpoints."""
    names = {name for name in _listed(folder) if _is_still_ours(folder, name)}
    if is_a_report(folder / layout.REPORT):  # `d3rlhf report` writes one too
        names.add(layout.REPORT)
    for checkpoint in (folder / layout.CHECKPOINTS).glob("step-*"):
        names.update(f"{layout.CHECKPOINTS}/{checkpoint.name}/{name}" for name in checkpoint_files(checkpoint))
    return names


def claim(folder: Path, names: Iterable[str]) -> None:
    """Put files on the folder's list before they are written. Those that have gone drop off it."""
    kept = {name for name in _listed(folder) if _is_still_ours(folder, name)}
    write_record(folder / layout.FILE_LIST, {"files": sorted(kept.union(names))})


def holds_work(folder: Path) -> bool:
    """Whether the run there has finished, or has left a model or a checkpoint."""
    cheap = {*layout.RUN_FILES, *layout.TRACKER_IDS.values()} - {layout.SUMMARY}
    return bool(own_files(folder) - cheap)


def checkpoint_files(checkpoint: Path) -> list[str]:
    """What its manifest lists, and the manifest last. Nothing, for a folder that only has a checkpoint's name."""
    if not layout.CHECKPOINT_NAME.fullmatch(checkpoint.name.removesuffix(".damaged")):
        return []
    manifest = json_object(checkpoint / layout.CHECKPOINT_MANIFEST)
    if "crc32" in manifest and isinstance(manifest.get("files"), dict):
        names = list(filter(layout.is_plain_name, manifest["files"]))
    else:
        names = [str(path.relative_to(checkpoint)) for name in _CHECKPOINT_FILES for path in checkpoint.glob(name)]
        if not names:
            return []
    return [name for name in (*names, layout.CHECKPOINT_MANIFEST) if _lies_in(checkpoint, name)]


def is_a_report(path: Path) -> bool:
    """By the mark that every report has in its head."""
    return b'<meta name="generator" content="d3-rlhf">' in (start_of(path) or b"")


def holds_comparisons(path: Path) -> bool:
    """The run's own record of them. Pairs, or what `eval --output` has written, may have the same name."""
    return _is_versioned(path) and b'"comparisons"' in (start_of(path) or b"")[:64]


def is_a_runs_config(path: Path) -> bool:
    """The user may have put comments above its first line."""
    if not (start := start_of(path)):
        return False
    if start.startswith(b"format_version:"):
        return True
    try:
        settings = load_yaml(path)
    except UserError:
        return False
    return isinstance(settings, dict) and "format_version" in settings


def _listed(folder: Path) -> list[str]:
    record = read_record(folder / layout.FILE_LIST)
    if record is None:
        return list(_inferred(folder))
    names = record.get("files")
    if not (isinstance(names, list) and all(map(layout.is_plain_name, names))):
        raise damaged(folder / layout.FILE_LIST)
    return names if _has_its_run(folder) else []


def _has_its_run(folder: Path) -> bool:
    """`rm -r folder/*` leaves the hidden list behind. A run writes its identity before any other file."""
    return (
        layout.NEW_RUN in folder.parts  # its identity goes first when it is given up
        or any(_is_versioned(folder / name) for name in (layout.IDENTITY, layout.SUMMARY))
        or any(map(checkpoint_files, (folder / layout.CHECKPOINTS).glob("step-*")))
    )


def _is_still_ours(folder: Path, name: str) -> bool:
    if not _lies_in(folder, name):
        return False
    path = folder / name
    if name == layout.METRICS:
        return b'{"step": '.startswith((start_of(path) or b"")[:9])
    if name == layout.COMPARISONS:
        return holds_comparisons(path)
    if name in (*layout.LOGS, *layout.RECORDS):  # with names as common as these, it may be data
        return start_of(path) == b"" or _is_versioned(path)
    if name == RUN_CONFIG:
        return is_a_runs_config(path)
    if name == layout.REPORT:
        return is_a_report(path)
    if name in (*layout.RUN_FILES, *layout.TRACKER_IDS.values()):
        return True
    model_config = json_object(path.with_name("config.json"))  # another model may have been copied over ours
    return not model_config or "d3rlhf" in model_config


def _lies_in(folder: Path, name: str) -> bool:
    """A run makes no links, so what lies behind a linked subfolder was put there by someone else."""
    path = folder / name
    is_linked = any((folder / parent).is_symlink() for parent in Path(name).parents[:-1])
    return os.path.lexists(path) and not path.is_dir() and not is_linked


def _is_versioned(path: Path) -> bool:
    return b'"format_version"' in (start_of(path) or b"")[:32]


def _inferred(folder: Path) -> Iterator[str]:
    """What a run wrote that left no list, by exact names and only where its own records vouch for them."""
    marks = [name for name in (layout.IDENTITY, layout.SUMMARY) if _is_versioned(folder / name)]
    if not any({"batches", "stage"} & json_object(folder / name).keys() for name in marks):
        return
    yield from marks
    settings: dict[str, Any] = {}
    if is_a_runs_config(folder / RUN_CONFIG):
        settings = read_settings(folder / RUN_CONFIG)
        yield RUN_CONFIG
    settings = settings or json_object(folder / layout.IDENTITY).get("settings", {})
    if not settings or "ppo_max_steps" in settings:  # the stages of `train` have folders of their own
        return
    yield from (name for name in (*layout.LOGS, *layout.RECORDS) if _is_versioned(folder / name))
    yield layout.METRICS
    yield from layout.tracker_files(settings)
    for place in model_folders(settings):
        if place == layout.BEST and not _is_versioned(folder / place / layout.BEST_RECORD):
            continue
        if place == layout.LAST:  # every run that writes one has a list
            continue
        yield from (str(Path(place, name)) for name in _saved_model(folder / place))


def model_folders(settings: dict[str, Any]) -> list[str]:
    """Where a stage with these settings saves its models."""
    if "advantage" not in settings:
        return [""]
    with_critic = [name for name, estimator in ADVANTAGE_ESTIMATORS.items() if estimator.has_critic]
    is_saved = {"critic": settings["advantage"] in with_critic, "actor_ema": settings.get("enable_ema")}
    reward_model = settings.get("reward_model_name_or_path") or settings.get("critic_model_name_or_path")
    is_saved[layout.LAST] = reward_model and settings.get("reward_model_weight")
    return [name for name in layout.PPO_MODELS if is_saved.get(name, True)]


def _saved_model(folder: Path) -> Iterator[str]:
    if folder.name == layout.BEST:
        yield layout.BEST_RECORD
    # A run that was killed while it moved its model into place has left config.json behind.
    if any("d3rlhf" in json_object(each / "config.json") for each in (folder, folder / layout.SAVING)):
        yield from _with_vocabulary(folder, _MODEL_FILES)
        if not (folder / "model.safetensors").exists():
            shards = json_object(folder / _SHARD_INDEX).get("weight_map", {}).values()
            yield from (_SHARD_INDEX, *filter(layout.is_plain_name, shards))
    if _is_versioned(folder / layout.ADAPTER / layout.ADAPTER_SETTINGS):
        yield from (layout.SEEN_PROMPTS, layout.KEPT_ANSWERS)
        yield from (f"{layout.ADAPTER}/{name}" for name in _with_vocabulary(folder / layout.ADAPTER, _ADAPTER_FILES))


def _with_vocabulary(folder: Path, names: tuple[str, ...]) -> tuple[str, ...]:
    """Only a tokenizer that has no tokenizer.json saves other files."""
    return names if (folder / "tokenizer.json").exists() else (*names, *layout.VOCABULARIES)
