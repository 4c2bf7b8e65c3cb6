"""The typed config of each command that trains, or prepares for it. A config's docstring is its help."""

from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from training.algorithms.tables import PREFERENCE_LOSSES
from training.config.data import DataSettings, LabelSettings, PromptSettings, SequenceSettings, is_example
from training.config.fields import Default, Settings, Values, no_effect, setting
from training.config.layouts import check_layout
from training.config.ppo import PPOSettings
from training.config.rewards import RewardModelSettings
from training.config.roles import ModelSettings, Role, check_roles
from training.config.run import DEFAULT_OUTPUT, RunSettings, SupervisedSettings
from training.errors import UserError

_OFFLINE_RATE = Default(1e-6)


@dataclass(kw_only=True)
class _OneModel(SupervisedSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        check_roles(self, [Role.of(self)])
        check_layout(self, [Role.of(self)])


@dataclass(kw_only=True)
class SFTConfig(LabelSettings, _OneModel):
    """Stage 1: supervised fine-tuning on the chosen answers."""

    output_dir: str = setting(f"{DEFAULT_OUTPUT}/sft", "where the results go")


@dataclass(kw_only=True)
class RewardLossSettings(Settings):
    """What the reward model learns beside its pairs' order."""

    reward_loss: Literal["robust", "pairwise"] = setting(
        "robust", "the reward model's loss; pairwise is the plain one, on the pairs' stop tokens alone"
    )
    negative_weight: float = setting(
        Default(1.0), "weight of its loss on worthless answers made from the pairs; 0 makes none", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_loss == "pairwise":
            if self.negative_weight and not isinstance(self.negative_weight, Default):
                raise UserError("--negative_weight has no effect with --reward_loss pairwise. Leave one of them out.")
            self.negative_weight = 0.0


@dataclass(kw_only=True)
class RewardConfig(RewardLossSettings, _OneModel):
    """Stage 2: a reward model from the chosen and rejected answers."""

    model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "Hub name or folder of the model to start from")
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/reward", "where the results go")
    learning_rate: float | None = setting(
        None, "peak learning rate (default: from the model's weights and width)", at_least=0
    )


@dataclass(kw_only=True)
class DPOConfig(_OneModel):
    """Direct preference optimisation on the chosen and rejected answers, in place of stages 2 and 3."""

    model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "the model to start from, and its reference")
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/dpo", "where the results go")
    loss_type: str = setting("sigmoid", "the loss; simpo and orpo have no reference", choices=PREFERENCE_LOSSES)
    learning_rate: float = setting(_OFFLINE_RATE, "peak learning rate; 8e-06 for orpo", at_least=0)
    beta: float = setting(
        Default(0.1),
        "how closely the model is held to its reference; for simpo the rewards' scale, and 2; "
        "for orpo the odds ratio's weight",
        above=0,
    )
    simpo_gamma: float | None = setting(None, "the margin that simpo asks of a pair (default: 0.5)", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        loss = PREFERENCE_LOSSES[self.loss_type]
        if isinstance(self.beta, Default):
            self.beta = loss.beta
        if self.learning_rate is _OFFLINE_RATE:
            self.learning_rate = Default(loss.learning_rate)
        if self.simpo_gamma is None:
            self.simpo_gamma = loss.gamma
        elif loss.gamma is None:
            raise no_effect("simpo_gamma", "--loss_type simpo")


@dataclass(kw_only=True)
class KTOConfig(_OneModel):
    """Kahneman-Tversky optimisation on answers that are labelled good or bad, in place of stages 2 and 3."""

    model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "the model to start from, and its reference")
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/kto", "where the results go")
    learning_rate: float = setting(_OFFLINE_RATE, "peak learning rate", at_least=0)
    beta: float = setting(0.1, "how closely the model is held to its reference", above=0)
    desirable_weight: float | None = setting(
        None, "of the loss on a good answer (default: 1; with neither weight given, what balances the labels)", above=0
    )
    undesirable_weight: float | None = setting(None, "the same for a bad answer", above=0)


