"""What the actor and the critic learn from a pool of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from data_utils.collators import pad_rows
from training.algorithms.advantages import (
    generalized_advantages,
    group_advantages,
    leave_one_out_advantages,
    token_rewards,
    whiten,
)
from training.algorithms.kl import kl_estimate
from training.algorithms.losses import clipped_policy_loss, clipped_value_loss
from training.config.commands import PPOConfig
from training.stages.ppo.episodes import Episode, at_actions, group_tokens, in_groups, joined, pack_groups


@dataclass(frozen=True)
class Experience:
    """A prompt's answers, which stay together so that it is computed once. The tensors run through their tokens."""

    episodes: Sequence[Episode]
    advantages: Tensor
    returns: Tensor


def with_advantages(episodes: Sequence[Episode], centre: float, kl_coef: float, config: PPOConfig) -> list[Experience]:
    """They are found over the whole pool, so they do not depend on how it is cut into batches."""
    log_ratios, mask = pad_rows([episode.log_probs - episode.reference_log_probs for episode in episodes], fill=0)
    mask, size = mask.bool(), config.group_size
    scores = torch.stack([episode.score for episode in episodes])
    if config.advantage == "gae":
        values, _ = pad_rows([episode.values for episode in episodes], fill=0)
        rewards = token_rewards(scores - centre, log_ratios, mask, kl_coef, config.cliprange_reward)
        advantages, returns = generalized_advantages(rewards, values, mask, config.gamma, config.lam)
        advantages = whiten(advantages, mask)
    else:
        if config.advantage == "grpo":  # its KL penalty is in the loss
            per_answer = group_advantages(scores.view(-1, size))
        else:
            per_answer = leave_one_out_advantages((scores - kl_coef * log_ratios.sum(dim=1)).view(-1, size))
        advantages = returns = per_answer.view(-1, 1).expand_as(mask)
    return [
        Experience(group, advantage[sampled], target[sampled])
        for group, advantage, target, sampled in zip(
            in_groups(episodes, size), advantages.split(size), returns.split(size), mask.split(size), strict=True
        )
    ]


@dataclass(frozen=True)
class _PerActionObjective:
    config: PPOConfig

    def tokens(self, row: Experience) -> int:
        return group_tokens(row.episodes)

    def count(self, row: Experience) -> int:
        return len(row.advantages)


@dataclass(frozen=True)
class PolicyObjective(_PerActionObjective):
    kl_coef: float

    def sums(self, model: Callable[..., Any], rows: Sequence[Experience]) -> dict[str, Tensor]:
        groups = [row.episodes for row in rows]
        batch = pack_groups(groups, at_actions)
        log_probs, entropy = model(batch, joined(groups, "answer"), self.config.temperature, True)
        old_log_probs = joined(groups, "log_probs").to(log_probs.device)
        advantages = torch.cat([row.advantages for row in rows]).to(log_probs.device)
        loss, clipped = clipped_policy_loss(log_probs, old_log_probs, advantages, self.config.cliprange)
        ratio = (log_probs - old_log_probs).exp()
        if self.config.advantage == "grpo" and self.kl_coef:
            # Without the ratio, the gradient would be that of the KL in the other direction.
            reference = joined(groups, "reference_log_probs").to(loss.device)
            loss = loss + self.kl_coef * ratio * kl_estimate(log_probs, reference)
        return {
            "loss": loss.sum(),
            "clip_fraction": clipped.sum(),
            "ratio": ratio.sum(),
            "entropy": entropy.sum(),
        }


class ValueObjective(_PerActionObjective):
    def sums(self, model: Callable[..., Any], rows: Sequence[Experience]) -> dict[str, Tensor]:
        groups = [row.episodes for row in rows]
        values = model(pack_groups(groups, at_actions))
        old_values = joined(groups, "values").to(values.device)
        returns = torch.cat([row.returns for row in rows]).to(values.device)
        return {"loss": clipped_value_loss(values, old_values, returns, self.config.cliprange_value).sum()}
