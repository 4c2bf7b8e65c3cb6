"""Times d3-rlhf and its peers in turn, each in a process of its own, on the same models and rows.

No ratio is printed unless both sides computed the same thing. In PPO and GRPO that is checked with the same flags only,
as each tuning samples answers of its own. Every step's figures are kept in --folder.
"""

import argparse
import json
import math
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from logging import getLogger
from pathlib import Path
from statistics import median
from typing import Any

import torch
from arithmetic import FULL_RATE_ROWS, SQUARE, matmul_rate, square_rate
from jobs import OUR_ALLOCATOR, ROWS_PER_STEP, Job, make_job, run, tunings_for
from meter import DTYPES, ON_GPU
from transformers import logging

from training.config.data import DEFAULT_MODEL

Result = dict[str, Any]
_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}
_CLEARLY_SLOWER = 1.15
_COLUMNS = (
    "Work", "Peer", "Ours", "Same flags", "Ratio", "Tuned", "Ratio", "Best tuning", "Also with our allocator", "Ratio",
    "Share of matmul rate", "Memory, GB: ours, same flags, tuned", "Tokens sampled: ours, same flags, tuned",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", help="preference pairs")
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL, "distilbert/distilgpt2"])
    parser.add_argument("--rows", nargs="+", choices=ROWS_PER_STEP, default=list(ROWS_PER_STEP), help="of the table")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every global batch")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16" if ON_GPU else "fp32")
    parser.add_argument("--folder", type=Path, default=Path("output/speed"))
    parser.add_argument("--peer_python", default=".venv-trl/bin/python")
    parser.add_argument("--ppo_peer_python", default=".venv-trl-ppo/bin/python")
    arguments = parser.parse_args()
    if arguments.repeats < 3:
        parser.error("A median needs at least three --repeats.")
    if not Path(arguments.data_path).exists():
        parser.error(f"{arguments.data_path} does not exist.")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    getLogger("DeepSpeed").disabled = True  # saving a model imports it, and it would log into the table
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"{_hardware()}, {torch.get_num_threads()} threads, {arguments.dtype}")
    print(f"{square_rate(DTYPES[arguments.dtype]) / 1e9:.0f} GFLOP/s in a product of two squares of {SQUARE}")
    for model in arguments.models:
        rates = {rows: matmul_rate(model, DTYPES[arguments.dtype], rows) for rows in (8, 64, FULL_RATE_ROWS)}
        print(f"\n{model}; GFLOP/s:", ", ".join(f"{rate / 1e9:.0f} at {rows} rows" for rows, rate in rates.items()))
        print("\n| " + " | ".join(_COLUMNS) + " |\n" + "|---" * len(_COLUMNS) + "|", flush=True)
        for work in arguments.rows:
            job = make_job(work, model, arguments.data_path, arguments.repeats + 1, arguments.scale, arguments.folder)
            for cells in _compare(job | {"dtype": arguments.dtype}, arguments):
                print("| " + " | ".join(cells) + " |", flush=True)


