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
from training.rollout.episodes import EpisodeBatch, Group, PerToken, group_tokens


def set_advantages(groups: Sequence[Group], config: PPOConfig, reward_baseline: float, kl_coef: float) -> None:
    """Give it the whole pool, so that the advantages do not depend on how that is cut into batches."""
    batch = EpisodeBatch(groups)
    estimate = ADVANTAGE_ESTIMATORS[config.advantage].function
    batch.store("advantages", estimate(_advantage_inputs(batch, config, reward_baseline, kl_coef)))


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
        batch.store(self.name, batch.spread(model(batch.packed(), batch.actions(), self.temperature).log_probs.cpu()))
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
        return len(row) if POLICY_LOSSES[self.config.loss_type].mean_over == "episodes" else super().count(row)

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
        lengths = batch.mask.sum(dim=1, keepdim=True)

        def summed(per_token: Tensor) -> Tensor:
            of_actions = torch.where(batch.mask, per_token, 0)
            return (of_actions / lengths if entry.mean_over == "episodes" else of_actions).sum()

        def old(log_probs: Tensor) -> Tensor:
            return log_probs.detach() if known is None else known

        def losses(log_probs: Tensor) -> TokenLosses:
            return policy_loss(PolicyInputs(log_probs, old(log_probs), advantages, batch.mask, config.cliprange))

        def total(per_action: Tensor) -> Tensor:
            log_probs = batch.spread(per_action)
            loss = losses(log_probs).loss
            if reference is not None:
                # Without the ratio, the gradient would be that of the KL in the other direction.
                loss = loss + self.kl_coef * (log_probs - old(log_probs)).exp() * k3_estimator(log_probs, reference)
            return summed(loss if sampled is None else loss * importance_weights(old(log_probs), sampled))

        packed = batch.packed()
        loss = SequenceLoss(total, [len(row.wanted) for row in packed.rows], entry.per_token)
        output = model(packed, batch.actions(), config.temperature, True, loss)
        log_probs = batch.spread(output.log_probs)
        if known is None:
            batch.store("log_probs", log_probs)
        return {
            "loss": output.loss,
            "clip_fraction": summed(losses(log_probs).clipped),
            "ratio": summed((log_probs - old(log_probs)).exp()),
            "entropy": summed(batch.spread(output.entropy)),
        }


@dataclass(frozen=True)
class ValueObjective(_PerAction):
    """The clipped value loss. It is also where values come from: episodes that have none keep those of this pass."""

    config: PPOConfig
    reward_baseline: float
    kl_coef: float

    def sums(self, model: Callable[..., Tensor], rows: Sequence[Group]) -> dict[str, Tensor]:
        batch = EpisodeBatch(rows)
        values = model(batch.packed())
        if not batch.has("values"):
            batch.store("values", batch.spread(values.detach().cpu()))
        # Unlike the advantages, the returns follow from each episode alone.
        inputs = _advantage_inputs(batch, self.config, self.reward_baseline, self.kl_coef)
        old_values = inputs.values[batch.mask].to(values.device)
        returns = gae(inputs).returns[batch.mask].to(values.device)
        return {"loss": clipped_value_loss(values, old_values, returns, self.config.cliprange_value).sum()}


def _advantage_inputs(batch: EpisodeBatch, config: PPOConfig, baseline: float, kl_coef: float) -> AdvantageInputs:
    zeros = torch.zeros(batch.mask.shape)
    return AdvantageInputs(
        scores=torch.stack([episode.score for episode in batch.episodes]),
        log_ratios=batch.padded("log_probs") - batch.padded("reference_log_probs") if batch.has("log_probs") else zeros,
        values=batch.padded("values") if config.has_critic else zeros,
        mask=batch.mask,
        group_size=config.group_size,
        reward_baseline=baseline,
        kl_coef=kl_coef,
        cliprange_reward=config.cliprange_reward,
        gamma=config.gamma,
        lam=config.lam,
    )
