"""How time and memory grow with the rows and their length, and how soon the command answers."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from meter import forget_peak, now, peak_bytes

ROWS, BATCH, REPEATS = 80, 4, 3
COMMANDS = ("--help", "sft --help", "sft --learning_rat 1", "sft --data_path no.jsonl", "sft --model_name_or_path ./no")
Steps = list[dict[str, float]]


class Run(NamedTuple):
    steps: Steps
    whole: float  # the seconds from the start of the process to its end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", type=Path, help="preference pairs, as JSON Lines")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    arguments = parser.parse_args()
    with (gzip.open if arguments.data_path.suffix == ".gz" else open)(arguments.data_path, "rb") as file:
        lines = file.readlines()
    few, many = (lines[:: max(1, len(lines) // count)][:count] for count in (ROWS, 10 * ROWS))
    print("| Stage | Change | Tokens | Time of the steps | Of the whole run | Peak memory, GB |\n" + "|---" * 6 + "|")
    for stage in ("sft", "ppo"):
        sizes = (few, 128), (many, 128), (few, 512)
        # In turn, as a machine's speed drifts.
        rounds = [[_run(stage, arguments.model, rows, length) for rows, length in sizes] for _ in range(REPEATS)]
        base, more, longer = zip(*rounds, strict=True)
        for change, runs in ((f"{ROWS} to {10 * ROWS} rows", more), ("128 to 512 tokens", longer)):
            tokens, *times = zip(*map(_growth, base, runs), strict=True)
            cells = [f"{median(tokens):.1f} times"]
            cells += [f"{median(each):.1f} times ({min(each):.1f} to {max(each):.1f})" for each in times]
            peaks = (_peak(run.steps for run in each) for each in (base, runs))
            print(f"| {stage} | {change} | {' | '.join(cells)} | {' to '.join(peaks)} |")
        count = len(more[0].steps)
        quarter = -(-count // 4)
        quarters = [[run.steps[start : start + quarter] for run in more] for start in range(0, count, quarter)]
        paces = ", ".join(f"{1e3 * median(map(_seconds_per_token, each)):.2f}" for each in quarters)
        peaks = ", ".join(map(_peak, quarters))
        print(f"| {stage} | each quarter of {count} steps | | {paces} ms a token | | {peaks} |", flush=True)
    print("\n| `d3rlhf` | Status | Seconds |\n|---|---|---|")
    for command in COMMANDS:
        runs = [_timed(command) for _ in range(3)]
        print(f"| `{command}` | {runs[0][0]} | {median(seconds for _, seconds in runs):.2f} |")


def _total(steps: Steps, name: str) -> float:
    return sum(step[name] for step in steps[1:])  # the first is the warm-up


def _growth(small: Run, large: Run) -> tuple[float, float, float]:
    """Of the tokens, the steps' time and the whole run's."""
    tokens, seconds = (_total(large.steps, name) / _total(small.steps, name) for name in ("tokens", "seconds"))
    return tokens, seconds, large.whole / small.whole


def _seconds_per_token(steps: Steps) -> float:
    timed = steps[1:] or steps  # the first may be the warm-up
    return sum(step["seconds"] for step in timed) / sum(step["tokens"] for step in timed)


def _peak(runs: Iterable[Steps]) -> str:
    return f"{max(step['peak'] for steps in runs for step in steps) / 1e9:.2f}"


def _flags(stage: str, model: str, length: int) -> dict[str, Any]:
    if stage == "sft":
        return {"model_name_or_path": model, "per_device_train_batch_size": BATCH, "max_seq_len": length}
    return {
        "actor_model_name_or_path": model,
        "reward_function": f"{Path(__file__).with_name('reward_function.py')}:distinct_words",
        "per_device_generation_batch_size": BATCH,
        "per_device_training_batch_size": BATCH,
        "max_prompt_seq_len": length * 3 // 4,
        "max_answer_seq_len": length // 4,
    }


def _run(stage: str, model: str, lines: list[bytes], length: int) -> Run:
    """It builds its cache anew."""
    with tempfile.TemporaryDirectory() as folder:
        data, record = Path(folder, "pairs.jsonl"), Path(folder, "steps.json")
        data.write_bytes(b"".join(lines))
        flags = _flags(stage, model, length) | {"max_steps": len(lines) // BATCH, "eval_fraction": 0}
        flags |= {"data_path": data, "data_split": "1,0,0" if stage == "sft" else "0,0,1"}
        flags |= {"output_dir": f"{folder}/run", "data_output_path": f"{folder}/cache"}
        words, started = [str(part) for name, value in flags.items() for part in (f"--{name}", value)], now()
        done = subprocess.run([sys.executable, __file__, "--record", record, stage, *words], capture_output=True)
        if done.returncode:
            sys.exit((done.stdout + done.stderr).decode())
        return Run(json.loads(record.read_text()), now() - started)


def _timed(command: str) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        started, program = time.perf_counter(), Path(sys.executable).with_name("d3rlhf")
        status = subprocess.run([program, *command.split()], capture_output=True, cwd=folder).returncode
        return status, time.perf_counter() - started


def _record(path: str, *command: str) -> None:
    from training.cli import main as d3rlhf
    from training.trainer.loop import Loop

    steps, plain = [], Loop.run

    def run(loop: Loop, total: int, upcoming: Any, train: Any, *rest: Any) -> Any:
        def recorded(*inputs: Any) -> Any:
            forget_peak()
            started, metrics = now(), train(*inputs)
            steps.append({"seconds": now() - started, "tokens": metrics["tokens"], "peak": peak_bytes()})
            return metrics

        return plain(loop, total, upcoming, recorded, *rest)

    Loop.run = run
    status = d3rlhf(command)
    Path(path).write_text(json.dumps(steps))
    sys.exit(status)


if __name__ == "__main__":
    _record(*sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main()
