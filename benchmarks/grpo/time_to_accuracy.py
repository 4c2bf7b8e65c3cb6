"""How long GRPO takes to reach a held-out accuracy on sums: ours with each kind of dynamic sampling, and tuned TRL's.

Each run's result is saved in --folder, and is not measured again on the same hardware.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from sums import Judge

from training.engine.precision import bf16_is_faster

Steps = list[dict[str, Any]]
DEFAULT_MODE = "skip"
OTHER_MODES = ("replace", "none")
PRECISIONS = {
    "bf16 autocast": {"model_init_kwargs": {"dtype": "float32"}, "bf16": True},
    "bf16 weights": {"model_init_kwargs": {"dtype": "bfloat16"}, "bf16": False},
    "fp32": {"model_init_kwargs": {"dtype": "float32"}, "bf16": False},
}
# Each with a multiple of our rate. TRL rounds small updates away in bf16, so there it needs a higher one.
_TUNINGS_WITH_BF16 = (("bf16 weights", 10), ("bf16 weights", 3), ("bf16 autocast", 3), ("fp32", 1))
_TUNINGS_WITHOUT_BF16 = (("fp32", 1), ("fp32", 3))
_PATIENCE = 4  # TRL gets so many times what our default has taken
_BATCHES = (8, 16, 32)
# What our command does for itself, TRL's user can do with these.
_OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", type=float, default=0.5)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=60, help="a side gives up after so many")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("output/grpo-against-trl"))
    arguments = parser.parse_args()
    job = {name: getattr(arguments, name) for name in ("model", "target", "learning_rate", "steps")}
    on_gpu = torch.cuda.is_available()
    job["hardware"] = torch.cuda.get_device_name() if on_gpu else dict(torch.cpu.get_capabilities())
    has_bf16 = bf16_is_faster(torch.device("cuda" if on_gpu else "cpu"))
    start = Judge(job).accuracy()
    print(f"From {start:.1%} to {arguments.target:.0%}, with ours in {'bf16' if has_bf16 else 'fp32'}", flush=True)

    def run(name: str, program: str, tuning: dict[str, Any], seed: int, **changes: Any) -> Steps:
        own = job | {"tuning": tuning, "seed": seed, "limit": 1e9} | changes
        return _run(program, own, arguments.folder / f"{name}, seed {seed}")

    def reached(steps: Steps) -> tuple[float, float] | None:
        return crossing(steps, start, arguments.target)

    def tuning(precision: str, size: int) -> dict[str, Any]:
        return PRECISIONS[precision] | {"per_device_train_batch_size": size}

    def run_ours(mode: str, seed: int) -> Steps:
        steps = run(f"ours, {mode}", "d3", {"dynamic_sampling": mode}, seed)
        runs.setdefault(f"ours, {mode}", []).append(steps)
        return steps

    def print_table() -> None:
        print("| Side | Seconds by seed | Mean | Steps | Prompts sampled | Skipped |\n|---|---|---|---|---|---|")
        for name, by_seed in runs.items():
            print(_row(name, by_seed, [reached(steps) for steps in by_seed]), flush=True)

    tried_in = "bf16 autocast" if has_bf16 else "fp32"
    trials = {size: run(f"trial of {size}", "trl", tuning(tried_in, size), 0, steps=2) for size in _BATCHES}
    size = min(trials, key=lambda size: trials[size][1]["seconds"] - trials[size][0]["seconds"])
    candidates = _TUNINGS_WITH_BF16 if has_bf16 else _TUNINGS_WITHOUT_BF16
    tunings = {f"TRL, {name}, batch {size}, {factor} x the rate": (name, factor) for name, factor in candidates}
    runs: dict[str, list[Steps]] = {}
    for seed in arguments.seeds:
        ours = run_ours(DEFAULT_MODE, seed)
        limit = _PATIENCE * (reached(ours) or (ours[-1]["seconds"],))[0]
        standing = {}
        for name, (precision, factor) in tunings.items():
            rate = factor * arguments.learning_rate
            steps = run(name, "trl", tuning(precision, size), seed, limit=limit, learning_rate=rate)
            runs.setdefault(name, []).append(steps)
            standing[name] = (reached(steps) or (math.inf,))[0], -_best(steps)
            limit = min(limit, standing[name][0])
        best = min(standing, key=standing.__getitem__)  # the first seed settles the tuning
        tunings = {best: tunings[best]}
        print_table()
    for mode in OTHER_MODES:
        for seed in arguments.seeds:
            run_ours(mode, seed)
        print_table()


def crossing(steps: Steps, start: float, target: float) -> tuple[float, float] | None:
    """The seconds and steps at which the accuracy first reaches `target`, linear between two judgements."""
    judged = [(line["accuracy"], line["seconds"], at) for at, line in enumerate(steps, start=1) if "accuracy" in line]
    for (low, *before), (high, *after) in pairwise([(start, steps[0]["seconds"], 1), *judged]):
        if high >= target:
            share = (target - low) / (high - low) if low < target else 0
            seconds, count = (first + share * (second - first) for first, second in zip(before, after, strict=True))
            return seconds, count
    return None


def _best(steps: Steps) -> float:
    return max(line.get("accuracy", 0) for line in steps)


def _row(name: str, by_seed: list[Steps], crossings: list[tuple[float, float] | None]) -> str:
    pairs = zip(by_seed, crossings, strict=True)
    times = [f"{found[0]:.0f}" if found else f"{_best(each):.0%} by {each[-1]['seconds']:.0f}" for each, found in pairs]
    cells = [name, ", ".join(times)]
    if None in crossings:
        return f"| {' | '.join(cells)} | | | | |"
    cells += [f"{fmean(column):.1f}" for column in zip(*crossings, strict=True)]
    for figure in ("prompts_sampled", "prompts_skipped"):
        lines = [line for steps in by_seed for line in steps if figure in line]
        cells.append(f"{fmean(line[figure] for line in lines):.1f} a step" if lines else "")
    return f"| {' | '.join(cells)} |"


def _run(side: str, job: dict[str, Any], folder: Path) -> Steps:
    done = folder / "done.json"
    if not (done.exists() and json.loads(done.read_text()) == job):
        folder.mkdir(parents=True, exist_ok=True)
        given = json.dumps(job | {"folder": str(folder), "started": time.time()})
        with (folder / "log").open("w") as log:
            command = [sys.executable, Path(__file__).with_name(f"side_{side}.py"), given]
            variables = os.environ | (_OUR_ALLOCATOR if side == "trl" else {})
            subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, env=variables, check=True)
        done.write_text(json.dumps(job))
    return json.loads((folder / "steps.json").read_text())


if __name__ == "__main__":
    main()
