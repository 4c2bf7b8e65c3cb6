"""From scores to advantages. Tensors are [answers, tokens]; `mask` is true on each answer's sampled tokens."""

import torch
from torch import Tensor


def token_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, kl_coef: float, cliprange: float | None) -> Tensor:
    """The KL penalty on every token, and the score, clipped if asked, on the last sampled one."""
    if cliprange is not None:
        scores = scores.clamp(-cliprange, cliprange)
    rewards = -kl_coef * log_ratios * mask
    rewards[torch.arange(len(scores)), mask.sum(dim=1) - 1] += scores
    return rewards


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """GAE advantages and the critic's targets. The value beyond an answer's last token is 0."""
    values = values * mask
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = (rewards + gamma * next_values - values) * mask
    for position in reversed(range(advantages.shape[1] - 1)):
        advantages[:, position] += gamma * lam * advantages[:, position + 1]
    return advantages, advantages + values


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the sampled tokens."""
    sampled = advantages[mask]
    return (advantages - sampled.mean()) * torch.rsqrt(sampled.var(correction=0) + 1e-8) * mask


def group_advantages(rewards: Tensor) -> Tensor:
    """GRPO's, for rewards of [prompts, answers]: each answer's standard score among its prompt's."""
    rewards = rewards.double()  # in fp32 the mean of equal rewards can differ from them, and the division shows it
    return ((rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, keepdim=True) + 1e-4)).float()


def leave_one_out_advantages(rewards: Tensor) -> Tensor:
    """RLOO's, for rewards of [prompts, answers]: each answer's reward less the mean of its prompt's others."""
    rewards, answers = rewards.double(), rewards.shape[1]
    return ((rewards - rewards.mean(dim=1, keepdim=True)) * answers / (answers - 1)).float()
