"""The wiring that SFT, the reward stage, DPO and KTO share."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from data_utils.phases.dedup_schedule import DedupSchedule
from data_utils.phases.splits import Phase
from training.checkpoint.identity import lora_revision, resumed_identity, with_earlier_values, with_former_defaults
from training.config.commands import RewardConfig
from training.config.data import LabelSettings
from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.engine.weights import Finer
from training.errors import UserError
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.objectives.preference import AnswerObjective
from training.reporting.suspects import write_suspects
from training.trainer.data.history import History
from training.trainer.data.phase_data import open_corpus
from training.trainer.default_rates import with_default_rate
from training.trainer.loop import Metrics, StepPlan
from training.trainer.memory.budget import length_that_fits
from training.trainer.memory.estimate import RunPlan
from training.trainer.memory.plans import largest_pass, run_plan
from training.trainer.ordering.batches import reordered
from training.trainer.ordering.rows import RowOrder
from training.trainer.reference_cache import Batch, reference_log_probs
from training.trainer.stage_run import StageRun
from training.trainer.step import Objective, Observer, measure, optimizer_step, unobserved
from training.trainer.trainee import Trainee

DEFAULT_EVAL_ROWS = 1024
Row = dict[str, Any]
_BATCH = "--per_device_train_batch_size x --gradient_accumulation_steps"


def batch_products(config: SupervisedSettings) -> dict[str, int]:
    """One replica's rows in a step, by the flags that give them."""
    return {_BATCH: config.per_device_train_batch_size * config.gradient_accumulation_steps}


