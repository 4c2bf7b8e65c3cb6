"""Time per step and peak memory under each order: the same rows, a process each, one after the other.

The reward model's labels are flipped, so that it pays for vetoes. The target's passes count toward the steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from d3_data import add_data_flags
from d3_tasks import TASKS

from training.config.data import DEFAULT_MODEL

STEPS_OF_BATCH_ORDERS = 16  # two windows, so that one is probed beside Adam's state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["flipped", "blend"])
    arguments = parser.parse_args()
    print("| Stage | Order | Time per step | Added | Peak memory | Rows put off |\n|---|---|---|---|---|---|")
    for task in map(TASKS.__getitem__, arguments.tasks):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (data := task.data(arguments, seed=11)).write(folder)
            orders: dict[str, dict[str, Any]] = {"random": {}, "`d3`": {"data_order": "d3"}}
            if data.target:
                batches = {"max_steps": STEPS_OF_BATCH_ORDERS, "d3_window": STEPS_OF_BATCH_ORDERS // 2}
                orders["`d3` with a target"] = {"d3_target": str(folder / "target.jsonl")}
                orders["`--d3_solver balanced`"] = batches | {"d3_solver": "balanced"}
                orders["`d3_paper`"] = batches | {"data_order": "d3_paper"}
            common = {"model_name_or_path": arguments.model, "max_steps": arguments.steps, "max_eval_rows": 1}
            baseline: list[float] = []
            for order, own in orders.items():
                steps, memory = measure(task.stage, task.settings(folder) | common | own, folder)
                seconds = [step["seconds"] for step in steps]
                baseline = baseline or seconds
                added = sum(seconds) / sum(baseline[: len(seconds)]) - 1
                put_off = sum(step.get("deferred", 0) for step in steps) / len(steps) / task.batch_size
                figures = f"{sum(seconds) / len(steps):.2f} s | {added:.0%} | {memory / 1e9:.2f} GB | {put_off:.0%}"
                print(f"| {task.stage} | {order} | {figures} |", flush=True)


def measure(stage: str, settings: dict[str, Any], folder: Path) -> tuple[list[dict[str, Any]], int]:
    """Each step's metrics, and the peak in bytes."""
    config = folder / "settings.yaml"
    config.write_text(yaml.safe_dump(settings | {"output_dir": str(folder / "run"), "overwrite": True}))
    command = [sys.executable, "-m", "training", stage, "--config", str(config)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("The run failed.")
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "seconds" in line], usage.ru_maxrss * 1024


if __name__ == "__main__":
    main()
