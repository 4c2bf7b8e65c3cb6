"""The settings of the trained models, and `Role`: those of one model, whichever flags they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from training.config.fields import Default, Settings, no_effect, setting
from training.errors import UserError

# A run resumes with the revision that it began with. In 1, LoRA went on linear layers alone, and only at its own rate.
LORA_REVISION = 2
_LORA_LEARNING_RATE = 5e-4
_LORA_ALPHA = 16.0


def _dropout(whose: str) -> Any:
    return setting(None, f"{whose} dropout rate in training (default: off)", at_least=0, below=1)


def _lora_dim(whose: str) -> Any:
    return setting(None, f"{whose} LoRA rank; the other weights train too, unless --only_optimize_lora", at_least=0)


def _lora_module_name(whose: str) -> Any:
    text = f"{whose} LoRA goes on the layers and experts with one of these in their name (default: all in the blocks)"
    return setting(None, text, is_words=True)


def _lora_learning_rate(whose: str) -> Any:
    default = "with --only_optimize_lora the ordinary rate, if that is given; else 5e-4"
    return setting(None, f"peak learning rate of {whose} LoRA weights (default: {default})", at_least=0)


@dataclass(kw_only=True)
class EngineSettings(Settings):
    """What holds for all of a stage's models."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto is bf16 where that is faster, else fp32")
    ds_config_dir: str | None = setting(
        None, "folder of zero0.json to zero3.json and hybrid_engine.json (default: ./ds_configs, else the shipped ones)"
    )
    deepspeed_config: str | None = setting(None, "a DeepSpeed JSON file of your own, in place of zeroN.json")
    offload: bool = setting(False, "keep the optimizer's state, and under ZeRO-3 the weights too, in host memory")
    tensor_parallel_size: int = setting(1, "ranks that split each layer between them", at_least=1)
    pipeline_parallel_size: int = setting(1, "ranks that each hold a stretch of the blocks", at_least=1)
    sequence_parallel_size: int = setting(1, "ranks that split the tokens of each pass between them", at_least=1)
    only_optimize_lora: bool = setting(False, "train as PEFT does: LoRA and a score head alone. Saves adapter/ too")
    lora_alpha: float | None = setting(None, "LoRA's update is scaled by this over its rank (default: 16)", above=0)
    save_adapter_only: bool = setting(False, "with --only_optimize_lora, save the adapter and no merged model")
    load_in_4bit: bool = setting(False, "QLoRA: hold the frozen blocks in 4 bits, train only LoRA, save only adapters")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_in_4bit:
            self.only_optimize_lora = self.save_adapter_only = True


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
    """The same for PPO's models."""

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


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # parts of names; none for all
    learning_rate: float
    alone: bool  # nothing else trains, but for a score head
    linear_only: bool  # it leaves experts and the rows of tokens out

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Role:
    prefix: str  # of its flags: "", "actor_" or "critic_"
    zero_stage: int
    learning_rate: float
    weight_decay: float
    gradient_checkpointing: bool
    dropout: float
    lora: Lora | None
    waits: int  # optimizer steps before it starts to learn

    @classmethod
    def of(cls, settings: EngineSettings, prefix: str = "", lora_revision: int = LORA_REVISION) -> "Role":
        """Of the model whose flags start with `prefix`."""

        def own(name: str) -> Any:
            return getattr(settings, prefix + name)

        lora = None
        if own("lora_dim"):
            alone = settings.only_optimize_lora
            rate = own("lora_learning_rate")
            if rate is None:
                follows = alone and lora_revision > 1 and not isinstance(own("learning_rate"), Default | None)
                rate = own("learning_rate") if follows else _LORA_LEARNING_RATE
            targets = tuple(own("lora_module_name").split(",")) if own("lora_module_name") else ()
            lora = Lora(own("lora_dim"), settings.lora_alpha or _LORA_ALPHA, targets, rate, alone, lora_revision == 1)
        for name in ("lora_module_name", "lora_learning_rate"):
            if lora is None and own(name) is not None:
                raise no_effect(prefix + name, f"--{prefix}lora_dim")
        return cls(
            prefix,
            own("zero_stage"),
            float(own("learning_rate") or 0),  # None until the model is known
            own("weight_decay"),
            own("gradient_checkpointing") or settings.load_in_4bit,  # or activations would outweigh the weights
            own("dropout") or 0.0,
            lora,
            getattr(settings, "critic_warmup_steps", 0) if prefix == "actor_" else 0,
        )


def check_roles(settings: EngineSettings, roles: Sequence[Role]) -> None:
    """Refuses a setting that none of a stage's trained models can use."""

    def flags(name: str) -> str:
        return " or ".join(f"--{role.prefix}{name}" for role in roles)

    for role in roles if settings.load_in_4bit else ():
        if not role.lora:
            raise UserError(f"With --load_in_4bit only LoRA can train. Add --{role.prefix}lora_dim, such as 16.")
    for name in ("only_optimize_lora", "lora_alpha", "save_adapter_only"):
        if getattr(settings, name) and not any(role.lora for role in roles):
            raise no_effect(name, flags("lora_dim"))
    if settings.save_adapter_only and not settings.only_optimize_lora:
        raise UserError("--save_adapter_only would lose the other weights that train. Add --only_optimize_lora.")
    if settings.offload and not any(role.zero_stage for role in roles):
        raise no_effect("offload", f"{flags('zero_stage')} 1, 2 or 3")
