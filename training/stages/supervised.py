"""The wiring that SFT and the reward stage share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from data_utils.dedup_schedule import DedupSchedule
from data_utils.splits import Phase
from training.config.groups import LabelSettings, SupervisedSettings
from training.engine.ds_config import read_zero_config
from training.engine.runtime import choose_dtype, start_ranks
from training.engine.trained_model import Model, TrainedModel
from training.loop import Metrics, StepPlan, run_steps
from training.models.loading import ModelSource
from training.ordering import reordered
from training.reporting.run_folder import RunFolder
from training.stages.finishing import save_and_finish
from training.stages.phase_data import load_phase, open_corpus
from training.step import Objective, optimizer_step

DEFAULT_EVAL_ROWS = 1024
Row = dict[str, Any]


class SupervisedStage:
    """Constructing one makes every check that needs no weights, then joins the other ranks."""

    def __init__(self, config: SupervisedSettings, phase: Phase) -> None:
        self._config, self._label = config, phase.label
        corpus = open_corpus(config, phase)
        self.folder = RunFolder(config, inputs=[config.model_name_or_path])
        self._zero = read_zero_config(config.zero_stage, config.ds_config_dir)
        self.source = ModelSource(config.model_name_or_path, "--model_name_or_path", config.allow_pickle)
        self._chat_format = self.source.chat_format(config.prompt_format)
        self.data = load_phase(config, corpus, phase, self._chat_format, config.max_seq_len)
        self.source.check_length(self.data.longest, "--max_seq_len")
        self.eval_rows = self.data.eval_rows(config, DEFAULT_EVAL_ROWS)
        self.ranks = start_ranks()
        self.dtype = choose_dtype(config.dtype, self.ranks.device)
        global_batch = config.per_device_train_batch_size * config.gradient_accumulation_steps * self.ranks.size
        is_scheduled = isinstance(config, LabelSettings) and config.dedup_schedule
        schedule = DedupSchedule(self.data.train.standings(), config.seed) if is_scheduled else None
        self._plan = StepPlan.of(len(self.data.train), global_batch, config, schedule)

    @contextmanager
    def training(self, name: str, model: Model) -> Iterator[TrainedModel[Model]]:
        trained = TrainedModel(
            name,
            model,
            self.ranks,
            self._config,
            self._zero,
            learning_rate=self._config.learning_rate,
            weight_decay=self._config.weight_decay,
            total_steps=self._plan.steps,
        )
        with closing(trained), self.folder.running():
            yield trained

    def fit(
        self, model: TrainedModel[Any], objective: Objective[Row], evaluate: Callable[[], Metrics]
    ) -> dict[str, Any]:
        def rows_of(indexes: list[int]) -> list[Row]:
            return [self.data.train[index] for index in indexes]

        def train(step: int, indexes: list[int]) -> Metrics:
            rows = rows_of(indexes)
            learning_rate = model.learning_rate
            means = optimizer_step(model, objective, rows, self._config.per_device_train_batch_size)
            return {**means, "tokens": sum(map(objective.tokens, rows)), "learning_rate": learning_rate}

        evaluation = evaluate if self.eval_rows else None
        steps: Iterable[list[int]] = self._plan
        if self._config.data_order != "random":
            steps = reordered(steps, rows_of, model, objective, self._config, self.folder)
        summary = run_steps(
            self._label, self._plan, train, evaluation, self._config.eval_interval, self.folder, self.ranks, steps
        )
        return summary | {"data": self.data.counts(), "eval_rows": len(self.eval_rows)}

    def finish(self, model: TrainedModel[Any], summary: dict[str, Any]) -> None:
        save_and_finish(self.folder, {"": (model, self._chat_format)}, summary)
