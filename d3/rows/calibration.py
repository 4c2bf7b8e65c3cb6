"""A model that was spared the labels which it disputes is too sure of itself. This finds by how much."""

import torch
from torch import Tensor

_FACTORS = torch.logspace(-1.5, 0, 151, dtype=torch.float64)


def temperature_scaling(log_odds: Tensor) -> float:
    """The factor, at most 1, that makes labels likeliest, from each one's `log_odds` before it was trained on."""
    losses = torch.nn.functional.softplus(-_FACTORS[:, None] * log_odds.double()).sum(dim=1)
    return float(_FACTORS[losses.argmin()]) if losses.min() < losses[-1] else 1.0
