"""`d3rlhf grpo`: PPO's loop without a critic, with the defaults that suit it and with TRL's names."""

from dataclasses import dataclass

from training.algorithms.tables import ADVANTAGE_ESTIMATORS
from training.config.commands import PPOConfig
from training.config.data import is_example
from training.config.fields import Default, also_spelled, setting
from training.config.ppo import FOR_THE_CRITIC, IN_TRL, DynamicSampling
from training.config.run import DEFAULT_OUTPUT, Schedule
from training.errors import UserError

_OF_THE_ONE_MODEL = (
    "model_name_or_path", "learning_rate", "weight_decay", "zero_stage", "gradient_checkpointing", "dropout",
    "lora_dim", "lora_module_name", "lora_learning_rate",
)  # fmt: skip


@also_spelled({name: f"actor_{name}" for name in _OF_THE_ONE_MODEL} | IN_TRL)
@dataclass(kw_only=True)
class GRPOConfig(PPOConfig):
    """Reinforcement learning without a critic, on checkable answers, tools or any other reward."""

    command = "grpo"
    unlisted = (*FOR_THE_CRITIC, "critic_lora_module_name", "critic_lora_learning_rate", "critic_model_name_or_path")

    actor_model_name_or_path: str = setting(f"{DEFAULT_OUTPUT}/sft", "the policy to start from")
    output_dir: str = setting(f"{DEFAULT_OUTPUT}/grpo", "where the results go")
    advantage: str = setting(
        "grpo",
        "how the answers to one prompt are compared",
        choices=[name for name, entry in ADVANTAGE_ESTIMATORS.items() if not entry.has_critic],
    )
    samples_per_prompt: int = setting(8, "answers to each prompt", at_least=2)
    dynamic_sampling: DynamicSampling = setting(
        "skip", "replace groups with equal rewards, and also skip the prompts that keep giving them"
    )
    kl_coef: float = setting(0.0, "weight of the KL penalty; at 0 no reference model is loaded", at_least=0)
    actor_learning_rate: float = setting(Default(3e-6), "peak learning rate", at_least=0)
    lr_scheduler_type: Schedule = setting("constant", "learning-rate schedule")
    per_device_generation_batch_size: int = setting(8, "prompts decoded at once on each rank", at_least=1)
    per_device_training_batch_size: int = setting(8, "prompts per forward pass on each rank", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload_reference_model and not self.has_reference:
            raise UserError("At --beta 0 there is no reference model. Leave --offload_reference_model out.")

    def _take_default_reward(self) -> None:
        if is_example(self.data_path):  # it has preferences, and no answers to check
            self.reward_model_name_or_path = f"{DEFAULT_OUTPUT}/reward"
        else:
            self.reward_function = ["math"]

    @property
    def has_reference(self) -> bool:
        return bool(self.kl_coef)
