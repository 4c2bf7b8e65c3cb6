"""From a stage's flags to one of the models that it trains."""

import logging
from functools import partial
from typing import Any

import torch

from data_utils.tokenization.chat_format import ChatFormat
from training.config.commands import RewardConfig
from training.config.fields import Default
from training.config.roles import LORA_REVISION, Role
from training.config.run import RunSettings
from training.engine.ds_config import engine_config
from training.engine.placement import Placement
from training.engine.trained_model import TrainedModel
from training.errors import UserError
from training.models.loading import ModelSource
from training.models.lora.layers import describe
from training.trainer.memory.estimate import ModelPlan, Outline

logger = logging.getLogger(__name__)


class Trainee:
    """The model whose flags start with `prefix`, before it is loaded."""

    def __init__(self, config: RunSettings, prefix: str = "", revision: int = LORA_REVISION) -> None:
        self._config = config
        self._is_scalar = prefix == "critic_" or isinstance(config, RewardConfig)
        self.role = Role.of(config, prefix, revision)
        if revision > 1:
            self._refuse_idle_rate()
        self.engine = engine_config(config, self.role)

    def plan(self, source: ModelSource, frozen_copy: bool = False, offloaded: bool = False) -> ModelPlan:
        """`frozen_copy` is its reference or reward model, and `offloaded` says where that is kept."""
        lora = self.role.lora
        zero = self.engine.values["zero_optimization"]
        flag = f"--{self.role.prefix}lora_module_name"
        return ModelPlan(
            self.role.prefix,
            Outline.of(source.outline(self._is_scalar), self._is_scalar, lora.targets if lora else (), flag),
            self.engine.stage,
            offloads_optimizer=self.engine.offloads("optimizer"),
            offloads_weights=self.engine.offloads("param"),
            checkpointing=self.role.gradient_checkpointing,
            lora_rank=lora.rank if lora else 0,
            in_4bit=self._config.load_in_4bit,
            lora_alone=bool(lora and lora.alone),
            bucket=int(float(zero.get("reduce_bucket_size", 5e8))),  # DeepSpeed's defaults
            live_limit=int(float(zero.get("stage3_max_live_parameters", 1e9))),
            has_frozen_copy=frozen_copy,
            offloads_frozen_copy=frozen_copy and offloaded,
            stored_bytes=source.saved_dtype(torch.bfloat16).itemsize,
        )

    def load(
        self,
        name: str,
        source: ModelSource,
        chat_format: ChatFormat,
        placement: Placement,
        steps: int,
        unpinned: bool = False,
    ) -> TrainedModel[Any]:
        """With an optimizer for so many `steps`. A critic goes on with a trained head, if its source has one."""
        load: Any = source.load_language_model
        if self._is_scalar:
            load = partial(source.load_scalar_model, trained=self.role.prefix == "critic_" and source.score_count > 0)
        load = partial(load, placement.dtype, dropout=self.role.dropout)
        weights = placement.trainable(load, source.name, self.role, self.engine, chat_format, unpinned)
        trained = TrainedModel(name, weights, placement.ranks, self._config, self.role, self.engine, steps)
        self._say_what_trains(trained, source, chat_format)
        return trained

    def _refuse_idle_rate(self) -> None:
        lora = self.role.lora
        prefix = self.role.prefix
        rate = getattr(self._config, f"{prefix}learning_rate")
        if (
            lora
            and lora.alone
            and not (self._is_scalar or isinstance(rate, Default | None) or rate == lora.learning_rate)
        ):
            raise UserError(
                f"Only LoRA trains, at --{prefix}lora_learning_rate {lora.learning_rate:g}, so "
                f"--{prefix}learning_rate {rate:g} would have no effect. Give one of the two."
            )

    def _say_what_trains(self, trained: TrainedModel[Any], source: ModelSource, chat_format: ChatFormat) -> None:
        if not (lora := self.role.lora):
            if isinstance(getattr(self._config, f"{self.role.prefix}learning_rate"), Default):
                logger.info("    trains at a learning rate of %g", self.role.learning_rate)
            if source.adapter:
                flags = f"--{self.role.prefix}lora_dim with --only_optimize_lora or --load_in_4bit"
                logger.info("    the adapter is merged, and all weights train. %s would go on with LoRA", flags)
            return
        adapted, others = describe(trained.model, lora)
        logger.info("    trains %s at a learning rate of %g", adapted, lora.learning_rate)
        if (tokens := getattr(trained.model.head, "lora_tokens", None)) is not None:
            names = " ".join(chat_format.tokenizer.convert_ids_to_tokens(tokens.tolist()))
            logger.info("    and with it the embeddings of %s, as the model has not learnt its template", names)
        if others:
            logger.info("    and in full, at %g: %s", self.role.learning_rate, others)
        if not lora.alone:
            logger.info("    so there is no adapter to save. --only_optimize_lora freezes those, as PEFT does")
        else:
            logger.info("    the rest is frozen%s", ", with the blocks in 4 bits" * self._config.load_in_4bit)
            if source.adapter and not source.start_of(trained.model).update.factors:
                logger.warning(
                    "%s is more than plain LoRA, so the new adapter goes on it and not on its base. PEFT would "
                    "leave it out: serve what `d3rlhf export` makes.",
                    source.name,
                )