class SupervisedStage:
    """Constructing one makes every check that needs no weights, then joins the other ranks."""

    def __init__(
        self, config: SupervisedSettings, phase: Phase, batch_replicas: int | None, label: str | None = None
    ) -> None:
        label = label or phase.label
        corpus = open_corpus(config, phase)
        config = with_former_defaults(config)
        folder = RunFolder(config)
        resumed = resumed_identity(config, folder)
        config = with_earlier_values(config, resumed.get("settings", {}))
        self.source = source = ModelSource.of(config, "model_name_or_path")
        self.config = config = with_default_rate(config, "learning_rate", source)
        self.revision = lora_revision(config, folder)
        # The two flags choose how whole batches are ordered, and a run that release 0.1.0 began goes on with those.
        is_by_batches = config.d3_estimator or config.d3_solver or self.revision == 1
        self._schedules_rows = config.data_order == "d3" and not is_by_batches
        self._orders_batches = config.data_order != "random" and not self._schedules_rows
        if config.d3_target and not self._schedules_rows:
            raise UserError(
                "Release 0.1.0 began this run, and had no --d3_target. Give --overwrite in place of --resume."
            )
        for name in ("pipeline_parallel_size", "sequence_parallel_size"):
            if getattr(config, name) > 1 and self._orders_batches:
                raise UserError(
                    f"--{name} does not combine with an order of whole batches, which each rank probes alone. "
                    "Use --data_order d3 without --d3_estimator and --d3_solver."
                )
        self.row_order: RowOrder | None = None
        self._trainee = Trainee(config, revision=self.revision)
        self.chat_format = source.chat_format(config)
        history = History([source.name], config, corpus)
        rows_within = history.rows_for(label, phase, self.chat_format, resumed)
        self.data = rows_within(config.max_seq_len or source.context)

        def one_row(length: int) -> RunPlan:
            return replace(self._memory, pass_tokens=length * (1 if phase is Phase.SFT or corpus.unpaired else 2))

        if not (config.max_seq_len or resumed) and (fitting := length_that_fits(config, self.data.longest, one_row)):
            config = replace(config, max_seq_len=fitting)  # so that --resume keeps it on any machine
            self.data = rows_within(fitting)
        self.max_length = self.data.train.report.max_length
        self.data.describe(command=label)
        source.check_length(self.data.longest, "--max_seq_len")
        self.target_rows: list[Row] = self.data.target.rows if self.data.target else []
        self.eval_rows = self.data.eval_rows(config, DEFAULT_EVAL_ROWS)
        seen = history.seen_after(self.data)
        models = [(source, self._trainee.engine)]
        products = batch_products(config)
        self.run = StageRun(label, config, folder, models, self.data.fingerprints, products, batch_replicas, seen)
        is_scheduled = isinstance(config, LabelSettings) and config.dedup_schedule
        schedule = DedupSchedule(self.data.train.standings(), config.seed) if is_scheduled else None
        self.plan = StepPlan.of(len(self.data.train), self.run.batches.sizes[_BATCH], config, schedule)
        if self.target_rows and self.plan.batch_size == 1 and not isinstance(config, RewardConfig):
            raise UserError("--d3_target cannot move a step's only row. Raise --gradient_accumulation_steps.")
        if not self.run.finished and schedule is None:
            self.data.describe_use(self.plan.steps * self.plan.batch_size)

    @cached_property
    def _memory(self) -> RunPlan:
        config = self.config
        probes = config.data_order if config.d3_target or self._orders_batches else None
        plan = run_plan(config, [self._trainee.plan(self.source)])
        return replace(plan, probes=probes, orders_batches=self._orders_batches)

    def load(self, name: str, longest: int | None = None, added_tokens: int = 0) -> TrainedModel[Any]:
        """The model with its starting weights. Only `run.running` puts a checkpoint's in their place.

        `longest` is for a stage that gives it longer sequences than its rows, and `added_tokens` for more in each row.
        """
        run = self.run
        size = self.config.per_device_train_batch_size
        row_tokens = self.data.train.row_tokens() + added_tokens
        tokens = largest_pass(
            row_tokens, self.plan, size, run.ranks.replicas, run.tokens_per_pass, run.ranks.pipeline_size
        )
        if target := self.data.target:  # any rank may take any of its rows, so the longest may share a pass
            longest_first = [target.row_tokens.argsort()[::-1][:size].tolist()]
            tokens = max(tokens, largest_pass(target.row_tokens, longest_first, size, 1, run.tokens_per_pass))
        memory = replace(self._memory, pass_tokens=tokens)
        placement = run.placement(memory, longest or self.data.longest, "--per_device_train_batch_size")
        self._pass_tokens = tokens
        return self._trainee.load(name, self.source, self.chat_format, placement, self.plan.steps)

    def reference_log_probs(
        self,
        model: TrainedModel[Any],
        objective: AnswerObjective,
        row_at: Callable[[int], Row],
        is_trained: bool = True,
    ) -> Tensor:
        """[training rows + held-out rows, sides], and NaN for a row that no step takes.

        `row_at` counts in that order. `is_trained` is false if a step only measures these rows.
        """
        count = len(self.data.train)
        held_out = list(range(count, count + len(self.eval_rows)))
        used = sorted({index for rows in self.plan for index in rows}) + held_out
        places = {index: place for place, index in enumerate(used)}
        batches = [Batch([places[index] for index in rows], is_trained) for rows in self.plan]
        if held_out:
            batches.append(Batch([places[index] for index in held_out], is_trained=False))
        values = torch.full((count + len(held_out), len(objective.sides)), torch.nan)
        values[used] = reference_log_probs(
            batches, lambda place: row_at(used[place]), objective, model, self.source, self.config, self.max_length
        )
        return values

    def row_at(self, index: int) -> Row:
        """The training rows come first, and then those that are evaluated."""
        train = self.data.train
        return train[index] if index < len(train) else self.eval_rows[index - len(train)]

    def fit(
        self,
        model: TrainedModel[Any],
        objective: Objective[Row],
        evaluate: Callable[[], Metrics] | None = None,
        row_at: Callable[[int], Row] | None = None,
        take_step: Callable[[list[Row], Observer], Metrics] | None = None,
    ) -> dict[str, Any]:
        """Take the steps that are left, and return the summary. `take_step` stands in for the plain optimizer step."""
        size = self.config.per_device_train_batch_size

        def rows_of(indexes: list[int]) -> list[Row]:
            return list(map(row_at or self.row_at, indexes))

        def step_on(rows: list[Row], observer: Observer = unobserved) -> Metrics:
            learning_rate = model.learning_rate
            means = take_step(rows, observer) if take_step else optimizer_step(model, objective, rows, size, observer)
            return {"tokens": sum(map(objective.tokens, rows)), **means, "learning_rate": learning_rate}

        def train(step: int, indexes: list[int]) -> Metrics:
            rows = rows_of(indexes)
            return self.row_order.step(rows, step_on) if self.row_order else step_on(rows)

        run = self.run
        upcoming: Iterable[list[int]] = itertools.islice(self.plan, run.steps_done, None)
        if self._schedules_rows:
            inputs = (self.plan, rows_of, self.target_rows, model, objective, self.config, self._pass_tokens)
            upcoming = self.row_order = RowOrder(*inputs)
            run.checkpoints.include("d3_rows", self.row_order)
        elif self.config.data_order != "random":
            upcoming = reordered(self.plan, rows_of, model, objective, self.config, run)
        evaluation = (evaluate or partial(self.evaluate, model, objective)) if self.eval_rows else None
        interval = self.config.eval_interval
        summary = run.run_steps(self.plan.steps, upcoming, train, evaluation, self.data.counts(), interval)
        if self.row_order:
            conflict, deferred = self.row_order.finish()
            run.on_main(lambda: write_suspects(run.folder, self.data.train, self.chat_format, conflict, deferred))
        return summary | {"eval_rows": len(self.eval_rows)}

    def evaluate(self, model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row] = ()) -> Metrics:
        """The objective's means on `rows`, which are the held-out ones by default."""
        means = measure(model, objective, rows or self.eval_rows, self.config.per_device_eval_batch_size)
        return {f"eval_{name}": mean for name, mean in means.items()}

    def finish(self, model: TrainedModel[Any], summary: dict[str, Any], values: Finer | None = None) -> None:
        """Save the model, with `values` in place of its trained weights, and complete the folder."""
        self.run.save(model, self.source, self.chat_format, values=values)
        self.run.finish(summary)
