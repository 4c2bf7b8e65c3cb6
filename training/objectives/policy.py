"""What the actor and the critic learn from episodes. A row is the group of one prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from training.algorithms.advantages import AdvantageInputs, gae
from training.algorithms.importance import importance_weights
from training.algorithms.kl import k3_estimator
from training.algorithms.losses import PolicyInputs, TokenLosses, clipped_value_loss
from training.algorithms.tables import ADVANTAGE_ESTIMATORS, POLICY_LOSSES
from training.config.commands import PPOConfig
from training.models.heads import HeadOutput, SequenceLoss
from training.rollout.episodes import Episode, EpisodeBatch, Group, PerToken, group_tokens


def set_advantages(groups: Sequence[Group], config: PPOConfig, reward_baseline: float, kl_coef: float) -> None:
    """Give it the whole pool, so that the advantages do not depend on how that is cut into batches."""
    batch = EpisodeBatch(groups)
    inputs = _advantage_inputs(batch, config, reward_baseline, kl_coef)
    batch.store("advantages", ADVANTAGE_ESTIMATORS[config.advantage].function(inputs))


def _is_learned(episode: Episode, config: PPOConfig) -> bool:
    if config.has_critic and episode.score.isnan().any():  # no reward applied; in a group its advantage is just 0
        return False
    return not (config.mask_truncated_completions and episode.is_truncated.any())


def _learned_actions(row: Group, config: PPOConfig) -> int:
    return sum(int(episode.action_mask.sum()) for episode in row if _is_learned(episode, config))


def _learned_mask(batch: EpisodeBatch, config: PPOConfig) -> Tensor:
    """True on the actions that a loss counts, [episodes, tokens]."""
    learned = [_is_learned(episode, config) for episode in batch.episodes]
    return batch.mask if all(learned) else batch.mask & torch.tensor(learned, device=batch.mask.device)[:, None]


class _PerAction:
    def tokens(self, row: Group) -> int:
        return group_tokens(row)

    def count(self, row: Group) -> int:
        return sum(int(episode.action_mask.sum()) for episode in row)

    def sequences(self, row: Group) -> list[Tensor]:
        return [torch.cat([episode.prompt, episode.answer]) for episode in row]


@dataclass(frozen=True)
class LogProbReader(_PerAction):
    """Minimises nothing: the episodes keep the pass's log-probs, as their field `name`."""

    name: PerToken
    temperature: float

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Group]) -> dict[str, Tensor]:
        batch = EpisodeBatch(rows)
        output = model(batch.packed(), batch.actions(), self.temperature, support=batch.support())
        batch.store(self.name, batch.spread(output.log_probs.cpu()))
        return {}


