"""A reward model's held-out scores, and the scale that they give it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from data_utils.batching import last_token, pack
from training.engine.ranks import Ranks
from training.engine.trained_model import TrainedModel
from training.engine.weights import Finer, Weights
from training.models.passes import passes_alone
from training.models.wrappers import ScalarModel
from training.objectives.preference import packed_tokens
from training.objectives.reward import pair_sums
from training.trainer.loop import Metrics

Scores = list[list[float]]  # by group: the chosen answer's, the rejected one's, and any others

_LEAST_SPREAD = 1e-6  # below it, scores differ by rounding alone


@torch.no_grad()
def group_scores(
    weights: Weights[ScalarModel], ranks: Ranks, batch_size: int, groups: Sequence[Sequence[Tensor]]
) -> Scores:
    """The sequences of a group share their prompt. Each replica scores its share, and every rank gets all."""
    # In pairs where no prefix is shared, so that a pass is no larger than one of training's.
    size = max(map(len, groups)) if weights.model.shares_prefixes else 2
    parts = [(at, start) for at, group in enumerate(groups) for start in range(0, len(group), size)]
    own = {f"{at} {start}": groups[at][start : start + size] for at, start in parts[ranks.replica :: ranks.replicas]}
    found: dict[str, Tensor] = {}
    with weights.reading() as model:
        for batch in passes_alone(list(own), lambda name: packed_tokens(own[name]), batch_size, weights.model):
            flat = model(pack([list(map(last_token, own[name])) for name in batch])).cpu()
            found.update(zip(batch, flat.split([len(own[name]) for name in batch]), strict=True))
    found = ranks.merge(found)
    scores: Scores = [[] for _ in groups]
    for at, start in parts:
        scores[at] += found[f"{at} {start}"].tolist()
    return scores


def pair_metrics(scores: Scores, gain: float) -> Metrics:
    """An evaluation's, of the real pairs alone."""
    sums = pair_sums(gain * _pairs(scores))
    return {f"eval_{name}": float(total) / len(scores) for name, total in sums.items()}


class Scale(NamedTuple):
    """Gives real answers a mean of 0 and a standard deviation of 1.

    The loss leaves their level free, and their spread grows with training. PPO's KL weight is in this unit.
    """

    mean: float
    spread: float

    @classmethod
    def of(cls, scores: Scores) -> "Scale":
        """One score that has overflowed must not make all later ones NaN."""
        pairs = _pairs(scores)
        if not pairs.isfinite().any():
            return cls(0.0, 1.0)
        spread, mean = map(float, torch.std_mean(pairs[pairs.isfinite()], correction=0))
        return cls(mean, spread if spread > _LEAST_SPREAD else 1.0)

    @property
    def offset(self) -> float:
        return self.mean / self.spread

    def applied_to(self, scores: Scores) -> Scores | None:
        """None if one is not finite."""
        standard = [[(score - self.mean) / self.spread for score in group] for group in scores]
        return standard if all(math.isfinite(score) for group in standard for score in group) else None

    def in_weights(self, trained: TrainedModel[ScalarModel], logit_scale: float) -> Finer:
        """The weights to save. The head itself is divided, so that plain Transformers gives the same scale."""
        trained.model.offset.fill_(self.offset)
        trained.model.logit_scale.fill_(logit_scale)
        with trained.weights.reading() as model:
            whole = zip(trained.model.head.parameters(), model.head.parameters(), strict=True)
            head = {own: gathered.detach().float().clone() for own, gathered in whole}

        def value(parameter: nn.Parameter) -> Tensor | None:
            master = trained.master(parameter)
            return (head[parameter] if master is None else master) / self.spread if parameter in head else master

        return value


def _pairs(scores: Scores) -> Tensor:
    return torch.tensor([group[:2] for group in scores], dtype=torch.float64)
