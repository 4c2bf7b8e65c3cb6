"""Truncated importance sampling. The sampler's rounding makes it a slightly different policy from the trainer's."""

import math

from torch import Tensor

# TRL's default. Truncation bounds the variance, and biases only tokens on which the two differ by more than this.
LARGEST_WEIGHT = 3.0


def importance_weights(log_probs: Tensor, sampling_log_probs: Tensor) -> Tensor:
    """min(trainer / sampler, cap) for each element."""
    return (log_probs - sampling_log_probs).exp().clamp(max=LARGEST_WEIGHT)


def mismatch_metrics(log_probs: Tensor, sampling_log_probs: Tensor) -> dict[str, float]:
    """How far the two are apart, under TRL's names. Both are [actions]."""
    difference = log_probs - sampling_log_probs
    weights = importance_weights(log_probs, sampling_log_probs)
    figures = {
        "sampling_logp_difference/mean": difference.abs().mean(),
        "sampling_logp_difference/max": difference.abs().max(),
        "importance_sampling_ratio/min": weights.min(),
        "importance_sampling_ratio/mean": weights.mean(),
        "importance_sampling_ratio/max": weights.max(),
        "frac_modified_importance_sampling_ratio": (difference > math.log(LARGEST_WEIGHT)).float().mean(),
    }
    return {f"sampling/{name}": float(value) for name, value in figures.items()}
