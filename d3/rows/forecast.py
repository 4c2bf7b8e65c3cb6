"""Carries what is known of the window's rows over to others, by the tokens that they share.

A row has no gradient until its pass, and a forecast needs none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from d3.rows.sketches import unit

_BUCKETS = 1024
_MOST_KNOWN = 1024  # rows; the cost grows with their cube
_RIDGE = 0.5  # beside features of length 1
_BEST_SHARE = 0.05
_COMMON_SHARE = 0.1


def content(sequences: Sequence[Tensor]) -> Tensor:
    """Hashed counts of all a row's tokens, whatever its label says of them."""
    return unit(_counts(torch.cat(list(sequences))))


def labelled_content(sequences: Sequence[Tensor], answers: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Those, and the same of its `answers`, each with the sign of its label."""
    labelled = torch.stack([sign * _counts(ids) for ids, sign in answers]).sum(dim=0)
    return unit(torch.cat([content(sequences), unit(labelled)]))


def _counts(ids: Tensor) -> Tensor:
    return torch.bincount(ids % _BUCKETS, minlength=_BUCKETS).float().sqrt()


class Forecast(NamedTuple):
    """Ridge regression of a value on rows' features."""

    weights: Tensor  # [features]
    center: Tensor  # [features]
    mean: Tensor  # of the values
    error: Tensor  # the root mean square, leaving one row out

    @classmethod
    def of(cls, features: Tensor, values: Tensor) -> "Forecast":
        """From [rows, features] and [rows], the newest last."""
        values = values[-_MOST_KNOWN:]
        center = features[-_MOST_KNOWN:].mean(dim=0)
        known = features[-_MOST_KNOWN:] - center
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(known @ known.T + _RIDGE * torch.eye(len(known))))
        dual = inverse @ (values - values.mean())
        residuals = dual / (inverse.diagonal() - 1 / (_RIDGE * len(known)))  # the mean is fitted too
        return cls(known.T @ dual, center, values.mean(), residuals.square().mean().sqrt())

    def __call__(self, features: Tensor, shrinkage: float = 1.0) -> Tensor:
        """[rows, features] -> [rows]."""
        return self.mean + shrinkage * (features - self.center) @ self.weights


def excess_conflict(forecast: Forecast, upcoming: Tensor, kinds: Tensor, reliability: float) -> Tensor:
    """[rows]: above 0 for those that are clearly worse for the target than the best, and highest for the worst.

    "Clearly" is beside the forecast's error and the target's `reliability`, so noise in either moves nothing.
    Every kind loses the same share, which is the least that any common one would.
    """
    conflict = forecast(upcoming, reliability)
    groups = [kinds == kind for kind in kinds.unique()]
    common = [group for group in groups if group.float().mean() >= _COMMON_SHARE]
    share = min(_clearly_worse(conflict[group], forecast.error) for group in common)
    excess = torch.zeros_like(conflict)
    for group in groups:
        places = conflict[group].argsort(stable=True).argsort()
        excess[group] = (places + 0.5) / len(places) - (1 - share)
    return excess


def _clearly_worse(conflict: Tensor, error: Tensor) -> float:
    """The share of such rows. One that helps half as much as the best is none."""
    best = torch.quantile(conflict, _BEST_SHARE)
    return float((conflict > torch.maximum(best + error, best / 2)).float().mean())
