"""Losses per pair or per token. The caller sums them and divides once by the whole step's count."""

import torch
from torch import Tensor
from torch.nn import functional


def pairwise_loss(chosen_scores: Tensor, rejected_scores: Tensor) -> Tensor:
    """Bradley-Terry: the negative log-probability that the chosen answer wins."""
    return -functional.logsigmoid(chosen_scores - rejected_scores)


def clipped_policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cliprange: float
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate loss, and where the clip was in force."""
    ratio = torch.exp(log_probs - old_log_probs)
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - cliprange, 1 + cliprange)
    return torch.maximum(plain, clipped), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
