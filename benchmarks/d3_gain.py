"""Whole training runs under each order, paired by seed with a random order of the same batches.

Each result is added to `--results` as it comes, and a run that is already there is not repeated. So after a change
to the code or the data, start a new file.
"""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from d3_data import BATCH, SMALL_MODEL, add_data_flags, blend
from scipy import stats

from training import RewardConfig, SFTConfig, run_reward, run_sft
from training.stages import supervised
from training.trainer.step import measure

D3 = {"data_order": "d3"}
VARIANTS: dict[str, dict[str, Any]] = {
    "random": {},
    "d3": D3,
    "d3_paper": {"data_order": "d3_paper"},
    "easy_to_hard": D3,  # these two replace the scheduler
    "hard_to_easy": D3,
    "without_S": D3 | {"d3_estimator": "first_order"},
    **{solver: D3 | {"d3_solver": solver} for solver in ("rsr", "greedy_insertion", "row_sum")},
    **{f"L={size}": D3 | {"d3_window": size} for size in (16, 200)},
    **{f"k={size}": D3 | {"d3_sketch_dim": size} for size in (100, 30000)},
    "same_wall_time": {},  # random, for as many steps as fit into d3's time
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--text", help="plain text, such as a sample of C4")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--task", choices=["blend", "reward", "text"], default="blend")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["random", "d3"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5, 6])
    parser.add_argument("--learning_rates", nargs="+", type=float, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at once, on one thread each")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.workers, spawn) as pool:
        settings = task_settings(arguments) | {"model_name_or_path": SMALL_MODEL, "max_eval_rows": 300}
        for timed_by_others in (False, True):
            done = read_results(arguments.results)
            futures = [
                pool.submit(train, run, settings | {"max_steps": steps_of(run, done)})
                for run in wanted_runs(arguments)
                if (run["variant"] == "same_wall_time") == timed_by_others and not matching(done, run)
            ]
            for future in as_completed(futures):
                with arguments.results.open("a") as file:
                    file.write(json.dumps(future.result()) + "\n")
    print_table(read_results(arguments.results), arguments)


def task_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.task == "reward":
        return BATCH | {"data_path": [arguments.pairs], "data_split": "0,1,0"}
    return (
        BATCH | {"data_path": [arguments.text], "data_split": "1,0,0"} if arguments.task == "text" else blend(arguments)
    )


def wanted_runs(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    common = {name: getattr(arguments, name) for name in ("task", "steps")}
    return [
        common | {"learning_rate": rate, "seed": seed, "variant": variant}
        for rate in arguments.learning_rates
        for seed in arguments.seeds
        for variant in arguments.variants
    ]


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def matching(results: Iterable[dict[str, Any]], run: dict[str, Any], **changes: Any) -> dict[str, Any] | None:
    return next((result for result in results if (run | changes).items() <= result.items()), None)


def steps_of(run: dict[str, Any], done: list[dict[str, Any]]) -> int:
    if run["variant"] != "same_wall_time":
        return run["steps"]
    pairs = [(own, matching(done, run, variant="random", seed=own["seed"])) for own in done]
    ratios = [
        own["seconds"] / random["seconds"]
        for own, random in pairs
        if random and matching([own], run, variant="d3", seed=own["seed"])
    ]
    if not ratios:
        raise SystemExit("same_wall_time needs the variants random and d3.")
    return round(run["steps"] * statistics.median(ratios))


def train(run: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.getLogger("training").setLevel(logging.ERROR)
    kind, stage = (RewardConfig, run_reward) if run["task"] == "reward" else (SFTConfig, run_sft)
    curriculum = mock.patch.object(supervised, "reordered", partial(by_loss, run["variant"] == "hard_to_easy"))
    with tempfile.TemporaryDirectory() as folder, curriculum if "_to_" in run["variant"] else nullcontext():
        own = {"seed": run["seed"], "learning_rate": run["learning_rate"], "output_dir": folder}
        summary = stage(kind(**settings | VARIANTS[run["variant"]] | own))
        lines = read_results(Path(folder, "metrics.jsonl"))
    seconds = sum(line.get("seconds", 0) for line in lines)
    return run | {"loss": summary["after"]["eval_loss"], "trained_steps": summary["steps"], "seconds": seconds}


def by_loss(
    hardest_first: bool,
    steps: Iterable[list[int]],
    rows_of: Callable[..., Sequence[Any]],
    model: Any,
    objective: Any,
    *_: Any,
) -> Iterator[list[int]]:
    """The run's rows, sorted by the starting model's loss and batched anew."""
    batches = list(steps)
    losses = {row: measure(model, objective, rows_of([row]), 1)["loss"] for batch in batches for row in batch}
    rows = iter(sorted((row for batch in batches for row in batch), key=losses.get, reverse=hardest_first))
    for batch in batches:
        yield list(islice(rows, len(batch)))


def print_table(results: list[dict[str, Any]], arguments: argparse.Namespace) -> None:
    print("| Order | Learning rate | Seeds | Steps | Held-out loss | Minus random | 95% interval |")
    print("|---" * 7 + "|")
    groups: dict[tuple[str, float], list[tuple[Any, Any]]] = {}
    for run in wanted_runs(arguments):
        pair = matching(results, run), matching(results, run, variant="random")
        groups.setdefault((run["variant"], run["learning_rate"]), []).append(pair)
    for (variant, rate), pairs in groups.items():
        cells = [variant, f"{rate:g}", len(pairs), round(statistics.fmean(own["trained_steps"] for own, _ in pairs))]
        cells.append(f"{statistics.fmean(own['loss'] for own, _ in pairs):.4f}")
        if variant == "random" or len(pairs) < 2 or not all(random for _, random in pairs):
            cells += [""] * 2
        else:
            differences = [own["loss"] - random["loss"] for own, random in pairs]
            low, high = stats.ttest_1samp(differences, 0).confidence_interval()
            cells += [f"{statistics.fmean(differences):+.4f}", f"{low:+.4f} to {high:+.4f}"]
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
