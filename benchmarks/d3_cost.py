"""Time per step and peak memory under each order, against the same rows in random order.

Each order has a process. They take a step in turn while the others wait, since a shared machine's speed drifts
by more than the cost that is measured. The reward model's labels are flipped, so that it pays for vetoes. The target's
passes count toward the steps.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from d3_data import add_data_flags
from d3_tasks import TASKS

from training.cli import main as d3rlhf
from training.config.data import DEFAULT_MODEL
from training.reporting.progress import Progress

Orders = dict[str, dict[str, Any]]  # the settings of each

STEPS_OF_BATCH_ORDERS = 16  # two windows, so that one is probed beside Adam's state
_AS_RUN = "--as_run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["flipped", "blend"])
    arguments = parser.parse_args()
    print("| Stage | Order | Steps | Time per step | Added | Peak memory | Rows put off |\n" + "|---" * 7 + "|")
    for task in map(TASKS.__getitem__, arguments.tasks):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (data := task.data(arguments, seed=11)).write(folder)
            common = task.settings(folder) | {"model_name_or_path": arguments.model, "dtype": arguments.dtype}
            common |= {"max_eval_rows": 1}
            for count, orders in comparisons(arguments.steps, folder / "target.jsonl" if data.target else None):
                settings = [common | {"max_steps": count} | own for own in orders.values()]
                runs = measure(task.stage, settings, folder)
                seconds = [sum(step["seconds"] for step in steps) / count for steps, _ in runs]
                for order, (steps, memory), own in zip(orders, runs, seconds, strict=True):
                    put_off = sum(step.get("deferred", 0) for step in steps) / count / task.batch_size
                    figures = f"{own:.2f} s | {own / seconds[0] - 1:.0%} | {memory / 1e9:.2f} GB | {put_off:.0%}"
                    print(f"| {task.stage} | {order} | {count} | {figures} |", flush=True)


def comparisons(steps: int, target: Path | None) -> Iterator[tuple[int, Orders]]:
    """The steps and the orders of the runs that are in memory together. The first is the baseline."""
    rows: Orders = {"random": {}, "`d3`": {"data_order": "d3"}}
    if not target:
        yield steps, rows
        return
    yield steps, rows | {"`d3` with a target": {"d3_target": str(target)}}
    window = {"d3_window": STEPS_OF_BATCH_ORDERS // 2}
    batches = {"`--d3_solver balanced`": {"d3_solver": "balanced"}, "`d3_paper`": {"data_order": "d3_paper"}}
    yield STEPS_OF_BATCH_ORDERS, {"random": {}} | {name: window | own for name, own in batches.items()}


def measure(stage: str, settings: list[dict[str, Any]], folder: Path) -> list[tuple[list[dict[str, Any]], int]]:
    """For each run, its steps' metrics and its peak in bytes."""
    outputs, commands = [folder / f"run{number}" for number in range(len(settings))], []
    for own, output in zip(settings, outputs, strict=True):
        config = output.with_suffix(".yaml")
        config.write_text(yaml.safe_dump(own | {"output_dir": str(output), "overwrite": True}))
        commands.append([sys.executable, __file__, _AS_RUN, stage, "--config", str(config)])
    peaks = take_turns(commands)
    metrics = [map(json.loads, (output / "metrics.jsonl").read_text().splitlines()) for output in outputs]
    return [([line for line in lines if "seconds" in line], peak) for lines, peak in zip(metrics, peaks, strict=True)]


def take_turns(commands: list[list[str]]) -> list[int]:
    """Runs each until it calls `end_turn`, round after round. Returns their peaks in bytes."""
    runs: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}
    peaks: dict[int, int] = {}
    with ExitStack() as stack:
        while waiting := [number for number in range(len(commands)) if number not in peaks]:
            for number in waiting:
                if number in runs:
                    with suppress(BrokenPipeError):  # killed while it waited, as its status will show
                        runs[number][1].send(b".")
                else:
                    ours, theirs = socket.socketpair()
                    with theirs:
                        process = subprocess.Popen(commands[number], stdin=theirs, stdout=subprocess.DEVNULL)
                    runs[number] = stack.enter_context(process), stack.enter_context(ours)
                process, ours = runs[number]
                if not ours.recv(1):
                    _, status, usage = os.wait4(process.pid, 0)
                    if status:
                        sys.exit("A run failed.")
                    peaks[number] = usage.ru_maxrss * 1024
    return [peaks[number] for number in range(len(commands))]


def end_turn() -> None:
    os.write(0, b".")
    if not os.read(0, 1):
        sys.exit(1)  # the benchmark has ended


def run_step_by_step() -> None:
    def then_wait(progress: Progress, metrics: dict[str, float], advance: Any = Progress.advance) -> None:
        advance(progress, metrics)
        end_turn()  # the step's time is taken by now

    with mock.patch.object(Progress, "advance", then_wait):
        sys.exit(d3rlhf(sys.argv[2:]))


if __name__ == "__main__":
    run_step_by_step() if sys.argv[1:2] == [_AS_RUN] else main()
