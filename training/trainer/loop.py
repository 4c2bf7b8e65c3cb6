"""The loop that every stage runs: batches in a seeded order, evaluations, metrics, progress and checkpoints."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from data_utils.batching import epoch_batches
from data_utils.phases.dedup_schedule import DedupSchedule
from training.checkpoint.checkpointer import Checkpointer
from training.config.run import RunSettings
from training.engine.ranks import Ranks
from training.reporting.progress import Progress, duration
from training.reporting.stopwatch import Stopwatch
from training.trainer.expert_log import ExpertLog
from training.trainer.heap import Heap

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
        """The plan for the settings' epochs and step limit, whichever ends first."""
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


@dataclass
class Loop:
    """It keeps its own place in the run's checkpoints."""

    label: str
    settings: RunSettings
    ranks: Ranks
    checkpoints: Checkpointer
    stopwatch: Stopwatch
    experts: ExpertLog

    def __post_init__(self) -> None:
        self.step = self._tokens = self._evaluated = 0
        self._before: Metrics | None = None
        self._started = time.perf_counter()
        self.checkpoints.include("loop", self)

    def run(
        self,
        total: int,
        upcoming: Iterable[list[int]],
        train: Callable[[int, list[int]], Metrics],
        evaluate: Callable[[], Metrics] | None,
        sinks: Sequence[Callable[[Metrics], None]],
        eval_interval: int | None,
        should_stop: Callable[[], bool],
    ) -> dict[str, Any]:
        """Call `train(step, row indexes)` for the steps that are left. Returns the run's summary.

        `should_stop` is asked after each evaluation on the way, and can make that one the last.
        """

        def log(metrics: Metrics) -> Metrics:
            for sink in sinks:
                sink({"step": self.step, **metrics})
            return metrics

        def evaluation() -> Metrics:
            if evaluate and self.step in (0, total):  # no progress bar is up, and this can take minutes
                logger.info("  evaluating at step %d of %d", self.step, total)
            with self.stopwatch.timing("evaluating"):
                return log(evaluate()) if evaluate else {}

        def evaluation_if_due() -> Metrics | None:
            """Returns its metrics if it ends the run. Like any last one, that is repeated if saving then fails."""
            if eval_interval and self.step % eval_interval == 0 and self._evaluated < self.step < total:
                metrics = evaluation()
                if should_stop():
                    return metrics
                self._evaluated = self.step
            return None

        batches = iter(upcoming)
        heap = Heap()
        after = evaluation_if_due()  # a reward that failed in it has left a checkpoint just before it
        if self._before is None:
            self._before = evaluation()
            self.checkpoints.reached(0)
        with closing(Progress(self.label, total, self.step, self.ranks.is_main, self.settings.print_loss)) as progress:
            while after is None and self.step < total:
                step_started = time.perf_counter()  # ordering a window counts toward its first step
                with self.stopwatch.timing("ordering"):
                    rows = next(batches)
                with self.stopwatch.timing("training"):
                    metrics = train(self.step + 1, rows)
                    heap.after_step()
                self.step += 1
                self._tokens += int(metrics["tokens"])
                progress.advance(log(metrics | {"seconds": time.perf_counter() - step_started}))
                self.experts.reached(self.step, total)
                if (after := evaluation_if_due()) is None:
                    with self.stopwatch.timing("saving"):
                        self.checkpoints.reached(self.step)
        if after is None:
            after = evaluation()
        seconds = time.perf_counter() - self._started
        logger.info("  trained on %s tokens in %s", f"{self._tokens:,}", duration(seconds))
        counts = {"stage": self.label, "steps": self.step, "tokens": self._tokens, "seconds": seconds}
        return counts | {"before": self._before, "after": after}

    def save_state(self, folder: Path) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        counts = {"step": self.step, "tokens": self._tokens, "evaluated": self._evaluated}
        return counts | {"seconds": seconds, "before": self._before, "experts": self.experts.state()}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._tokens = state["tokens"]
        self._before = state["before"]
        self._evaluated = state["evaluated"]
        self._started -= state["seconds"]
        if "experts" in state:  # release 0.1.0 kept none
            self.experts.restore(state["experts"])
