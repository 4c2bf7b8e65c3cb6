"""Reads what a run has written so far. Any file may be absent, and a log may end in the middle of a line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from training.errors import UserError, other_format
from training.folders import layout
from training.folders.files import FORMAT_VERSION, read_record
from training.folders.fingerprints import weights_fingerprint
from training.folders.ownership import holds_comparisons, is_a_runs_config
from training.folders.swap import finish_swaps, is_under_way

Record = dict[str, Any]
TITLES = {"sft": "SFT", "reward": "Reward model", "dpo": "DPO", "kto": "KTO", "ppo": "PPO", "grpo": "GRPO"}
_TELLING_METRICS = {"ppo": ("kl", "eval_kl"), "dpo": ("margin", "eval_margin"), "reward": ("accuracy", "eval_accuracy")}
_SHOWN_SUSPECTS = 20
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN and Infinity, like null

# What the report expects of each file, so that a damaged one is named and not met halfway through a template.
# A shape is a type, a list of one shape, or a dict. A key that ends in "?" may be absent or null; `str` is any key.
_NUMBER = (int, float, NoneType)  # null stands for a figure that was not finite
_COUNTS = {str: int}
_FIGURES = {str: _NUMBER}
_DEDUP = {
    "rows": int,
    "layers": {str: {"removed": int, "cut_passages": int}},
    "clusters": int,
    "cluster_sizes": _COUNTS,
    "largest_clusters": [{"rows": int, "kept": str, "removed": str, "layer": str}],
    "diversity": {"before": _FIGURES, "after": _FIGURES},
}
_DATA = {
    "train": int,
    "eval": int,
    "tokens": int,
    "dropped": _COUNTS,
    "cut": _COUNTS,
    "lengths": _COUNTS,
    "sources": [{"name": str, "rows_read": int, "train": int, "eval": int}],
    "dedup?": _DEDUP,
}
_WIN_RATES = {
    "win_rate": _NUMBER,
    "win_rate_interval": [_NUMBER],
    "length_controlled_win_rate": _NUMBER,
    "length_controlled_win_rate_interval": [_NUMBER],
}
_COMPARISON = {
    **dict.fromkeys(("model", "fingerprint", "baseline", "judge"), str),
    **_WIN_RATES,
    "data": [str],
    "best_of": int,
    "prompts": int,
    "independent": bool,
    "model_labelled": bool,
    "order_agreement": _NUMBER,
    "own_reward?": _WIN_RATES,
    "notes": [str],
    "examples": [{"prompt": str, "before": str, "after": str}],
}
_SHAPES: dict[str, Any] = {
    "comparisons.json": {"comparisons": [_COMPARISON]},
    "data.json": {"stage": str, "steps": int, **_DATA},
    "summary.json": {
        "stage": str,
        "steps?": int,
        "seconds?": _NUMBER,
        "data?": _DATA,
        "eval_rows?": int,
        "accuracy_interval?": [_NUMBER],
        "best?": {"step": int, "eval_reward": _NUMBER},
        "chosen?": {"step": int, "eval_reward": _NUMBER},
        "rule?": {"prompts": int, "sft_pass_rate": _NUMBER, "ppo_pass_rate": _NUMBER},
    },
    "times.json": {"seconds": {str: (int, float)}},
    "audit.json": {
        "pairs": int,
        "accuracy": _NUMBER,
        "accuracy_interval": [_NUMBER],
        "longer_answer_accuracy": _NUMBER,
        "length_correlation": _NUMBER,
        "prefers_longer?": {"reward": _NUMBER, "labels": _NUMBER},
        "calibration": {"error": _NUMBER, "bins": [{"confidence": _NUMBER, "accuracy": _NUMBER, "pairs": int}]},
        "mistakes": [
            {"prompt": str, "chosen": str, "rejected": str, "chosen_score": _NUMBER, "rejected_score": _NUMBER}
        ],
        "probes": [{"name": str, "mean_score": _NUMBER, "beats_chosen": _NUMBER, "beats_rejected": _NUMBER}],
        "warnings": [{"kind": str, "message": str}],
    },
    "metrics.jsonl": {"step": int, str: _NUMBER},
    "samples.jsonl": {
        "step": int,
        "row": int,
        "prompt": str,
        "answer": str,
        "reward": _NUMBER,
        "tokens": int,
        "turns?": [{"role": str, "text": str}],
    },
    "warnings.jsonl": {"step?": int, "kind": str, "message": str},
    "expert_load.jsonl": {"model": str, "first_step": int, "last_step": int, "layers": [int], "load": [[int]]},
    "suspect_rows.jsonl": {
        "source": str,
        "sheet?": str,
        "unit": str,
        "row": int,
        "column?": int,
        "score": _NUMBER,
        "deferred": bool,
        "excerpts?": {str: str},
    },
    "d3_windows.jsonl": {
        "start": int,
        "order": [int],
        "advantage": list,
        "finite": bool,
        "cost_before": _NUMBER,
        "cost_after": _NUMBER,
        "cyclic_share": _NUMBER,
    },
}


class Series(NamedTuple):
    steps: list[int]
    values: list[float | None]


class Stage:
    """The files in a stage's folder."""

    def __init__(self, folder: Path, folder_name: str) -> None:
        self.summary = summary = _record(folder / layout.SUMMARY)  # empty until the stage has finished
        data = _record(folder / layout.DATA)
        self.data: Record = data or summary.get("data") or {}
        self.series: dict[str, Series] = {}  # by metric
        for line in _log(folder / layout.METRICS):
            step = line.pop("step")
            for key, value in line.items():
                steps, values = self.series.get(key) or self.series.setdefault(key, Series([], []))
                steps.append(step)
                values.append(value)
        self.seconds: dict[str, float] = _record(folder / layout.TIMES).get("seconds", {})
        self.windows = list(_windows(folder / layout.WINDOWS))
        self.suspects = list(islice(_log(folder / layout.SUSPECTS), _SHOWN_SUSPECTS))
        self.expert_loads = list(_expert_loads(folder / layout.EXPERT_LOAD))
        self.samples = list(_log(folder / layout.SAMPLES))
        self.warnings = list(_log(folder / layout.WARNINGS))
        self.audit = _record(folder / layout.AUDIT)
        self.comparisons = read_comparisons(folder) if summary else []
        told = (name for name, keys in _TELLING_METRICS.items() if any(key in self.series for key in keys))
        guess = folder_name if folder_name in TITLES else next(told, "sft")
        command: str = summary.get("stage") or data.get("stage") or guess
        self.name = "ppo" if command == "grpo" else command  # the same loop leaves the same records
        self.title = TITLES.get(command, command)


