"""The weight of the KL penalty."""

import math
from dataclasses import dataclass

_LARGEST_ERROR = 0.2


@dataclass
class KLController:
    """Fixed without a target. With one, a proportional controller in log space, so the weight stays above 0."""

    coefficient: float
    target: float | None
    horizon: int

    def update(self, kl: float, answers: int) -> None:
        if self.target is not None:
            error = min(max(kl / self.target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
            self.coefficient *= math.exp(error * answers / self.horizon)
