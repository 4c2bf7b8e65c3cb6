"""The losses and advantage estimators that the flags can name.

An entry gives its function as "module:name", so that `--help` can list the names without importing torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal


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
    mean_over: Literal["tokens", "episodes"] = "tokens"  # which of the two count equally in an update's mean


@dataclass(frozen=True)
class AdvantageEstimator(Entry):
    has_critic: bool = False
    kl_in_loss: bool = False  # otherwise the function takes the KL penalty off the rewards


# ppo --loss_type: PolicyInputs -> TokenLosses
POLICY_LOSSES = {
    "dapo": PolicyLoss("training.algorithms.losses:clipped_policy_loss", per_token=True),
}

# dpo --loss_type: PreferenceInputs -> [pairs]
PREFERENCE_LOSSES = {
    "sigmoid": Entry("training.algorithms.losses:dpo_loss"),
}

# ppo --advantage: AdvantageInputs -> [episodes, tokens]
ADVANTAGE_ESTIMATORS = {
    "gae": AdvantageEstimator("training.algorithms.advantages:gae_advantages", has_critic=True),
    "grpo": AdvantageEstimator("training.algorithms.advantages:grpo_advantages", kl_in_loss=True),
    "rloo": AdvantageEstimator("training.algorithms.advantages:rloo_advantages"),
}
