"""The wiring that SFT, the reward stage and DPO share."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from data_utils.phases.dedup_schedule import DedupSchedule
from data_utils.phases.splits import Phase
from training.checkpoint.identity import resumed_identity, with_earlier_values
from training.config.data import LabelSettings
from training.config.roles import Role
from training.config.run import SupervisedSettings
from training.engine.ds_config import engine_config
from training.engine.trained_model import TrainedModel
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.models.passes import tokens_per_pass
from training.trainer.data.history import History
from training.trainer.data.lengths import length_that_fits
from training.trainer.data.phase_data import PhaseData, load_phase, open_corpus, phase_request
from training.trainer.loop import Metrics, StepPlan
from training.trainer.memory.estimate import ModelPlan
from training.trainer.memory.plans import largest_pass, model_plan
from training.trainer.ordering import reordered
from training.trainer.stage_run import StageRun
from training.trainer.step import Objective, measure, optimizer_step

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
        self._config = config
        self._is_scalar = label == Phase.REWARD.label
        self._role = Role.of(config)
        corpus = open_corpus(config, phase)
        folder = RunFolder(config, inputs=[config.model_name_or_path])
        resumed = resumed_identity(config, folder)
        config = with_earlier_values(config, resumed.get("settings", {}))
        self._engine_config = engine_config(config, self._role)
        self.source = source = ModelSource(config.model_name_or_path, "--model_name_or_path", config.allow_pickle)
        self.chat_format = source.chat_format(config.prompt_format)
        history = History([source.name], config, corpus)
        split = history.split_for(label, phase)

        def rows_within(limit: int) -> PhaseData:
            request = phase_request(config, phase, split, limit)
            return load_phase(corpus, request, self.chat_format, history.seen.hashes, resumed)

        self.data = rows_within(config.max_seq_len or source.context)
        self._probes = None if config.data_order == "random" else config.data_order

        def one_row(length: int) -> dict[str, Any]:
            return {"pass_tokens": length * (1 if phase is Phase.SFT else 2), "probes": self._probes}

        if not (config.max_seq_len or resumed) and (
            fitting := length_that_fits(config, self.data.longest, self._model_plans, one_row)
        ):
            config = replace(config, max_seq_len=fitting)  # so that --resume keeps it on any machine
            self.data = rows_within(fitting)
        self.max_length = self.data.train.report.max_length
        self.data.describe()
        source.check_length(self.data.longest, "--max_seq_len")
        self.eval_rows = self.data.eval_rows(config, DEFAULT_EVAL_ROWS)
        seen = self.data.seen_after(history.seen, corpus)
        models = [(source, self._engine_config)]
        products = batch_products(config)
        self.run = StageRun(label, config, folder, models, self.data.fingerprints, products, batch_replicas, seen)
        is_scheduled = isinstance(config, LabelSettings) and config.dedup_schedule
        schedule = DedupSchedule(self.data.train.standings(), config.seed) if is_scheduled else None
        self._plan = StepPlan.of(len(self.data.train), self.run.batches.sizes[_BATCH], config, schedule)
        if not self.run.finished and schedule is None:
            self.data.describe_use(self._plan.steps * self._plan.batch_size)

    def _model_plans(self) -> list[ModelPlan]:
        return [model_plan(self.source.outline(self._is_scalar), self._is_scalar, self._role, self._engine_config)]

    def used_rows(self) -> list[int]:
        """The indexes of the training rows that some step takes."""
        return sorted({index for rows in self._plan for index in rows})

    @contextmanager
    def training(
        self, name: str, before_resuming: Callable[[TrainedModel[Any]], None] | None = None
    ) -> Iterator[TrainedModel[Any]]:
        """`before_resuming` gets the model with its starting weights, whether or not the run resumes."""
        config = self._config
        source = self.source
        run = self.run
        batch_size = config.per_device_train_batch_size
        limit = tokens_per_pass(source.config, run.ranks.device, self._engine_config.communicates_each_pass)
        placement = run.placement(
            self._model_plans(),
            self.data.longest,
            "--per_device_train_batch_size",
            pass_tokens=largest_pass(self.data.train.row_tokens(), self._plan, batch_size, run.ranks.replicas, limit),
            probes=self._probes,
        )
        load: Any = partial(source.load_scalar_model, trained=False) if self._is_scalar else source.load_language_model
        load = partial(load, run.dtype, dropout=self._role.dropout)
        weights = placement.trainable(load, source.name, self._role, self._engine_config)
        trained = TrainedModel(name, weights, run.ranks, config, self._role, self._engine_config, self._plan.steps)
        if before_resuming:
            before_resuming(trained)
        with run.running({"model": trained}):
            yield trained

    def fit(
        self,
        model: TrainedModel[Any],
        objective: Objective[Row],
        evaluate: Callable[[], Metrics] | None = None,
        row_at: Callable[[int], Row] | None = None,
    ) -> dict[str, Any]:
        """Take the steps that are left, and return the summary."""

        def rows_of(indexes: list[int]) -> list[Row]:
            return [row_at(index) if row_at else self.data.train[index] for index in indexes]

        def train(step: int, indexes: list[int]) -> Metrics:
            rows = rows_of(indexes)
            learning_rate = model.learning_rate
            means = optimizer_step(model, objective, rows, self._config.per_device_train_batch_size)
            return {**means, "tokens": sum(map(objective.tokens, rows)), "learning_rate": learning_rate}

        run = self.run
        upcoming: Iterable[list[int]] = itertools.islice(self._plan, run.steps_done, None)
        if self._config.data_order != "random":
            upcoming = reordered(self._plan, rows_of, model, objective, self._config, run.folder, run.checkpoints)
        evaluation = (evaluate or partial(self.evaluate, model, objective)) if self.eval_rows else None
        interval = self._config.eval_interval
        summary = run.run_steps(self._plan.steps, upcoming, train, evaluation, self.data.counts(), interval)
        return summary | {"eval_rows": len(self.eval_rows)}

    def evaluate(self, model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row] = ()) -> Metrics:
        """The objective's means on `rows`, which are the held-out ones by default."""
        means = measure(model, objective, rows or self.eval_rows, self._config.per_device_eval_batch_size)
        return {f"eval_{name}": mean for name, mean in means.items()}

    def finish(self, model: TrainedModel[Any], summary: dict[str, Any]) -> None:
        """Save the model and complete the folder."""
        self.run.save(model, self.source, self.chat_format)
        self.run.finish(summary)
