"""Whole training runs on each task: D3, a random order that gets D3's time, and an oracle that knows the bad rows.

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
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from d3_data import SMALL_MODEL, add_data_flags
from d3_tasks import STEPS, TASKS, Data
from scipy import stats

from d3.rows.schedule import catch_up_steps
from training import RewardConfig, SFTConfig, run_reward, run_sft
from training.algorithms.preferences import pairwise_loss
from training.objectives import reward
from training.stages.supervised import SupervisedStage
from training.trainer.loop import StepPlan

Result = dict[str, Any]

SETTINGS: dict[str, dict[str, Any]] = {
    "d3": {"data_order": "d3"},
    "random": {},
    "smoothing": {},  # random, with label smoothing
    "oracle": {},  # the bad rows go where D3 would put them
    "sorted": {},  # the bad rows fill the last steps
    "d3_paper": {"data_order": "d3_paper"},
    "balanced": {"data_order": "d3", "d3_solver": "balanced"},
    **{solver: {"data_order": "d3_paper", "d3_solver": solver} for solver in ("greedy_insertion", "row_sum")},
    **{estimator: {"data_order": "d3_paper", "d3_estimator": estimator} for estimator in ("fisher", "first_order")},
}
BASELINES = ("random", "smoothing")  # they get as many steps as fit into D3's time, on new rows
CONTROLS = ("unflipped", "people", "clean")  # no row of theirs is known to be bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--orders", nargs="+", choices=SETTINGS, default=["d3", "random", "smoothing", "oracle"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13, 14, 15], help="tuning used 1 and 2")
    parser.add_argument("--label_smoothing", type=float, default=0.1, help="it did better than 0.25")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="tasks at once, on one thread each")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(run_task, arguments), arguments.tasks))
    print_tables(arguments)


def run_task(arguments: argparse.Namespace, task: str) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    logging.getLogger("training").setLevel(logging.ERROR)
    orders = [order for order in SETTINGS if order in arguments.orders and applies(order, task)]
    for seed in arguments.seeds:
        data = TASKS[task].data(arguments, seed)
        with tempfile.TemporaryDirectory() as folder:
            data.write(Path(folder))
            for order in orders:
                if seed not in results_of(arguments, task, order):
                    trained = partial(train, arguments, task, data, Path(folder), seed, order)
                    record(arguments, trained(equal_steps(arguments, task, trained) if order in BASELINES else STEPS))


def applies(order: str, task: str) -> bool:
    if order == "smoothing":
        return TASKS[task].stage == "reward" and task not in CONTROLS
    return order not in ("oracle", "sorted") or task not in CONTROLS


def equal_steps(arguments: argparse.Namespace, task: str, trained: Callable[[int], Result]) -> int:
    """Those in random order that take D3's time, or pass its tokens, whichever are more. All runs so far tell that."""

    def per_step(runs: Collection[Result], name: str) -> float:
        return sum(run[name] for run in runs) / sum(run["steps"] for run in runs)

    if not (d3 := results_of(arguments, task, "d3").values()):
        return STEPS
    plain = [run for order in ("timing", *BASELINES) for run in results_of(arguments, task, order).values()]
    plain = plain or [record(arguments, trained(STEPS) | {"order": "timing"})]
    return round(STEPS * max(1, *(per_step(d3, name) / per_step(plain, name) for name in ("seconds", "tokens"))))


