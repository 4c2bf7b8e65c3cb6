"""What the actor and the critic learn from a pool of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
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
from training.models.heads import SequenceLoss
from training.rollout.episodes import Episode, at_actions, group_tokens, in_groups, joined, pack_groups, unset


@dataclass(frozen=True)
class Experience:
    """A prompt's answers, which stay together so that it is computed once. The tensors run through their tokens."""

    episodes: Sequence[Episode]
    advantages: Tensor = unset()
    returns: Tensor = unset()


def with_advantages(episodes: Sequence[Episode], centre: float, kl_coef: float, config: PPOConfig) -> list[Experience]:
    """They are found over the whole pool, so they do not depend on how it is cut into batches."""
    size = config.group_size
    if config.advantage == "gae":
        advantages, returns, mask = _by_gae(episodes, centre, kl_coef, config)
        advantages = whiten(advantages, mask)
    else:
        scores, log_ratios, mask = _padded(episodes)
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


def returns_of(episodes: Sequence[Episode], centre: float, kl_coef: float, config: PPOConfig) -> Tensor:
    """The critic's targets, token after token. Unlike the advantages, they follow from each answer alone."""
    _, returns, mask = _by_gae(episodes, centre, kl_coef, config)
    return returns[mask]


def _by_gae(episodes: Sequence[Episode], centre: float, kl_coef: float, config: PPOConfig) -> tuple[Tensor, ...]:
    scores, log_ratios, mask = _padded(episodes)
    values, _ = pad_rows([episode.values for episode in episodes], fill=0)
    rewards = token_rewards(scores - centre, log_ratios, mask, kl_coef, config.cliprange_reward)
    return *generalized_advantages(rewards, values, mask, config.gamma, config.lam), mask


def _padded(episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Tensor]:
    log_ratios, mask = pad_rows([episode.log_probs - episode.reference_log_probs for episode in episodes], fill=0)
    return torch.stack([episode.score for episode in episodes]), log_ratios, mask.bool()


@dataclass(frozen=True)
class _PerActionObjective:
    config: PPOConfig

    def tokens(self, row: Experience) -> int:
        return group_tokens(row.episodes)

    def count(self, row: Experience) -> int:
        return sum(len(episode.answer) for episode in row.episodes)


@dataclass(frozen=True)
class PolicyObjective(_PerActionObjective):
    kl_coef: float

    def sums(self, model: Callable[..., Any], rows: Sequence[Experience]) -> dict[str, Tensor]:
        groups = [row.episodes for row in rows]
        config, advantages = self.config, torch.cat([row.advantages for row in rows])
        known = torch.stack([joined(groups, "log_probs"), joined(groups, "reference_log_probs"), advantages])
        on_device = cache(known.to)

        def total(log_probs: Tensor) -> Tensor:
            old, reference, advantages = on_device(log_probs.device)
            loss, _ = clipped_policy_loss(log_probs, old, advantages, config.cliprange)
            if config.advantage == "grpo" and self.kl_coef:
                # Without the ratio, the gradient would be that of the KL in the other direction.
                loss = loss + self.kl_coef * (log_probs - old).exp() * kl_estimate(log_probs, reference)
            return loss.sum()

        batch = pack_groups(groups, at_actions)
        summed = SequenceLoss(total, [len(row.wanted) for row in batch.rows], per_token=True)
        log_probs, entropy, loss = model(batch, joined(groups, "answer"), config.temperature, True, summed)
        old, _, advantages = on_device(log_probs.device)
        return {
            "loss": loss,
            "clip_fraction": clipped_policy_loss(log_probs, old, advantages, config.cliprange)[1].sum(),
            "ratio": (log_probs - old).exp().sum(),
            "entropy": entropy.sum(),
        }


@dataclass(frozen=True)
class ValueObjective(_PerActionObjective):
    """Rows without values get them from this pass, and their returns from `returns_of`."""

    returns_of: Callable[[Sequence[Episode]], Tensor] | None = None

    def sums(self, model: Callable[..., Any], rows: Sequence[Experience]) -> dict[str, Tensor]:
        groups = [row.episodes for row in rows]
        values = model(pack_groups(groups, at_actions))
        if self.returns_of:
            episodes = [episode for group in groups for episode in group]
            parts = values.detach().cpu().split([len(episode.answer) for episode in episodes])
            for episode, part in zip(episodes, parts, strict=True):
                episode.values = part
            returns = self.returns_of(episodes)
        else:
            returns = torch.cat([row.returns for row in rows])
        old_values, returns = joined(groups, "values").to(values.device), returns.to(values.device)
        return {"loss": clipped_value_loss(values, old_values, returns, self.config.cliprange_value).sum()}
