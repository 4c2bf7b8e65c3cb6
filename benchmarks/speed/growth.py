"""How time and memory grow with the rows and their length, and how soon the command answers."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from meter import ON_GPU, now, resident_bytes

STEPS, BATCH = 20, 4
_FUNCTION = f"{Path(__file__).with_name('reward_function.py')}:distinct_words"
# By stage: its flags for sequences of a length.
STAGES = {
    "sft": lambda model, length: {
        "model_name_or_path": model,
        "data_split": "1,0,0",
        "per_device_train_batch_size": BATCH,
        "max_seq_len": length,
    },
    "ppo": lambda model, length: {
        "actor_model_name_or_path": model,
        "data_split": "0,0,1",
        "reward_function": _FUNCTION,
        "per_device_generation_batch_size": BATCH,
        "per_device_training_batch_size": BATCH,
        "max_prompt_seq_len": length * 3 // 4,
        "max_answer_seq_len": length // 4,
    },
}
COMMANDS = ("--help", "sft --help", "sft --learning_rat 1", "sft --data_path no.jsonl", "sft --model_name_or_path ./no")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", help="preference pairs")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    arguments = parser.parse_args()
    print("| Stage | Change | Tokens | Time | Peak memory, GB |\n|---|---|---|---|---|")
    for stage, flags in STAGES.items():
        short, long = (_steps(stage, flags(arguments.model, length), arguments, STEPS) for length in (128, 512))
        more = _steps(stage, flags(arguments.model, 128), arguments, 10 * STEPS)
        for change, steps in ((f"{STEPS} to {10 * STEPS} steps", more), ("128 to 512 tokens", long)):
            tokens, seconds = (_total(steps, name) / _total(short, name) for name in ("tokens", "seconds"))
            peaks = " to ".join(f"{each[-1]['peak'] / 1e9:.2f}" for each in (short, steps))
            print(f"| {stage} | {change} | {tokens:.1f} times | {seconds:.1f} times | {peaks} |")
        peaks = ", ".join(f"{more[step - 1]['peak'] / 1e9:.2f}" for step in range(50, len(more) + 1, 50))
        print(f"| {stage} | after every 50 steps | | | {peaks} |", flush=True)
    print("\n| `d3rlhf` | Status | Seconds |\n|---|---|---|")
    for command in COMMANDS:
        runs = [_timed(command) for _ in range(3)]
        print(f"| `{command}` | {runs[0][0]} | {median(seconds for _, seconds in runs):.2f} |")


def _total(steps: list[dict[str, float]], name: str) -> float:
    return sum(step[name] for step in steps[1:])  # the first is the warm-up


def _steps(stage: str, flags: dict[str, Any], arguments: argparse.Namespace, steps: int) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        flags |= {
            "data_path": arguments.data_path,
            "eval_fraction": 0,
            "max_steps": steps,
            "output_dir": f"{folder}/run",
        }
        words = [str(part) for name, value in flags.items() for part in (f"--{name}", value)]
        record = Path(folder, "steps.json")
        done = subprocess.run([sys.executable, __file__, "--record", record, stage, *words], capture_output=True)
        if done.returncode:
            sys.exit((done.stdout + done.stderr).decode())
        return json.loads(record.read_text())


def _timed(command: str) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        started, program = time.perf_counter(), Path(sys.executable).with_name("d3rlhf")
        status = subprocess.run([program, *command.split()], capture_output=True, cwd=folder).returncode
        return status, time.perf_counter() - started


def _record(path: str, *command: str) -> None:
    from training.cli import main as d3rlhf
    from training.loop import Loop

    steps, plain = [], Loop.run

    def run(loop: Loop, total: int, upcoming: Any, train: Any, *rest: Any) -> Any:
        def recorded(*inputs: Any) -> Any:
            started, metrics = now(), train(*inputs)
            peak = torch.cuda.max_memory_allocated() if ON_GPU else resident_bytes("VmHWM")
            steps.append({"seconds": now() - started, "tokens": metrics["tokens"], "peak": peak})
            return metrics

        return plain(loop, total, upcoming, recorded, *rest)

    Loop.run = run
    status = d3rlhf(command)
    Path(path).write_text(json.dumps(steps))
    sys.exit(status)


if __name__ == "__main__":
    _record(*sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main()
