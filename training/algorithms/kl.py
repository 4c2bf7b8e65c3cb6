"""The KL penalty: its weight, and its form in a loss."""

import math
from dataclasses import dataclass

from torch import Tensor

_LARGEST_ERROR = 0.2


@dataclass
class KLController:
    """Fixed without a target. With one, a proportional controller in log space, so the weight stays above 0."""

    coefficient: float
    target: float | None
    horizon: int

    def update(self, kl: float, answers: int) -> None:
        """Adapt the weight to the mean KL of so many answers."""
        if self.target is not None:
            error = min(max(kl / self.target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
            self.coefficient *= math.exp(error * answers / self.horizon)


def k3_estimator(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate of KL for each element that is never negative: r - 1 - log r, for r = reference / policy."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio
