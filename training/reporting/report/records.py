"""Reads what a run has written so far. Any file may be absent, and a log may end in the middle of a line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from training.errors import UserError, other_format
from training.folders import layout
from training.folders.files import FORMAT_VERSION, read_record
from training.folders.ownership import is_a_runs_config
from training.folders.replacement import is_under_way
from training.folders.swap import finish_swaps
from training.reporting.report.shapes import SHAPES, fits

Record = dict[str, Any]
_TITLES = {"sft": "SFT", "reward": "Reward model", "dpo": "DPO", "ppo": "PPO"}
_TELLING_METRICS = {"ppo": ("kl", "eval_kl"), "dpo": ("margin", "eval_margin"), "reward": ("accuracy", "eval_accuracy")}
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN and Infinity, like null


class Series(NamedTuple):
    steps: list[int]
    values: list[float | None]


@dataclass(frozen=True)
class Stage:
    name: str
    summary: Record  # empty until the stage has finished
    data: Record
    series: dict[str, Series]  # by metric
    seconds: dict[str, float]
    windows: list[Record]
    samples: list[Record]
    warnings: list[Record]
    audit: Record

    @property
    def title(self) -> str:
        return _TITLES.get(self.name, self.name)

    @property
    def steps_done(self) -> int:
        return max((steps[-1] for steps, _ in self.series.values()), default=self.summary.get("steps") or 0)

    @property
    def steps_planned(self) -> int | None:
        return self.summary.get("steps") or self.data.get("steps")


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
    places = {each: (home if each in kept else folder) / each for each in _TITLES}
    stages = [stage for each, place in places.items() if (stage := _stage(_newest(place), each))]
    has_begun = is_a_runs_config(folder / layout.RUN_CONFIG)
    if not (stages or summary or has_begun):
        raise UserError(f"{home} holds no run. Give the --output_dir of `train` or of one stage.")
    replaces_a_stage = any(map(is_under_way, places.values()))
    # The launch scripts fill the same folders with no pipeline around them.
    is_finished = bool(summary) or (not has_begun and all(stage.summary for stage in stages))
    return Run(name, stages, summary, is_finished and not replaces_a_stage, folder != home or replaces_a_stage)


def _newest(folder: Path) -> Path:
    finish_swaps(folder)
    return folder / layout.NEW_RUN if is_under_way(folder) else folder


def _stage(folder: Path, folder_name: str) -> Stage | None:
    if not any((folder / name).is_file() for name in SHAPES):
        return None
    summary = _record(folder / layout.SUMMARY)
    data = _record(folder / layout.DATA)
    series: dict[str, Series] = {}
    for line in _log(folder / layout.METRICS):
        step = line.pop("step")
        for key, value in line.items():
            steps, values = series.get(key) or series.setdefault(key, Series([], []))
            steps.append(step)
            values.append(value)
    told = (name for name, keys in _TELLING_METRICS.items() if any(key in series for key in keys))
    return Stage(
        summary.get("stage") or data.get("stage") or (folder_name if folder_name in _TITLES else next(told, "sft")),
        summary,
        data or summary.get("data") or {},
        series,
        _record(folder / layout.TIMES).get("seconds", {}),
        list(_windows(folder / layout.WINDOWS)),
        list(_log(folder / layout.SAMPLES)),
        list(_log(folder / layout.WARNINGS)),
        _record(folder / layout.AUDIT),
    )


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
    if version != FORMAT_VERSION or not fits(record, SHAPES[path.name]):
        raise _damaged(path, line)
    return record


def _damaged(path: Path, line: int | None = None) -> UserError:
    place = f" at line {line}" if line else ""
    return UserError(f"{path} is damaged{place}. Move it away to get a report of the rest.")
