"""Time per step and peak memory of SFT under each order: the same batches, a process each, one after the other."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from d3_data import add_data_flags, blend

from training.config.data import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--steps", type=int, default=20, help="as two windows, so that one is probed beside Adam's state"
    )
    arguments = parser.parse_args()
    print("| Order | Time per step | Added | Peak memory | Added |\n|---|---|---|---|---|")
    baseline = None
    for order in ("random", "d3", "d3_paper"):
        own = {"data_order": order, "d3_window": None if order == "random" else arguments.steps // 2}
        common = {"model_name_or_path": arguments.model, "max_steps": arguments.steps, "max_eval_rows": 1}
        seconds, memory = figures = measure(blend(arguments) | common | own)
        baseline = baseline or figures
        print(
            f"| {order} | {seconds:.2f} s | {seconds / baseline[0] - 1:.0%} "
            f"| {memory / 1e9:.2f} GB | {memory / baseline[1] - 1:.0%} |",
            flush=True,
        )


def measure(settings: dict) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        config, output = Path(folder, "settings.yaml"), Path(folder, "run")
        config.write_text(yaml.safe_dump(settings | {"output_dir": str(output)}))
        command = [sys.executable, "-m", "training", "sft", "--config", str(config)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("The run failed.")
        lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        return sum(line.get("seconds", 0) for line in lines) / settings["max_steps"], usage.ru_maxrss * 1024


if __name__ == "__main__":
    main()
