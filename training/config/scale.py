"""The settings for big models and long runs."""

from dataclasses import dataclass
from typing import Any, Literal

from training.config.fields import Settings, setting
from training.errors import UserError


def _dropout(whose: str) -> Any:
    return setting(None, f"{whose} dropout rate in training (default: off)", at_least=0, below=1)


def _lora_dim(whose: str) -> Any:
    return setting(None, f"{whose} LoRA rank (default: no LoRA)", at_least=0)


def _lora_module_name(whose: str) -> Any:
    return setting(None, f"{whose} LoRA goes on the linear layers with this in their name (default: all in the blocks)")


def _lora_learning_rate(whose: str) -> Any:
    return setting(None, f"peak learning rate of {whose} LoRA weights (default: 5e-4)", at_least=0)


@dataclass(kw_only=True)
class CheckpointSettings(Settings):
    save_steps: int | None = setting(
        None, "keep a checkpoint of every this many steps (default: one every 10 minutes, until the end)", at_least=1
    )
    save_total_limit: int = setting(2, "checkpoints to keep; a second one is what a damaged one falls back to", above=0)
    resume: bool = setting(False, "go on from the newest checkpoint in --output_dir, if there is one")


@dataclass(kw_only=True)
class EngineSettings(Settings):
    """What holds for all of a stage's models."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto is bf16 on a GPU that has it, else fp32")
    ds_config_dir: str | None = setting(
        None, "folder of zero0.json to zero3.json and hybrid_engine.json (default: ./ds_configs, else the shipped ones)"
    )
    deepspeed_config: str | None = setting(None, "a DeepSpeed JSON file of your own, in place of zeroN.json")
    offload: bool = setting(False, "keep the optimizer's state, and under ZeRO-3 the weights too, in host memory")
    tensor_parallel_size: int = setting(1, "ranks that split each layer between them", at_least=1)
    only_optimize_lora: bool = setting(False, "freeze all but the LoRA weights and a score head")
    lora_alpha: float | None = setting(None, "LoRA's update is scaled by this over its rank (default: 16)", above=0)
    save_adapter_only: bool = setting(False, "with --only_optimize_lora, save the adapter and no merged model")


@dataclass(kw_only=True)
class ModelSettings(Settings):
    """The one model of SFT or the reward stage."""

    zero_stage: int = setting(0, "ZeRO stage, 0 to 3", at_least=0, at_most=3)
    gradient_checkpointing: bool = setting(False, "compute the blocks' activations again in the backward pass")
    dropout: float | None = _dropout("the model's")
    lora_dim: int | None = _lora_dim("the model's")
    lora_module_name: str | None = _lora_module_name("the model's")
    lora_learning_rate: float | None = _lora_learning_rate("the model's")


@dataclass(kw_only=True)
class ActorCriticSettings(Settings):
    actor_gradient_checkpointing: bool = setting(False, "compute the actor's activations again in the backward pass")
    critic_gradient_checkpointing: bool = setting(False, "the same for the critic")
    actor_dropout: float | None = _dropout("the actor's")
    critic_dropout: float | None = _dropout("the critic's")
    actor_lora_dim: int | None = _lora_dim("the actor's")
    critic_lora_dim: int | None = _lora_dim("the critic's")
    actor_lora_module_name: str | None = _lora_module_name("the actor's")
    critic_lora_module_name: str | None = _lora_module_name("the critic's")
    actor_lora_learning_rate: float | None = _lora_learning_rate("the actor's")
    critic_lora_learning_rate: float | None = _lora_learning_rate("the critic's")
    offload_reference_model: bool = setting(False, "keep the reference in host memory between its uses")
    offload_reward_model: bool = setting(False, "keep the reward model in host memory between its uses")


@dataclass(kw_only=True)
class RolloutSettings(Settings):
    enable_hybrid_engine: bool = setting(False, "generate with DeepSpeed's Hybrid Engine, not with our decoder")
    release_inference_cache: bool = setting(False, "the Hybrid Engine frees its cache after each rollout")
    unpin_actor_parameters: bool = setting(
        False, "under ZeRO-3, gather the actor block by block for every token, even if it would fit whole"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.release_inference_cache and not self.enable_hybrid_engine:
            raise no_effect("release_inference_cache", "--enable_hybrid_engine")


def no_effect(name: str, needed: str) -> UserError:
    return UserError(f"--{name} has no effect without {needed}. Add that, or leave it out.")
