"""The settings of PPO, GRPO and RLOO."""

from dataclasses import dataclass
from typing import Literal

from training.algorithms.tables import ADVANTAGE_ESTIMATORS
from training.config.data import PromptSettings
from training.config.environments import EnvironmentSettings
from training.config.fields import Default, no_effect, setting
from training.config.policy_loss import PolicyLossSettings
from training.config.rewards import RewardSettings
from training.config.roles import ActorCriticSettings
from training.config.vllm import VLLMSettings
from training.errors import UserError

DynamicSampling = Literal["none", "replace", "skip"]
FOR_THE_CRITIC = (
    "critic_learning_rate", "critic_weight_decay", "critic_gradient_checkpointing", "critic_dropout",
    "critic_lora_dim", "critic_warmup_steps", "cliprange_value", "cliprange_reward", "gamma", "lam",
)  # fmt: skip
# TRL's names for some of them.
IN_TRL = {
    "num_generations": "samples_per_prompt",
    "num_iterations": "ppo_epochs",
    "beta": "kl_coef",
    "epsilon": "cliprange",
    "max_completion_length": "max_answer_seq_len",
    "max_prompt_length": "max_prompt_seq_len",
    "reward_funcs": "reward_function",
    "reward_weights": "reward_function_weights",
}
# Each setting's value when it is left out, and why.
_AGAINST_A_ROUNDED_COPY = {
    "enable_hybrid_engine": (False, "DeepSpeed decodes with the actor's own weights"),
    "load_in_4bit": (False, "a copy would be larger than the weights"),
    "tensor_parallel_size": (1, "the split layers are DeepSpeed's"),
    "unpin_actor_parameters": (False, "a copy would hold the whole actor"),
}


@dataclass(kw_only=True)
class RolloutSettings(VLLMSettings):
    rollout_dtype: Literal["auto", "bf16", "int8"] = setting(
        "auto", "the precision of the matrices that sample the answers to learn from; auto is the actor's own"
    )
    enable_hybrid_engine: bool = setting(False, "generate with DeepSpeed's Hybrid Engine, not with our decoder")
    release_inference_cache: bool = setting(
        False, "the Hybrid Engine frees its cache after each rollout", needs="enable_hybrid_engine"
    )
    unpin_actor_parameters: bool = setting(
        False, "under ZeRO-3, gather the actor block by block for every token, even if it would fit whole"
    )


@dataclass(kw_only=True)
class PPOSettings(
    PolicyLossSettings, EnvironmentSettings, RewardSettings, RolloutSettings, ActorCriticSettings, PromptSettings
):
    advantage: str = setting(
        "gae",
        "gae has a critic; grpo and rloo compare the answers to one prompt, and need none",
        choices=ADVANTAGE_ESTIMATORS,
    )
    samples_per_prompt: int | None = setting(None, "answers to each prompt (default: 1; grpo, rloo: 4)", at_least=1)
    dynamic_sampling: DynamicSampling = setting(
        "none", "grpo, rloo: replace groups with equal rewards; or that, and skip the prompts that keep giving them"
    )
    generation_batches: int = setting(1, "generation batches in the experience pool", at_least=1)
    ppo_epochs: int = setting(1, "passes over each pool", at_least=1)
    actor_learning_rate: float | None = setting(
        None, "the actor's peak learning rate (default: from its weights and width)", at_least=0
    )
    critic_learning_rate: float | None = setting(None, "the critic's (default: likewise)", at_least=0)
    critic_warmup_steps: int = setting(0, "optimizer steps at the start in which only the critic moves", at_least=0)
    actor_weight_decay: float = setting(0.0, "the actor's weight decay", at_least=0)
    critic_weight_decay: float = setting(0.0, "the critic's weight decay", at_least=0)
    temperature: float = setting(1.0, "sampling temperature", above=0)
    kl_coef: float = setting(Default(0.05), "weight of the per-token KL penalty", at_least=0)
    target_kl: float | None = setting(None, "adapt --kl_coef to reach this KL per answer", above=0)
    kl_horizon: int = setting(10000, "answers over which the adaptive weight moves by about a fifth", at_least=1)
    cliprange_value: float = setting(0.2, "clip of the change in value", above=0)
    cliprange_reward: float | None = setting(
        None, "clip of the score less the reward baseline (default: none)", above=0
    )
    gamma: float = setting(1.0, "discount per token", at_least=0, at_most=1)
    lam: float = setting(Default(1.0), "GAE's lambda; below 1 it trusts the critic more", at_least=0, at_most=1)
    unsupervised_dataset_name: str | None = setting(None, "plain text whose language-model loss joins the actor's")
    unsupervised_dataset_config_name: str | None = setting(
        None, "its configuration, for a data set of the Hub", needs="unsupervised_dataset_name"
    )
    unsup_coef: float = setting(27.8, "weight of that loss", at_least=0, needs="unsupervised_dataset_name")
    enable_ema: bool = setting(False, "also save a moving average of the actor's weights, as actor_ema")
    ema_decay: float | None = setting(
        None, "the share of it that an update keeps (default: 0.992)", at_least=0, below=1, needs="enable_ema"
    )
    print_answers: bool = setting(False, "print the sampled answers")
    print_answers_interval: int = setting(1, "steps between those prints", at_least=1, needs="print_answers")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (unset, reason) in _AGAINST_A_ROUNDED_COPY.items():
            if self.rollout_dtype != "auto" and getattr(self, name) != unset:
                raise UserError(f"--rollout_dtype does not work with --{name}: {reason}. Leave one of them out.")
        if self.scale_rewards and self.advantage != "grpo":
            raise no_effect("scale_rewards", "--advantage grpo")
        if self.has_critic and self.dynamic_sampling != "none":
            raise UserError("--dynamic_sampling has no effect with a critic, which learns from equal rewards too.")
        if not self.has_critic:
            if self.samples_per_prompt == 1:
                raise UserError(f"--advantage {self.advantage} compares answers. Raise --samples_per_prompt above 1.")
            for name in FOR_THE_CRITIC:
                if getattr(self, name) != getattr(PPOSettings, name):
                    raise UserError(f"--{name} has no effect with --advantage {self.advantage}. Leave it out.")

    @property
    def has_critic(self) -> bool:
        return ADVANTAGE_ESTIMATORS[self.advantage].has_critic

    @property
    def has_kl_in_rewards(self) -> bool:
        return bool(self.kl_coef) and not ADVANTAGE_ESTIMATORS[self.advantage].kl_in_loss

    @property
    def answer_limit(self) -> int:
        """Once the stage has derived it, if no flag gave it."""
        assert self.max_answer_seq_len
        return self.max_answer_seq_len

    @property
    def group_size(self) -> int:
        return self.samples_per_prompt or (1 if self.has_critic else 4)

    @property
    def scores_text(self) -> bool:
        # Without a critic, the reward model may have any vocabulary.
        return super().scores_text or not self.has_critic or bool(getattr(self, "reward_model_name_or_path", None))