@dataclass(kw_only=True)
class PPOConfig(RewardModelSettings, PPOSettings, RunSettings):
    """Stage 3: PPO, GRPO or RLOO against a reward model, reward functions or both."""

    command: ClassVar[str] = "ppo"

    actor_model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "the policy to start from, and its reference")
    critic_model_name_or_path: str | None = setting(
        None,
        f"the reward model, and the critic's start (default: {DEFAULT_OUTPUT}/reward; "
        "with another reward, the critic starts from the actor)",
    )
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/ppo", "where the results go")
    per_device_generation_batch_size: int = setting(16, "prompts decoded at once on each rank", at_least=1)
    per_device_training_batch_size: int = setting(16, "prompts per forward pass on each rank", at_least=1)
    actor_zero_stage: int = setting(0, "the actor's ZeRO stage", at_least=0, at_most=3)
    critic_zero_stage: int = setting(0, "the critic's ZeRO stage", at_least=0, at_most=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        models = self.critic_model_name_or_path or self.reward_model_name_or_path
        if not (models or self.reward_function or self.environment):
            self._take_default_reward()
        critic_is_reward = self.reward_model_weight and not self.reward_model_name_or_path
        if self.critic_model_name_or_path and not (self.has_critic or critic_is_reward):
            raise UserError(
                f"--advantage {self.advantage} has no critic, and the reward is another, so the model "
                f"{self.critic_model_name_or_path} would go unused. Run `d3rlhf {self.command}` without "
                "--critic_model_name_or_path."
            )
        for name, unset in (("reward_model_weight", (0, 1)), ("offload_reward_model", (False,))):
            if getattr(self, name) not in unset and not self.has_reward_model:
                raise no_effect(name, "--reward_model_name_or_path")
        if self.target_kl is not None and self.kl_coef == 0:
            raise UserError("--target_kl adapts --kl_coef by factors, so --kl_coef must be above 0.")
        roles = [Role.of(self, prefix) for prefix in ("actor_", "critic_")[: 1 + self.has_critic]]
        check_roles(self, roles)
        check_layout(self, roles)
        if not self.has_critic and self.critic_zero_stage == 3 and self.tensor_parallel_size > 1:
            raise UserError("--tensor_parallel_size and ZeRO-3 both split the reward model. Lower --critic_zero_stage.")
        if self.unpin_actor_parameters and self.actor_zero_stage != 3:
            raise no_effect("unpin_actor_parameters", "--actor_zero_stage 3")
        if self.offload_reward_model and self.load_in_4bit:
            raise UserError("Weights in four bits stay on the device. Leave --offload_reward_model out.")
        if self.offload_reference_model and self.actor_is_own_reference:
            raise UserError(
                "With --only_optimize_lora the actor is its own reference. Leave --offload_reference_model out."
            )

    def _take_default_reward(self) -> None:
        self.critic_model_name_or_path = f"{DEFAULT_OUTPUT}/reward"

    @property
    def has_reference(self) -> bool:
        """Even without a penalty, to show how far the policy has moved."""
        return True

    @property
    def actor_is_own_reference(self) -> bool:
        """With its adapters switched off, so that no second copy is loaded."""
        return bool(self.actor_lora_dim and self.only_optimize_lora)

    @property
    def has_reward_model(self) -> bool:
        return bool(self.reward_model_weight and (self.reward_model_name_or_path or self.critic_model_name_or_path))


@dataclass(kw_only=True)
class TrainConfig(PPOSettings, RewardLossSettings, LabelSettings, SupervisedSettings):
    """All three stages, into the folders sft, reward and ppo of --output_dir."""

    learning_rate: float | None = setting(
        None, "peak learning rate of SFT and the reward model (default: each stage's own)", at_least=0
    )
    sft_learning_rate: float | None = setting(None, "SFT's learning rate (default: --learning_rate)", at_least=0)
    reward_learning_rate: float | None = setting(None, "the reward model's (default: --learning_rate)", at_least=0)
    sft_max_steps: int | None = setting(None, "SFT's step limit (default: --max_steps)", at_least=1)
    reward_max_steps: int | None = setting(None, "the reward model's (default: --max_steps)", at_least=1)
    ppo_max_steps: int | None = setting(None, "PPO's limit of pool fills (default: --max_steps)", at_least=1)
    per_device_generation_batch_size: int | None = setting(
        None, "prompts decoded at once on each rank (default: --per_device_train_batch_size)", at_least=1
    )
    per_device_training_batch_size: int | None = setting(
        None, "prompts per PPO forward pass on each rank (default: --per_device_train_batch_size)", at_least=1
    )
    actor_zero_stage: int | None = setting(None, "the actor's (default: --zero_stage)", at_least=0, at_most=3)
    critic_zero_stage: int | None = setting(None, "the critic's (default: --zero_stage)", at_least=0, at_most=3)
    allow_weak_reward_model: bool = setting(
        False, "go on to PPO even if the reward model is no better than chance or length", needs="reward_model_weight"
    )


@dataclass(kw_only=True)
class PrepareConfig(LabelSettings, PromptSettings, SequenceSettings, DataSettings):
    """Build the phase caches and show what each phase gets."""

    show_rows: int = setting(2, "rows to show of each phase, with the trained tokens marked", at_least=0)
    list_caches: bool = setting(False, "only list the caches in --data_output_path")
    clear_caches: bool = setting(False, "only remove them all")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.list_caches and self.clear_caches:
            raise UserError("Give --list_caches or --clear_caches, not both.")
        if self.clear_caches and not is_example(self.data_path):
            raise UserError("--clear_caches removes the caches of all data, so it takes no --data_path.")


@dataclass(kw_only=True)
class InitConfig(Settings):
    """Write train.py, launch/ and ds_configs/ into a folder."""

    folder: str = setting(MISSING, "where to")
    overwrite: bool = setting(False, "replace files that were edited")


class StageConfigs(NamedTuple):
    sft: SFTConfig
    reward: RewardConfig
    ppo: PPOConfig


def stage_configs(config: TrainConfig) -> StageConfigs:
    """Each stage takes the settings that it shares with `config`; `<stage>_<name>` goes before `<name>`."""
    folders = {stage: str(Path(config.output_dir, stage)) for stage in ("sft", "reward", "ppo")}

    def values_for(kind: type[Settings], stage: str) -> Values:
        values = {}
        for declared in fields(kind):
            for name in (declared.name, f"{stage}_{declared.name}"):
                if (value := getattr(config, name, None)) is not None:
                    values[declared.name] = value
        return values | {"output_dir": folders[stage]}

    sft = values_for(SFTConfig, "sft")
    reward = values_for(RewardConfig, "reward")
    reward["model_name_or_path"] = folders["sft"]
    ppo = values_for(PPOConfig, "ppo")
    del ppo["sequence_parallel_size"]  # its episodes are shared out over all ranks
    ppo |= {"actor_model_name_or_path": folders["sft"], "critic_model_name_or_path": folders["reward"]}
    for name in ("per_device_generation_batch_size", "per_device_training_batch_size"):
        ppo.setdefault(name, config.per_device_train_batch_size)
    for prefix in ("actor_", "critic_"):
        has_no_lora = ppo.get(f"{prefix}lora_dim") == 0
        is_trained = prefix == "actor_" or config.has_critic
        for name in (declared.name for declared in fields(ModelSettings)) if is_trained else ["zero_stage"]:
            if ppo.get(prefix + name, False) is False and not (has_no_lora and name.startswith("lora_")):
                ppo[prefix + name] = getattr(config, name)
    # A flag that some stage can use is kept from the stages that would refuse it.
    stages = (sft, reward, ppo)
    for flag, needed in (("only_optimize_lora", "lora_dim"), ("lora_alpha", "lora_dim"), ("offload", "zero_stage")):
        idle = [values for values in stages if not any(values[name] for name in values if name.endswith(needed))]
        for values in idle if len(idle) < len(stages) else ():
            values.pop(flag, None)
    if config.lora_learning_rate is not None and config.sft_learning_rate is None and config.only_optimize_lora:
        sft["learning_rate"] = Default(
            sft.get("learning_rate", SFTConfig.learning_rate) or 0
        )  # it is for the reward's head
    sft["save_adapter_only"] = reward["save_adapter_only"] = False  # unless in four bits, they keep merged models
    return StageConfigs(SFTConfig(**sft), RewardConfig(**reward), PPOConfig(**ppo))
