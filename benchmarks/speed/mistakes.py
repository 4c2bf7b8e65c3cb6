"""How soon the command fails on a mistyped path or column."""

import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import Any


def time_mistakes(model: str, data_path: str, repeats: int) -> dict[str, Any]:
    """The seconds from the start of the process to its end, by what is mistyped."""
    right = {"--model_name_or_path": model, "--data_path": data_path}
    mistakes = {
        "data path": {"--data_path": "mistyped.jsonl"},
        "model path": {"--model_name_or_path": "./mistyped"},
        "column": {"--data_columns": "prompt=mistyped"},
    }
    return {
        "seconds": {name: median(_seconds(right | wrong) for _ in range(repeats)) for name, wrong in mistakes.items()}
    }


def _seconds(flags: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = [word for pair in (flags | {"--output_dir": f"{folder}/run"}).items() for word in pair]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "training", "sft", *words], capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if done.returncode != 2 or "mistyped" not in done.stderr or "Traceback" in done.stderr:
        raise ChildProcessError(f"no clear error\n{done.stdout}{done.stderr}")
    return seconds
