"""From a stage's flags to one of the models that it trains."""

from functools import partial
from typing import Any

from training.config.commands import RewardConfig
from training.config.roles import Role
from training.config.run import RunSettings
from training.engine.ds_config import engine_config
from training.engine.placement import Placement
from training.engine.trained_model import TrainedModel
from training.models.loading import ModelSource
from training.trainer.memory.estimate import ModelPlan, Outline


class Trainee:
    """The model whose flags start with `prefix`, before it is loaded."""

    def __init__(self, config: RunSettings, prefix: str = "") -> None:
        self._config = config
        self._is_scalar = prefix == "critic_" or isinstance(config, RewardConfig)
        self.role = Role.of(config, prefix)
        self.engine = engine_config(config, self.role)

    def plan(self, source: ModelSource, frozen_copy: bool = False, offloaded: bool = False) -> ModelPlan:
        """`frozen_copy` is its reference or reward model, and `offloaded` says where that is kept."""
        lora = self.role.lora
        zero = self.engine.values["zero_optimization"]
        flag = f"--{self.role.prefix}lora_module_name"
        return ModelPlan(
            self.role.prefix,
            Outline.of(source.outline(self._is_scalar), self._is_scalar, lora.module_name if lora else None, flag),
            self.engine.stage,
            offloads_optimizer=self.engine.offloads("optimizer"),
            offloads_weights=self.engine.offloads("param"),
            checkpointing=self.role.gradient_checkpointing,
            lora_rank=lora.rank if lora else 0,
            lora_alone=bool(lora and lora.alone),
            bucket=int(float(zero.get("reduce_bucket_size", 5e8))),  # DeepSpeed's defaults
            live_limit=int(float(zero.get("stage3_max_live_parameters", 1e9))),
            has_frozen_copy=frozen_copy,
            offloads_frozen_copy=frozen_copy and offloaded,
        )

    def load(
        self, name: str, source: ModelSource, placement: Placement, steps: int, unpinned: bool = False
    ) -> TrainedModel[Any]:
        """With an optimizer for so many `steps`. A critic goes on with a trained head, if its source has one."""
        load: Any = source.load_language_model
        if self._is_scalar:
            load = partial(source.load_scalar_model, trained=self.role.prefix == "critic_" and source.score_count > 0)
        load = partial(load, placement.dtype, dropout=self.role.dropout)
        weights = placement.trainable(load, source.name, self.role, self.engine, unpinned)
        return TrainedModel(name, weights, placement.ranks, self._config, self.role, self.engine, steps)
