"""One typed config per command."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from training.config.fields import Settings, setting
from training.config.groups import (
    DEFAULT_OUTPUT,
    DataSettings,
    LabelSettings,
    PPOSettings,
    PromptSettings,
    RunSettings,
    SequenceSettings,
    SplitSettings,
    SupervisedSettings,
)
from training.errors import UserError

Config = TypeVar("Config", bound=Settings)


@dataclass(kw_only=True)
class SFTConfig(LabelSettings, SupervisedSettings):
    """Stage 1: supervised fine-tuning on the chosen answers."""

    output_dir: str = setting(f"{DEFAULT_OUTPUT}/sft", "where the results go")


@dataclass(kw_only=True)
class RewardConfig(SupervisedSettings):
    """Stage 2: a reward model from the chosen and rejected answers."""

    model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "Hub name or folder of the model to start from")
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/reward", "where the results go")


@dataclass(kw_only=True)
class PPOConfig(PPOSettings, RunSettings):
    """Stage 3: PPO against the reward model."""

    actor_model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "the policy to start from, and its reference")
    critic_model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/reward", "the reward model, and the critic's start")
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/ppo", "where the results go")
    per_device_generation_batch_size: int = setting(16, "answers decoded at once on each rank", at_least=1)
    per_device_training_batch_size: int = setting(16, "answers per forward pass on each rank", at_least=1)
    actor_zero_stage: int = setting(0, "the actor's ZeRO stage", at_least=0, at_most=3)
    critic_zero_stage: int = setting(0, "the critic's ZeRO stage", at_least=0, at_most=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_kl is not None and self.kl_coef == 0:
            raise UserError("--target_kl adapts --kl_coef by factors, so --kl_coef must be above 0.")


@dataclass(kw_only=True)
class AllPhases(PromptSettings, SequenceSettings):
    def length_limit(self, phase: int) -> int:
        return self.max_prompt_seq_len if phase == 3 else self.max_seq_len


@dataclass(kw_only=True)
class TrainConfig(PPOSettings, AllPhases, LabelSettings, SupervisedSettings):
    """All three stages, into the folders sft, reward and ppo of --output_dir."""

    sft_learning_rate: float | None = setting(None, "SFT's learning rate (default: --learning_rate)", at_least=0)
    reward_learning_rate: float | None = setting(None, "the reward model's (default: --learning_rate)", at_least=0)
    sft_max_steps: int | None = setting(None, "SFT's step limit (default: --max_steps)", at_least=1)
    reward_max_steps: int | None = setting(None, "the reward model's (default: --max_steps)", at_least=1)
    ppo_max_steps: int | None = setting(None, "PPO's limit of pool fills (default: --max_steps)", at_least=1)
    per_device_generation_batch_size: int | None = setting(
        None, "answers decoded at once on each rank (default: --per_device_train_batch_size)", at_least=1
    )
    per_device_training_batch_size: int | None = setting(
        None, "answers per PPO forward pass on each rank (default: --per_device_train_batch_size)", at_least=1
    )
    actor_zero_stage: int | None = setting(None, "the actor's (default: --zero_stage)", at_least=0, at_most=3)
    critic_zero_stage: int | None = setting(None, "the critic's (default: --zero_stage)", at_least=0, at_most=3)


@dataclass(kw_only=True)
class PrepareConfig(LabelSettings, AllPhases, DataSettings):
    """Build the phase caches and show what each phase gets."""

    show_rows: int = setting(2, "rows to show of each phase, with the trained tokens marked", at_least=0)
    list_caches: bool = setting(False, "only list the caches in --data_output_path")
    clear_caches: bool = setting(False, "only remove them all")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.list_caches and self.clear_caches:
            raise UserError("Give --list_caches or --clear_caches, not both.")
        if self.clear_caches and self.data_path != SplitSettings().data_path:
            raise UserError("--clear_caches removes the caches of all data, so it takes no --data_path.")


def stage_configs(config: TrainConfig) -> tuple[SFTConfig, RewardConfig, PPOConfig]:
    """Each stage takes the settings that it shares with `config`; `<stage>_<name>` goes before `<name>`."""
    folders = {stage: str(Path(config.output_dir, stage)) for stage in ("sft", "reward", "ppo")}

    def derive(kind: type[Config], stage: str, fallbacks: dict[str, Any], **fixed: str) -> Config:
        values = dict(fallbacks)
        for declared in fields(kind):
            for name in (declared.name, f"{stage}_{declared.name}"):
                if (value := getattr(config, name, None)) is not None:
                    values[declared.name] = value
        return kind(**{**values, **fixed, "output_dir": folders[stage]})

    ppo_fallbacks = {
        "per_device_generation_batch_size": config.per_device_train_batch_size,
        "per_device_training_batch_size": config.per_device_train_batch_size,
        "actor_zero_stage": config.zero_stage,
        "critic_zero_stage": config.zero_stage,
    }
    ppo_models = {"actor_model_name_or_path": folders["sft"], "critic_model_name_or_path": folders["reward"]}
    return (
        derive(SFTConfig, "sft", {}),
        derive(RewardConfig, "reward", {}, model_name_or_path=folders["sft"]),
        derive(PPOConfig, "ppo", ppo_fallbacks, **ppo_models),
    )