def _compare(job: Job, arguments: argparse.Namespace) -> Iterator[list[str]]:
    work, ours = job["work"], None
    python = arguments.ppo_peer_python if work == "ppo" else arguments.peer_python
    program = [python, "side_generate.py" if work == "generation" else "side_trl.py"]
    for peer, tunings in tunings_for(work, arguments.scale).items():
        same = _measure(program, job | {"peer": peer, "tuning": {}}, "same flags", arguments.folder)
        replay = {"peer": "d3-rlhf", "first_answers": same["steps"][0]["answers"]}
        ours = ours or _measure([sys.executable, "side_ours.py"], job | replay, "same flags", arguments.folder)
        _check(job, ours, same)
        best_name, best = "none helps", same
        for name, tuning in tunings.items():
            limit = {"give_up_above": _CLEARLY_SLOWER * best["steps"][1]["seconds"]}
            tuned = _measure(program, job | {"peer": peer, "tuning": tuning} | limit, name, arguments.folder)
            if work not in ("ppo", "grpo"):
                _check(job, ours, tuned)
            if len(tuned["steps"]) == len(job["steps"]) and median(_ratios(tuned, ours)) < median(_ratios(best, ours)):
                best_name, best = name, tuned
        allocated = ["", ""]
        if not ON_GPU:
            last = job | {"peer": peer, "tuning": tunings.get(best_name, {}), "environment": OUR_ALLOCATOR}
            result = _measure(program, last, f"{best_name}, our allocator", arguments.folder)
            allocated = [_seconds(result), _ratio(result, ours)]
        sides = ours, same, best
        yield [
            *(work, peer, _seconds(ours), _seconds(same), _ratio(same, ours), _seconds(best), _ratio(best, ours)),
            *(best_name, *allocated, _share_of_matmul_rate(job, ours)),
            ", ".join(f"{side['bytes_above_state'] / 1e9:.2f}" for side in sides),
            "" if "flops" in job else ", ".join(map(_tokens_sampled, sides)),
        ]


def _measure(program: list[str], job: Job, name: str, folder: Path) -> Result:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "job.json").write_text(json.dumps(job))
        try:
            run([program[0], str(Path(__file__).with_name(program[1])), scratch], job.get("environment"))
        except ChildProcessError as error:
            sys.exit(f"{job['peer']} ({name}) failed on {job['work']} with {error}")
        result = json.loads(Path(scratch, "result.json").read_text())
    with (folder / "steps.jsonl").open("a") as record:
        print(json.dumps({key: job[key] for key in ("model", "work", "peer")} | {"tuning": name} | result), file=record)
    return result


def _check(job: Job, ours: Result, peer: Result) -> None:
    """On given rows all steps must agree, which checks the updates too. Sampled answers are shared in the first."""
    tolerance = _TOLERANCES[job["dtype"]]
    for mine, theirs in list(zip(ours["steps"], peer["steps"], strict=False))[: None if "flops" in job else 1]:
        if job["work"] == "generation":
            equal = sum(one == other for one, other in zip(mine["answers"], theirs["answers"], strict=True))
            # Half precision turns a near tie now and then.
            if equal < len(mine["answers"]) * (1 if job["dtype"] == "fp32" else 0.5):
                sys.exit(f"Only {equal} greedy answers are the same, so the two sides do not do the same work.")
            continue
        for name, value in theirs["check"].items():
            if not math.isclose(mine["check"][name], value, rel_tol=tolerance, abs_tol=tolerance):
                sys.exit(f"In {job['work']} our {name} is {mine['check'][name]} and the peer's {value}.")


def _ratios(slow: Result, fast: Result) -> list[float]:
    """Step by step, since the steps' rows differ in length."""
    return [one["seconds"] / other["seconds"] for one, other in zip(slow["steps"], fast["steps"], strict=True)][1:]


def _ratio(slow: Result, fast: Result) -> str:
    ratios = _ratios(slow, fast)
    return f"{median(ratios):.2f} ({min(ratios):.1f} to {max(ratios):.1f})"


def _seconds(result: Result) -> str:
    return f"{median(step['seconds'] for step in result['steps'][1:]):.3g} s"


def _tokens_sampled(result: Result) -> str:
    return str(sum(len(answer) for step in result["steps"][1:] for answer in step["answers"]))


def _share_of_matmul_rate(job: Job, ours: Result) -> str:
    if "flops" not in job:
        return ""
    rate = median(step["matmul_rate"] for step in ours["steps"])
    shares = [flops / step["seconds"] / rate for flops, step in zip(job["flops"], ours["steps"], strict=True)]
    return f"{median(shares[1:]):.0%} of {rate / 1e9:.0f}"


def _hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    return next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), platform.machine())


if __name__ == "__main__":
    main()
