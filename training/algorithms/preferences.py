"""Losses on answers that were judged beforehand. The caller sums them and divides once by the whole step's count."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# A mean log-prob that has rounded to 0 would have infinite odds.
_HIGHEST_LOG_PROB = -1e-7
# The KTO paper wants the desirable answers to weigh between these multiples of the undesirable ones.
_BALANCED = (1, 4 / 3)


class PreferenceInputs(NamedTuple):
    """Tensors are [pairs, 2], the chosen answer first. Log-probs are sums over an answer's tokens."""

    log_probs: Tensor
    reference_log_probs: Tensor | None
    lengths: Tensor
    beta: float
    gamma: float = 0.0  # SimPO's margin

    @property
    def log_ratios(self) -> Tensor:
        assert self.reference_log_probs is not None
        return self.log_probs - self.reference_log_probs

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.lengths

    @property
    def rewards(self) -> Tensor:
        """The implicit rewards: DPO's, or without a reference SimPO's."""
        return self.beta * (self.mean_log_probs if self.reference_log_probs is None else self.log_ratios)


def pairwise_loss(chosen_scores: Tensor, rejected_scores: Tensor) -> Tensor:
    """Bradley-Terry: the negative log-probability that the chosen answer wins. All are [pairs]."""
    return -functional.logsigmoid(chosen_scores - rejected_scores)


def dpo_loss(inputs: PreferenceInputs) -> Tensor:
    """Bradley-Terry on the implicit rewards, [pairs]."""
    return pairwise_loss(*inputs.rewards.unbind(dim=1))


def ipo_loss(inputs: PreferenceInputs) -> Tensor:
    """The squared distance of the margin from 1 / (2 beta), [pairs]. As in TRL, log-ratios are means over tokens."""
    chosen, rejected = (inputs.log_ratios / inputs.lengths).unbind(dim=1)
    return (chosen - rejected - 0.5 / inputs.beta).square()


def simpo_loss(inputs: PreferenceInputs) -> Tensor:
    """Bradley-Terry on beta times the mean log-probs, which the chosen answer must lead by gamma, [pairs]."""
    chosen, rejected = inputs.rewards.unbind(dim=1)
    return pairwise_loss(chosen, rejected + inputs.gamma)


def orpo_loss(inputs: PreferenceInputs) -> Tensor:
    """The chosen answer's mean cross-entropy, plus beta times Bradley-Terry on the log-odds, [pairs]."""
    log_probs = inputs.mean_log_probs
    log_odds = log_probs - (-log_probs.clamp(max=_HIGHEST_LOG_PROB).expm1()).log()
    return inputs.beta * pairwise_loss(*log_odds.unbind(dim=1)) - log_probs[:, 0]


class KTOWeights(NamedTuple):
    """Of the loss on a desirable answer, and on an undesirable one."""

    desirable: float = 1.0
    undesirable: float = 1.0

    @classmethod
    def balancing(cls, desirable_rows: int, undesirable_rows: int) -> "KTOWeights":
        """The rarer label's weight rises just enough to balance the data."""
        if not (desirable_rows and undesirable_rows):
            return cls()
        ratio = desirable_rows / undesirable_rows
        return cls(max(1.0, _BALANCED[0] / ratio), max(1.0, ratio / _BALANCED[1]))

    def balance(self, desirable_rows: int, undesirable_rows: int) -> bool:
        """Whether they do, to within the rounding of a weight that was typed."""
        ratio = self.desirable * desirable_rows / (self.undesirable * undesirable_rows)
        return math.isclose(ratio, min(max(ratio, _BALANCED[0]), _BALANCED[1]), rel_tol=0.01)


def kto_loss(log_ratios: Tensor, is_desirable: Tensor, kl: float, beta: float, weights: KTOWeights) -> Tensor:
    """How far each answer is from a sure gain over the reference point `kl`, or from a sure loss. All are [answers]."""
    gain = beta * (log_ratios - kl)
    return torch.where(is_desirable, weights.desirable * (-gain).sigmoid(), weights.undesirable * gain.sigmoid())
