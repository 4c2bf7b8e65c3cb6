"""Losses per token. The caller sums them and divides once by the whole step's count."""

from typing import NamedTuple

import torch
from torch import Tensor


class PolicyInputs(NamedTuple):
    """Tensors are [episodes, tokens], and 0 where `mask` is off. Each row is a whole episode."""

    log_probs: Tensor
    old_log_probs: Tensor  # when the episode was sampled
    advantages: Tensor
    mask: Tensor  # true on the actions
    cliprange: float
    epsilon_high: float
    has_token_advantages: bool = False  # a critic's differ within an episode


class TokenLosses(NamedTuple):
    """Both are [episodes, tokens], or [episodes, 1] for one value on all of an episode's actions."""

    loss: Tensor
    clipped: Tensor  # where the clip was in force


def clipped_policy_loss(inputs: PolicyInputs) -> TokenLosses:
    """PPO's clipped surrogate. GRPO, DAPO and Dr. GRPO differ in what they divide it by."""
    return _clipped_surrogate(inputs.log_probs - inputs.old_log_probs, inputs)


def gspo_loss(inputs: PolicyInputs) -> TokenLosses:
    """The same on one ratio for each episode, the geometric mean of its actions' (arXiv 2507.18071)."""
    log_ratios = inputs.log_probs - inputs.old_log_probs
    of_episodes = log_ratios.sum(dim=1, keepdim=True) / inputs.mask.sum(dim=1, keepdim=True)
    if inputs.has_token_advantages:  # the paper's GSPO-token, as the plain form would average them away
        return _clipped_surrogate(of_episodes.detach() + (log_ratios - log_ratios.detach()), inputs)
    return _clipped_surrogate(of_episodes, inputs)


def cispo_loss(inputs: PolicyInputs) -> TokenLosses:
    """REINFORCE, weighted by the capped ratio, so that no token loses its gradient (arXiv 2506.13585)."""
    ratio = torch.exp(inputs.log_probs.detach() - inputs.old_log_probs)
    loss = -ratio.clamp(max=inputs.epsilon_high) * inputs.advantages * inputs.log_probs
    return TokenLosses(loss, ratio > inputs.epsilon_high)


def _clipped_surrogate(log_ratio: Tensor, inputs: PolicyInputs) -> TokenLosses:
    ratio = log_ratio.exp()
    plain = -inputs.advantages * ratio
    clipped = -inputs.advantages * ratio.clamp(1 - inputs.cliprange, 1 + inputs.epsilon_high)
    return TokenLosses(torch.maximum(plain, clipped), clipped > plain)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """The larger of the squared errors with and without the clip, element by element."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
