"""The influence graph of a window of rows. An edge is the cosine of two rows' gradients.

Only its row sums are needed, and those are one product with the sum of the sketches. Lengths are left out, or a few
wrong labels, which have the longest gradients, would outvote the rest.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from d3.rows.sketches import unit

_CLEAR_MAJORITY = 0.65
_FEWEST_VOTES = 16


@dataclass(frozen=True)
class Direction:
    """Where the window's rows, or the target's, want the weights to go."""

    scales: Tensor  # [dim], Adam-like, so that no large feature decides alone
    total: Tensor  # [dim], the sum of their scaled unit sketches

    @classmethod
    def of(cls, window: Tensor, target: Tensor | None = None) -> "Direction":
        """Both are [rows, dim]."""
        squares = unit(window).square().mean(dim=0)
        scales = (squares + 0.1 * squares.mean() + 1e-30).rsqrt()
        return cls(scales, unit((window if target is None else target) * scales).sum(dim=0))

    def conflict(self, sketches: Tensor, are_included: bool = False) -> Tensor:
        """[rows], from -1 for a row that pulls the same way to 1. Rows that `are_included` lose their own vote."""
        own = unit(sketches * self.scales.to(sketches.device))
        total = self.total.to(sketches.device)
        return -(own * unit(total - own if are_included else total)).sum(dim=1)


def has_clear_majority(conflict: Tensor, longer: Tensor) -> bool:
    """Whether the pairs that the graph is surest of agree with it, whichever answer is longer. Both are [pairs].

    On people's labels the majority is often only for length, and putting off the rest would teach that alone.
    `longer` is 1 where the chosen answer is, -1 where the rejected one is, and 0 in a tie.
    """
    is_sure = conflict.abs() >= conflict.abs().median()
    agrees = (conflict[is_sure] < 0).double()
    longer = longer[is_sure]
    if len(agrees) < _FEWEST_VOTES:
        return False
    unequal = float((longer != 0).double().mean())
    share = variance = 0.0
    for side, weight in ((1, unequal / 2), (-1, unequal / 2), (0, 1 - unequal)):
        votes = agrees[longer == side]
        rate = (float(votes.sum()) + 1) / (len(votes) + 2)
        share += weight * rate
        variance += weight**2 * rate * (1 - rate) / (len(votes) + 2)
    return share - math.sqrt(variance) > _CLEAR_MAJORITY


def veto_threshold(conflict: Tensor, share: float) -> float:
    """The conflict that only this `share` of the rows exceed, and no row that pulls with the rest."""
    return max(0.0, float(torch.quantile(conflict, 1 - share)))
