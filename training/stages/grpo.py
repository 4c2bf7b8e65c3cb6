"""GRPO, which is PPO's stage under another config."""

from typing import Any

from training.config.grpo import GRPOConfig
from training.stages.ppo import run_ppo


def run_grpo(config: GRPOConfig) -> dict[str, Any]:
    """Train, save the model to `actor` in `config.output_dir`, and return the summary."""
    return run_ppo(config)
