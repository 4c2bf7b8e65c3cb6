"""The RLHF stages. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from training.config.commands import DPOConfig, KTOConfig, PPOConfig, RewardConfig, SFTConfig, TrainConfig
from training.config.grpo import GRPOConfig

if TYPE_CHECKING:
    from training.stages.dpo import run_dpo
    from training.stages.grpo import run_grpo
    from training.stages.kto import run_kto
    from training.stages.pipeline import run_pipeline
    from training.stages.ppo import run_ppo
    from training.stages.reward import run_reward
    from training.stages.sft import run_sft

__all__ = [
    "DPOConfig",
    "GRPOConfig",
    "KTOConfig",
    "PPOConfig",
    "RewardConfig",
    "SFTConfig",
    "TrainConfig",
    "run_dpo",
    "run_grpo",
    "run_kto",
    "run_pipeline",
    "run_ppo",
    "run_reward",
    "run_sft",
]


def __getattr__(name: str) -> Any:
    # On first use only: torch takes seconds to import, and `--help` should not wait for it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"training.stages.{name.removeprefix('run_')}"), name)
