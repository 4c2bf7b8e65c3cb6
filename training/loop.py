"""The loop that every stage runs: batches in a seeded order, evaluations, metrics and progress."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from data_utils.batching import epoch_batches
from data_utils.dedup_schedule import DedupSchedule
from training.config.groups import RunSettings
from training.engine.ranks import Ranks
from training.reporting.progress import Progress, duration
from training.reporting.run_folder import RunFolder

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


@dataclass(frozen=True)
class StepPlan:
    """Which rows each step takes."""

    rows: int
    batch_size: int
    seed: int
    steps: int
    scheduled: Callable[[], Iterator[list[int]]] | None = None  # where a schedule leaves out rows

    @classmethod
    def of(cls, rows: int, batch_size: int, settings: RunSettings, schedule: DedupSchedule | None = None) -> "StepPlan":
        epochs = settings.num_train_epochs or (None if settings.max_steps else 1)
        if schedule:
            scheduled = partial(schedule.batches, batch_size, epochs, settings.max_steps)
            return cls(rows, batch_size, settings.seed, sum(1 for _ in scheduled()), scheduled)
        limits = epochs and epochs * math.ceil(rows / batch_size), settings.max_steps
        return cls(rows, batch_size, settings.seed, min(limit for limit in limits if limit is not None))

    def __iter__(self) -> Iterator[list[int]]:
        if self.scheduled:
            return self.scheduled()
        epochs = (epoch_batches(self.rows, self.batch_size, self.seed, epoch) for epoch in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(epochs), self.steps)


def run_steps(
    label: str,
    plan: StepPlan,
    train: Callable[[int, list[int]], Metrics],
    evaluate: Callable[[], Metrics] | None,
    eval_interval: int,
    folder: RunFolder,
    ranks: Ranks,
    steps: Iterable[list[int]] | None = None,
) -> dict[str, Any]:
    """Call `train(step, row indexes)` for every step. Returns the run's summary, with the first and last evaluation.

    `steps` is the plan in another order.
    """

    def evaluation(step: int) -> Metrics:
        if evaluate is None:
            return {}
        if step in (0, plan.steps):  # no progress bar is up, and this can take minutes
            logger.info("  evaluating at step %d of %d", step, plan.steps)
        metrics = evaluate()
        folder.log({"step": step, **metrics})
        return metrics

    started = time.perf_counter()
    before = evaluation(0)
    tokens, upcoming = 0, iter(plan if steps is None else steps)
    with Progress(label, plan.steps, shown=ranks.is_main) as progress:
        for step in range(1, plan.steps + 1):
            step_started = time.perf_counter()  # ordering a window counts toward its first step
            metrics = train(step, next(upcoming))
            metrics["seconds"] = time.perf_counter() - step_started
            folder.log({"step": step, **metrics})
            progress.advance(metrics)
            tokens += int(metrics["tokens"])
            if eval_interval and step % eval_interval == 0 and step < plan.steps:
                evaluation(step)
    after = evaluation(plan.steps)
    seconds = time.perf_counter() - started
    logger.info("  trained on %s tokens in %s", f"{tokens:,}", duration(seconds))
    return {"stage": label, "steps": plan.steps, "tokens": tokens, "seconds": seconds, "before": before, "after": after}
