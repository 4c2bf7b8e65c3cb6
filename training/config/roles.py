"""One trained model's settings, whichever flags they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from training.config.scale import EngineSettings, no_effect
from training.errors import UserError

_LORA_LEARNING_RATE, _LORA_ALPHA = 5e-4, 16.0


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    module_name: str | None
    learning_rate: float
    alone: bool  # nothing else trains, but for a score head


@dataclass(frozen=True)
class Role:
    prefix: str  # of its flags: "", "actor_" or "critic_"
    zero_stage: int
    learning_rate: float
    weight_decay: float
    gradient_checkpointing: bool
    dropout: float
    lora: Lora | None

    @classmethod
    def of(cls, settings: EngineSettings, prefix: str = "") -> "Role":
        def own(name: str) -> Any:
            return getattr(settings, prefix + name)

        lora = None
        if own("lora_dim"):
            rate = _LORA_LEARNING_RATE if own("lora_learning_rate") is None else own("lora_learning_rate")
            alpha = settings.lora_alpha or _LORA_ALPHA
            lora = Lora(own("lora_dim"), alpha, own("lora_module_name"), rate, settings.only_optimize_lora)
        for name in ("lora_module_name", "lora_learning_rate"):
            if lora is None and own(name) is not None:
                raise no_effect(prefix + name, f"--{prefix}lora_dim")
        plain = map(own, ("zero_stage", "learning_rate", "weight_decay", "gradient_checkpointing"))
        return cls(prefix, *plain, dropout=own("dropout") or 0.0, lora=lora)  # type: ignore[misc]


def check_roles(settings: EngineSettings, roles: Sequence[Role]) -> None:
    def flags(name: str) -> str:
        return " or ".join(f"--{role.prefix}{name}" for role in roles)

    for name in ("only_optimize_lora", "lora_alpha", "save_adapter_only"):
        if getattr(settings, name) and not any(role.lora for role in roles):
            raise no_effect(name, flags("lora_dim"))
    if settings.save_adapter_only and not settings.only_optimize_lora:
        raise UserError("--save_adapter_only would lose the other weights that train. Add --only_optimize_lora.")
    if settings.offload and not any(role.zero_stage for role in roles):
        raise no_effect("offload", f"{flags('zero_stage')} 1, 2 or 3")
    if settings.tensor_parallel_size > 1:
        if any(role.lora for role in roles):
            raise UserError(
                f"--tensor_parallel_size does not split LoRA layers. Use {flags('zero_stage')} 3 with LoRA."
            )
        if any(role.zero_stage == 3 for role in roles):
            raise UserError(f"--tensor_parallel_size and ZeRO-3 both split the weights. Lower {flags('zero_stage')}.")
