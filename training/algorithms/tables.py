"""The losses and advantage estimators that the flags can name.

An entry gives its function as "module:name", so that `--help` can list the names without importing torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

CLIPRANGE = 0.2
RewardScaling = Literal["group", "batch", "none"]


class Clips(NamedTuple):
    """How far the ratio may go below and above 1."""

    low: float
    high: float


@dataclass(frozen=True)
class Entry:
    path: str

    @property
    def function(self) -> Callable[..., Any]:
        return resolve_name(self.path)


@dataclass(frozen=True)
class PolicyLoss(Entry):
    """`per_token` says that a token's gradient depends on no other token's log-prob, which makes the head faster."""

    per_token: bool = False
    # The divisor: an update's actions; each episode's own, then the episodes; or the episodes times the length limit.
    mean_over: Literal["tokens", "episodes", "limit"] = "tokens"
    caps_ratio: bool = False  # it has no lower clip, and `epsilon_high` bounds the ratio itself
    # Its defaults for these settings.
    cliprange: float = CLIPRANGE
    epsilon_high: float | None = None
    scale_rewards: RewardScaling = "group"


@dataclass(frozen=True)
class PreferenceLoss(Entry):
    """With its defaults. `whole_answers` is off where a pair's common start cancels out, and need not be scored."""

    has_reference: bool = True
    whole_answers: bool = True
    beta: float = 0.1
    gamma: float | None = None  # its margin, if it has one
    learning_rate: float = 1e-6


@dataclass(frozen=True)
class AdvantageEstimator(Entry):
    has_critic: bool = False
    kl_in_loss: bool = False  # otherwise the function takes the KL penalty off the rewards


# ppo and grpo --loss_type: PolicyInputs -> TokenLosses
_CLIPPED = "training.algorithms.losses:clipped_policy_loss"
POLICY_LOSSES = {
    "grpo": PolicyLoss(_CLIPPED, per_token=True, mean_over="episodes"),
    "dapo": PolicyLoss(_CLIPPED, per_token=True),
    "dr_grpo": PolicyLoss(_CLIPPED, per_token=True, mean_over="limit", scale_rewards="none"),
    "gspo": PolicyLoss("training.algorithms.losses:gspo_loss", mean_over="episodes", cliprange=3e-4, epsilon_high=4e-4),
    "cispo": PolicyLoss("training.algorithms.losses:cispo_loss", per_token=True, caps_ratio=True, epsilon_high=5.0),
}

# dpo --loss_type: PreferenceInputs -> [pairs]
PREFERENCE_LOSSES = {
    "sigmoid": PreferenceLoss("training.algorithms.preferences:dpo_loss", whole_answers=False),
    "ipo": PreferenceLoss("training.algorithms.preferences:ipo_loss"),
    "simpo": PreferenceLoss("training.algorithms.preferences:simpo_loss", has_reference=False, beta=2.0, gamma=0.5),
    "orpo": PreferenceLoss("training.algorithms.preferences:orpo_loss", has_reference=False, learning_rate=8e-6),
}

# ppo --advantage: AdvantageInputs -> [episodes, tokens]
ADVANTAGE_ESTIMATORS = {
    "gae": AdvantageEstimator("training.algorithms.advantages:gae_advantages", has_critic=True),
    "grpo": AdvantageEstimator("training.algorithms.advantages:grpo_advantages", kl_in_loss=True),
    "rloo": AdvantageEstimator("training.algorithms.advantages:rloo_advantages"),
}
