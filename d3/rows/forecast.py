"""Carries the conflict of trained rows over to those that are yet to come, by the tokens that they share.

A row has no gradient until its pass, and a forecast puts it off without spending one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from d3.rows.sketches import unit

_BUCKETS = 1024
_RIDGE = 0.5  # beside features of length 1
_BEST_SHARE = 0.05


def features(sequences: Sequence[Tensor], answers: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Hashed counts of all a row's tokens, and of its `answers`, each with the sign of its label."""
    labelled = torch.stack([sign * _counts(ids) for ids, sign in answers]).sum(dim=0)
    return unit(torch.cat([unit(_counts(torch.cat(list(sequences)))), unit(labelled)]))


def _counts(ids: Tensor) -> Tensor:
    return torch.bincount(ids % _BUCKETS, minlength=_BUCKETS).float().sqrt()


def foreseen_conflicts(known: Tensor, conflict: Tensor, upcoming: Tensor, reliability: float) -> Tensor:
    """[upcoming rows]: by how much each is clearly worse than the best of them; 0 or less where that is not clear.

    It is kernel ridge regression on the `known` rows' features. "Clearly" is beside its leave-one-out error, so a
    forecast without skill moves nothing. Its differences shrink with the target's `reliability`.
    """
    mean = known.mean(dim=0)
    known = known - mean
    kernel = known @ known.T + _RIDGE * torch.eye(len(known))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    weights = inverse @ (conflict - conflict.mean())
    # Centring ties the rows together, and their mean is fitted too.
    error = (weights / (inverse.diagonal() - 1 / (_RIDGE * len(known)))).square().mean().sqrt()
    forecast = conflict.mean() + reliability * (upcoming - mean) @ (known.T @ weights)
    best = torch.quantile(forecast, _BEST_SHARE)
    return forecast - torch.maximum(best + error, best / 2)  # a row that helps half as much as the best stays
