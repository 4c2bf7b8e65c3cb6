"""From scores to advantages. Tensors are [episodes, tokens], and `mask` is true on the actions, wherever they are.

What lies where the mask is off is ignored, and comes out as 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from training.algorithms.tables import RewardScaling


class AdvantageInputs(NamedTuple):
    scores: Tensor  # [episodes]; those of one prompt follow each other, and NaN is "no reward applied"
    log_ratios: Tensor  # log-prob less the reference's
    values: Tensor  # 0 without a critic
    mask: Tensor
    group_size: int
    reward_baseline: float
    kl_coef: float
    cliprange_reward: float | None
    gamma: float
    lam: float
    scale_rewards: RewardScaling = "group"


class GAE(NamedTuple):
    advantages: Tensor
    returns: Tensor  # the critic's targets


def gae_advantages(inputs: AdvantageInputs) -> Tensor:
    """PPO's: GAE, whitened over all the episodes."""
    return whiten(gae(inputs).advantages, inputs.mask)


def grpo_advantages(inputs: AdvantageInputs) -> Tensor:
    """GRPO's: each episode's reward less the mean of its prompt's, over a standard deviation if asked."""
    advantages, _ = _deviations(inputs.scores, inputs, inputs.group_size)
    if inputs.scale_rewards != "none":
        size = inputs.group_size if inputs.scale_rewards == "group" else len(inputs.scores)
        deviations, others = _deviations(inputs.scores, inputs, size)
        advantages /= (deviations.square().sum(dim=1, keepdim=True) / others).sqrt() + 1e-4
    return advantages.float().view(-1, 1) * inputs.mask


def rloo_advantages(inputs: AdvantageInputs) -> Tensor:
    """RLOO's: each episode's reward, after the KL penalty, less the mean of its prompt's others."""
    kl = inputs.log_ratios.where(inputs.mask, 0).sum(dim=1)
    deviations, others = _deviations(inputs.scores - inputs.kl_coef * kl, inputs, inputs.group_size)
    return (deviations * (others + 1) / others).float().view(-1, 1) * inputs.mask


def _deviations(rewards: Tensor, inputs: AdvantageInputs, size: int) -> tuple[Tensor, Tensor]:
    """From the mean of each `size` episodes, [groups, size], and how many others one is compared with, [groups, 1].

    An episode without a score gets 0, and is compared with none.
    """
    is_scored = ~inputs.scores.isnan().view(-1, size)
    count = is_scored.sum(dim=1, keepdim=True)
    # In fp32 the mean of equal rewards can differ from them, and a division by their spread would show it.
    rewards = rewards.double().view(-1, size).where(is_scored, 0)
    return (rewards - rewards.sum(dim=1, keepdim=True) / count).where(is_scored, 0), (count - 1).clamp(min=1)


def token_rewards(inputs: AdvantageInputs) -> Tensor:
    """The KL penalty on every action, and on the last one the score less the baseline, clipped if asked."""
    scores = inputs.scores - inputs.reward_baseline
    if inputs.cliprange_reward is not None:
        scores = scores.clamp(-inputs.cliprange_reward, inputs.cliprange_reward)
    is_last = inputs.mask.cumsum(dim=1) == inputs.mask.sum(dim=1, keepdim=True)
    return (-inputs.kl_coef * inputs.log_ratios + scores[:, None] * is_last).where(inputs.mask, 0)


def gae(inputs: AdvantageInputs) -> GAE:
    """Generalized advantage estimation. A time step leads from one action to the next, and the last has no next."""
    actions_first = inputs.mask.byte().argsort(dim=1, descending=True, stable=True)
    values = inputs.values.where(inputs.mask, 0).gather(1, actions_first)
    next_values = functional.pad(values[:, 1:], (0, 1))
    advantages = token_rewards(inputs).gather(1, actions_first) + inputs.gamma * next_values - values
    # The discounted sum of all later errors, by doubling the reach: log(tokens) steps in place of one per token.
    reach = 1
    while reach < advantages.shape[1]:
        advantages[:, :-reach] += (inputs.gamma * inputs.lam) ** reach * advantages[:, reach:]
        reach *= 2
    back = actions_first.argsort(dim=1)
    return GAE(advantages.gather(1, back), (advantages + values).gather(1, back))


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the actions."""
    of_actions = advantages[mask]
    if not len(of_actions):
        return torch.zeros_like(advantages)
    return ((advantages - of_actions.mean()) * torch.rsqrt(of_actions.var(correction=0) + 1e-8)).where(mask, 0)