def train(
    arguments: argparse.Namespace, task: str, data: Data, folder: Path, seed: int, order: str, steps: int
) -> Result:
    is_reward = TASKS[task].stage == "reward"
    output = folder / "run"
    settings = SETTINGS[order] | TASKS[task].settings(folder)
    settings |= {
        "model_name_or_path": SMALL_MODEL,
        "dtype": "fp32",
        "max_steps": steps,
        "seed": seed,
        "output_dir": str(output),
        "overwrite": True,
    }
    if order == "d3" and data.target:
        settings["d3_target"] = str(folder / "target.jsonl")
    with patched(order, data, arguments.label_smoothing):
        summary = run_reward(RewardConfig(**settings)) if is_reward else run_sft(SFTConfig(**settings))
    metrics = read_lines(output / "metrics.jsonl")
    result = {"task": task, "order": order, "seed": seed, "steps": steps, "loss": summary["after"]["eval_loss"]}
    result |= {name: sum(line.get(name, 0) for line in metrics) for name in ("seconds", "tokens")}
    if is_reward:
        result["accuracy"] = summary["after"]["eval_accuracy"]
        result["calibration"] = json.loads((output / "audit.json").read_text())["calibration"]["error"]
    if suspects := read_lines(output / "suspect_rows.jsonl"):
        result["deferred"] = statistics.fmean(line["deferred"] for line in suspects)
        result["precision"] = statistics.fmean(data.is_bad[line["row"] - 1] for line in suspects[: len(suspects) // 10])
    return result


def patched(order: str, data: Data, smoothing: float) -> AbstractContextManager[Any]:
    """The orders and the loss that the product does not offer."""
    fit = SupervisedStage.fit

    def smoothed(chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
        share = smoothing if chosen.ndim == 2 else 0  # the labels, and neither the negatives nor the evaluation
        return (1 - share) * pairwise_loss(chosen, rejected) + share * pairwise_loss(rejected, chosen)

    def fit_knowing(stage: SupervisedStage, model: Any, *inputs: Any, **options: Any) -> Any:
        plan = stage.plan
        rows = np.concatenate(list(plan))
        is_bad = np.array([data.is_bad[origin.row - 1] for origin in stage.data.train.origins(rows)])
        last = len(catch_up_steps(plan, model.rate_factors(plan.steps), plan.steps))
        last = round(plan.steps * is_bad.mean()) if order == "sorted" else last
        steps = [*np.array_split(rows[~is_bad], plan.steps - last), *np.array_split(rows[is_bad], last)]
        stage.plan = StepPlan(plan.rows, plan.batch_size, plan.seed, plan.steps, lambda: (s.tolist() for s in steps))
        return fit(stage, model, *inputs, **options)

    if order in ("oracle", "sorted"):
        return mock.patch.object(SupervisedStage, "fit", fit_knowing)
    return mock.patch.object(reward, "pairwise_loss", smoothed) if order == "smoothing" else nullcontext()


def read_lines(path: Path) -> list[Result]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def record(arguments: argparse.Namespace, result: Result) -> Result:
    with arguments.results.open("a") as file:
        file.write(json.dumps(result) + "\n")
    return result


def results_of(arguments: argparse.Namespace, task: str, order: str) -> dict[int, Result]:
    """By seed."""
    return {run["seed"]: run for run in read_lines(arguments.results) if (run["task"], run["order"]) == (task, order)}


def print_tables(arguments: argparse.Namespace) -> None:
    def runs(task: str, order: str) -> list[Result]:
        found = results_of(arguments, task, order)
        return [found[seed] for seed in arguments.seeds] if found.keys() >= set(arguments.seeds) else []

    def mean(task: str, order: str, name: str) -> float:
        return statistics.fmean(run[name] for run in runs(task, order))

    def comparisons(task: str, name: str, unit: float, digits: int) -> Iterator[str]:
        yield f"{unit * mean(task, 'random', name):.{digits}f}"
        for order, baseline in [("d3", "random"), ("d3", "smoothing"), *((each, "random") for each in others)]:
            pairs = zip(runs(task, order), runs(task, baseline), strict=False)
            yield interval([unit * (own[name] - other[name]) for own, other in pairs], digits)

    others = [order for order in arguments.orders if order not in ("d3", *BASELINES)]
    tasks = [task for task in arguments.tasks if runs(task, "random")]
    gains = []
    for task in tasks:
        measures = [("accuracy", 100, 1), ("loss", 1, 3), ("calibration", 100, 1)]
        measures = measures if TASKS[task].stage == "reward" else measures[1:2]
        gains += [[f"`{task}`", name, *comparisons(task, name, *shown)] for name, *shown in measures]
    heads = ["D3 less random", "D3 less smoothing", *(f"`{order}` less random" for order in others)]
    print_table(["Task", "Measure", "Random", *heads], gains)
    costs = [
        [
            f"`{task}`",
            f"{mean(task, 'random', 'steps'):.0f}",
            f"{mean(task, 'd3', 'seconds') / mean(task, 'random', 'seconds'):.2f}",
            f"{mean(task, 'd3', 'deferred'):.1%}",
            "" if task in CONTROLS else f"{mean(task, 'd3', 'precision'):.0%}",
        ]
        for task in tasks
        if runs(task, "d3")
    ]
    print_table(["Task", "Random's steps", "D3's time over random's", "Put off", "Bad, of the top tenth"], costs)


def interval(differences: list[float], digits: int) -> str:
    """The mean, and the paired 95% interval."""
    if len(set(differences)) < 2:
        return f"{differences[0]:+.{digits}f}" if differences else ""
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    return f"{statistics.fmean(differences):+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    for cells in (heads, ["---"] * len(heads), *rows):
        print("|", " | ".join(cells), "|")
    print()


if __name__ == "__main__":
    main()