@dataclass(frozen=True)
class Run:
    name: str
    stages: list[Stage]
    summary: Record  # the pipeline's own
    is_finished: bool
    is_replacement: bool  # the run that it will replace is still in the folder


def read_run(home: Path) -> Run:
    """While a run is being replaced, the new one is read."""
    if not home.is_dir():
        raise UserError(f"{home} is not a folder. Give the --output_dir of a run.")
    name = home.resolve().name
    folder = _newest(home)
    summary = _record(folder / layout.SUMMARY)
    if summary.get("stage") != "train" and (stage := _stage(folder, home.name)):
        return Run(name, [stage], {}, bool(stage.summary), folder != home)
    kept = (read_record(folder / layout.IDENTITY) or {}).get("kept", ()) if folder != home else ()
    places = {each: (home if each in kept else folder) / each for each in TITLES}
    stages = [stage for each, place in places.items() if (stage := _stage(_newest(place), each))]
    has_begun = is_a_runs_config(folder / layout.RUN_CONFIG)
    if not (stages or summary or has_begun):
        raise UserError(f"{home} holds no run. Give the --output_dir of `train` or of one stage.")
    replaces_a_stage = any(map(is_under_way, places.values()))
    # The launch scripts fill the same folders with no pipeline around them.
    is_finished = bool(summary) or (not has_begun and all(stage.summary for stage in stages))
    return Run(name, stages, summary, is_finished and not replaces_a_stage, folder != home or replaces_a_stage)


def read_comparisons(folder: Path) -> list[Record]:
    """Those that `eval` has kept of the models that are in the folder now."""
    path = folder / layout.COMPARISONS
    if not holds_comparisons(path):
        return []  # it may also be a user's own file, or quote data that is private to someone else
    kept = _record(path)["comparisons"]
    places = {each["model"] for each in kept if each["model"] == "." or layout.is_plain_name(each["model"])}
    now = {place: weights_fingerprint(folder / place) for place in places}
    return [each for each in kept if each["fingerprint"] == now.get(each["model"])]


def _newest(folder: Path) -> Path:
    finish_swaps(folder)
    return folder / layout.NEW_RUN if is_under_way(folder) else folder


def _stage(folder: Path, folder_name: str) -> Stage | None:
    names = _SHAPES.keys() - {layout.COMPARISONS}
    return Stage(folder, folder_name) if any((folder / name).is_file() for name in names) else None


def _windows(path: Path) -> Iterator[Record]:
    for window in _log(path):
        size = len(window["order"])
        try:
            advantage = np.array(window["advantage"], float).reshape(size, size)
        except (ValueError, TypeError):
            raise _damaged(path) from None
        if not size or sorted(window["order"]) != list(range(size)):
            raise _damaged(path)
        yield window | {"advantage": np.nan_to_num(advantage, posinf=0, neginf=0)}


def _expert_loads(path: Path) -> Iterator[Record]:
    for line in _log(path):
        try:
            load = np.array(line["load"], float)
        except (ValueError, OverflowError):
            raise _damaged(path) from None
        if not load.size or len(load) != len(line["layers"]) or load.min() < 0:
            raise _damaged(path)
        yield line | {"load": load}


def _record(path: Path) -> Record:
    lines = list(_lines(path))
    return _checked(_decoded(b"".join(lines)), path) if lines or path.is_file() else {}


def _log(path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), start=1):
        record = _decoded(line)
        if record is None and not line.endswith(b"\n"):
            return  # the run is writing it, or was killed while it did
        yield _checked(record, path, number)


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from file
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check what it is and who may read it.") from None


def _decoded(content: bytes) -> Any:
    try:
        return _DECODER.decode(content.decode())
    except (ValueError, RecursionError):
        return None


def _checked(record: Any, path: Path, line: int | None = None) -> Record:
    version = record.pop("format_version", FORMAT_VERSION) if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise other_format(path, version, FORMAT_VERSION)
    if version != FORMAT_VERSION or not _fits(record, _SHAPES[path.name]):
        raise _damaged(path, line)
    return record


def _damaged(path: Path, line: int | None = None) -> UserError:
    place = f" at line {line}" if line else ""
    return UserError(f"{path} is damaged{place}. Move it away to get a report of the rest.")


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(each, shape[0]) for each in value)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_has(value, key, inner) for key, inner in shape.items())
    return isinstance(value, shape)


def _has(record: dict[str, Any], key: Any, shape: Any) -> bool:
    if key is str:
        return all(_fits(each, shape) for each in record.values())
    if key.endswith("?"):
        return record.get(key[:-1]) is None or _fits(record[key[:-1]], shape)
    return key in record and _fits(record[key], shape)
