"""What the actor and the critic learn from a pool of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from data_utils.collators import pad_rows
from training.algorithms.advantages import generalized_advantages, token_rewards, whiten
from training.algorithms.losses import clipped_policy_loss, clipped_value_loss
from training.config.commands import PPOConfig
from training.stages.ppo.experience import Episode, actions, pack_actions


@dataclass(frozen=True)
class Experience:
    episode: Episode
    advantages: Tensor
    returns: Tensor


def with_advantages(episodes: Sequence[Episode], centre: float, kl_coef: float, config: PPOConfig) -> list[Experience]:
    """Advantages are whitened over the whole pool, so they do not depend on how it is cut into batches."""
    log_ratios, mask = pad_rows([episode.log_probs - episode.reference_log_probs for episode in episodes], fill=0)
    values, _ = pad_rows([episode.values for episode in episodes], fill=0)
    mask = mask.bool()
    scores = torch.stack([episode.score for episode in episodes]) - centre
    rewards = token_rewards(scores, log_ratios, mask, kl_coef, config.cliprange_reward)
    advantages, returns = generalized_advantages(rewards, values, mask, config.gamma, config.lam)
    advantages = whiten(advantages, mask)
    return [
        Experience(episode, advantages[row, mask[row]], returns[row, mask[row]]) for row, episode in enumerate(episodes)
    ]


@dataclass(frozen=True)
class _PerActionObjective:
    config: PPOConfig

    def tokens(self, row: Experience) -> int:
        return len(row.episode.prompt) + len(row.episode.answer)

    def count(self, row: Experience) -> int:
        return len(row.episode.answer)


class PolicyObjective(_PerActionObjective):
    def sums(self, model: Callable[..., Any], rows: Sequence[Experience]) -> dict[str, Tensor]:
        episodes = [row.episode for row in rows]
        log_probs, entropy = model(pack_actions(episodes), actions(episodes), self.config.temperature, True)
        old_log_probs = torch.cat([episode.log_probs for episode in episodes]).to(log_probs.device)
        advantages = torch.cat([row.advantages for row in rows]).to(log_probs.device)
        loss, clipped = clipped_policy_loss(log_probs, old_log_probs, advantages, self.config.cliprange)
        return {
            "loss": loss.sum(),
            "clip_fraction": clipped.sum(),
            "ratio": (log_probs - old_log_probs).exp().sum(),
            "entropy": entropy.sum(),
        }


class ValueObjective(_PerActionObjective):
    def sums(self, model: Callable[..., Any], rows: Sequence[Experience]) -> dict[str, Tensor]:
        values = model(pack_actions([row.episode for row in rows]))
        old_values = torch.cat([row.episode.values for row in rows]).to(values.device)
        returns = torch.cat([row.returns for row in rows]).to(values.device)
        return {"loss": clipped_value_loss(values, old_values, returns, self.config.cliprange_value).sum()}
