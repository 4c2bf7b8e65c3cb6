"""Finds a peer's fastest tuning, and times that one in full. It runs in the peers' environments."""

import json
import multiprocessing
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from meter import ON_GPU, Meter

Record = dict[str, Any]
Side = Callable[[Meter], None]


def run_at_its_best(side: Side, version: str) -> None:
    """Does the job in the folder that the command line names. Its `axes` are searched one after the other."""
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    best = [next(iter(axis)) for axis in job["axes"]]
    fastest = 0.0
    trials: dict[str, float | str] = {}
    for at, axis in enumerate(job["axes"]):
        for name in axis if len(axis) > 1 else ():
            names = [*best[:at], name, *best[at + 1 :]]
            if ", ".join(names) in trials:
                continue
            outcome = _in_a_new_process(side, folder, _as_trial(job) | {"give_up_after": fastest}, names)
            trials[", ".join(names)] = seconds = (
                outcome if isinstance(outcome, str) else outcome["steps"][-1]["seconds"]
            )
            if not isinstance(seconds, str) and (not fastest or seconds < fastest):
                best = names
                fastest = seconds
    result = _in_a_new_process(side, folder, job, best)
    if isinstance(result, str):
        sys.exit(f"{', '.join(best)}: {result}")
    (folder / "result.json").write_text(json.dumps(result | {"tuning": best, "trials": trials, "version": version}))


def _as_trial(job: Record) -> Record:
    """It ends with the step that is compared. A warm-up before that is cheap: copies of its shortest row."""
    first, *later = job["steps"]
    if job["steps_to_compare"] > 1:
        first = [min(first, key=lambda row: sum(map(len, row.values())))] * len(first)
    return job | {"steps": [first, *later], "trial_steps": job["steps_to_compare"]}


def _in_a_new_process(side: Side, folder: Path, job: Record, names: list[str]) -> Record | str:
    """The result, or why there is none. A fork has the imports, and no heap or kernels from another tuning."""
    tuning = {key: value for axis, name in zip(job["axes"], names, strict=True) for key, value in axis[name].items()}
    context = multiprocessing.get_context("spawn" if ON_GPU else "fork")
    process = context.Process(target=_run, args=(side, folder, job | {"tuning": tuning}))
    process.start()
    process.join()
    if process.exitcode:
        return "slower" if process.exitcode == -signal.SIGALRM else f"failed with status {process.exitcode}"
    result = json.loads((folder / "result.json").read_text())
    (folder / "result.json").unlink()
    return result


def _run(side: Side, folder: Path, job: Record) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # as we do: it builds a plan for every new length
    side(Meter(folder, job))