@dataclass(frozen=True)
class PolicyObjective(_PerAction):
    """The loss that --loss_type names, and the KL penalty where the advantages do not hold it.

    Both are weighted for the sampler's mismatch. Episodes without log-probs are on-policy, and keep those of this pass.
    """

    config: PPOConfig
    kl_coef: float
    device: torch.device

    def count(self, row: Group) -> int:
        """A masked episode has no actions, but is still an episode, as in TRL."""
        mean_over = POLICY_LOSSES[self.config.loss_type].mean_over
        if mean_over == "tokens":
            return _learned_actions(row, self.config)
        return len(row) * (self.config.answer_limit if mean_over == "limit" else 1)

    def with_gradient(self, rows: Sequence[Group]) -> Sequence[Group]:
        """Without a KL term, the rows that have any. Failing that the shortest, since a step needs a pass."""

        def teaches(episode: Episode) -> bool:
            return _is_learned(episode, self.config) and bool(episode.advantages.any())

        return [row for row in rows if any(map(teaches, row))] or [min(rows, key=group_tokens)]

    def divisor(self, rows: Sequence[Group]) -> int:
        """That of an update on `rows`."""
        return max(1, sum(map(self.count, rows)))

    def per_action(self, means: dict[str, float], rows: Sequence[Group]) -> dict[str, float]:
        """The step has divided every sum as it does the loss. The other figures become means over all actions."""
        actions = sum(int(episode.action_mask.sum()) for row in rows for episode in row)
        scale = self.divisor(rows) / actions
        return means | {name: means[name] * scale for name in ("clip_fraction", "ratio", "entropy")}

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Group]) -> dict[str, Tensor]:
        config = self.config
        entry = POLICY_LOSSES[config.loss_type]
        policy_loss: Callable[[PolicyInputs], TokenLosses] = entry.function
        batch = EpisodeBatch(rows, self.device)
        known = batch.padded("log_probs") if batch.has("log_probs") else None
        sampled = batch.padded("sampling_log_probs") if batch.has("sampling_log_probs") else None
        advantages = batch.padded("advantages")
        has_kl = self.kl_coef and ADVANTAGE_ESTIMATORS[config.advantage].kl_in_loss
        reference = batch.padded("reference_log_probs") if has_kl else None
        learned = _learned_mask(batch, config)
        lengths = batch.mask.sum(dim=1, keepdim=True)

        def old(log_probs: Tensor) -> Tensor:
            return log_probs.detach() if known is None else known

        def losses(log_probs: Tensor) -> TokenLosses:
            inputs = PolicyInputs(log_probs, old(log_probs), advantages, batch.mask, *config.clips, config.has_critic)
            return policy_loss(inputs)

        def total(per_action: Tensor) -> Tensor:
            log_probs = batch.spread(per_action)
            loss = losses(log_probs).loss
            if reference is not None:
                # Without the ratio, the gradient would be that of the KL in the other direction.
                loss = loss + self.kl_coef * (log_probs - old(log_probs)).exp() * k3_estimator(log_probs, reference)
            if sampled is not None:
                loss = loss * importance_weights(old(log_probs), sampled)
            loss = torch.where(learned, loss, 0)
            return (loss / lengths if entry.mean_over == "episodes" else loss).sum()

        packed = batch.packed()
        loss = SequenceLoss(total, [len(row.wanted) for row in packed.rows], entry.per_token)
        output = model(packed, batch.actions(), config.temperature, True, loss, support=batch.support())
        log_probs = batch.spread(output.log_probs)
        if known is None:
            batch.store("log_probs", log_probs)
        return {
            "loss": output.loss,
            "clip_fraction": (losses(log_probs).clipped & batch.mask).sum(),
            "ratio": (log_probs - old(log_probs)).exp().where(batch.mask, 0).sum(),
            "entropy": batch.spread(output.entropy).sum(),
        }


@dataclass(frozen=True)
class ValueObjective(_PerAction):
    """The clipped value loss. It is also where values come from: episodes that have none keep those of this pass."""

    config: PPOConfig
    reward_baseline: float
    kl_coef: float

    def count(self, row: Group) -> int:
        """A reward that the actor is kept from would reach it through the critic, so that is kept from it too."""
        return _learned_actions(row, self.config)

    def sums(self, model: Callable[..., Tensor], rows: Sequence[Group]) -> dict[str, Tensor]:
        batch = EpisodeBatch(rows)
        values = model(batch.packed())
        if not batch.has("values"):
            batch.store("values", batch.spread(values.detach().cpu()))
        # Unlike the advantages, the returns follow from each episode alone.
        inputs = _advantage_inputs(batch, self.config, self.reward_baseline, self.kl_coef)
        old_values = inputs.values[batch.mask].to(values.device)
        returns = gae(inputs).returns[batch.mask].to(values.device)
        losses = clipped_value_loss(values, old_values, returns, self.config.cliprange_value)
        return {"loss": losses.where(inputs.mask[batch.mask].to(values.device), 0).sum()}


def _advantage_inputs(batch: EpisodeBatch, config: PPOConfig, baseline: float, kl_coef: float) -> AdvantageInputs:
    zeros = torch.zeros(batch.mask.shape)
    has_kl = batch.has("log_probs") and batch.has("reference_log_probs")
    return AdvantageInputs(
        scores=torch.stack([episode.score for episode in batch.episodes]),
        log_ratios=batch.padded("log_probs") - batch.padded("reference_log_probs") if has_kl else zeros,
        values=batch.padded("values") if config.has_critic else zeros,
        # In a group a masked episode's reward still counts, as in TRL.
        mask=_learned_mask(batch, config) if config.has_critic else batch.mask,
        group_size=config.group_size,
        reward_baseline=baseline,
        kl_coef=kl_coef,
        cliprange_reward=config.cliprange_reward,
        gamma=config.gamma,
        lam=config.lam,
        scale_rewards=config.reward_scaling,
    )
