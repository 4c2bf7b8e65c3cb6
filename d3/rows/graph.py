"""The influence graph of a window of rows. An edge is the cosine of two rows' gradients.

Only its row sums are needed, and those are one product with the sum of the sketches. Lengths are left out, or a few
wrong labels, which have the longest gradients, would outvote the rest.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from d3.rows.sketches import unit

_CLEAR_MAJORITY = 0.58
_FEWEST_VOTES = 16
_LEAST_OF_USUAL = 1 / 3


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

    def reliability(self, window: Tensor, target: Tensor) -> float:
        """The share of the differences in conflict that another draw of the target's rows would show too.

        It is the correlation between two halves of the target, with the Spearman-Brown correction.
        """
        if min(len(target), len(window)) < 2:
            return 0.0
        halves = [replace(self, total=unit(target[start::2] * self.scales).sum(dim=0)) for start in (0, 1)]
        correlation = float(torch.corrcoef(torch.stack([half.conflict(window) for half in halves]))[0, 1])
        return 2 * correlation / (1 + correlation) if correlation > 0 else 0.0


def has_clear_majority(conflict: Tensor, longer: Tensor, had_one: bool) -> bool:
    """Whether the labels mostly follow the graph, both where it prefers the longer answer and where the shorter.

    On people's labels the majority is often only for length. Both tensors are [pairs], and `longer` is 1 where the
    chosen answer is, -1 where the rejected one is, and 0 in a tie. If it `had_one`, less proof is needed.
    """
    agrees = conflict < 0
    preferred = torch.where(agrees, longer, -longer)
    return all(
        len(votes) >= _FEWEST_VOTES
        and float(votes.double().mean()) - (0 if had_one else 0.5 / math.sqrt(len(votes))) > _CLEAR_MAJORITY
        for votes in (agrees[preferred <= 0], agrees[preferred >= 0])
    )


def veto_thresholds(conflict: Tensor, longer: Tensor, share: float) -> list[float]:
    """For `longer` of -1, 0 and 1: the conflict that at most this `share` of such pairs exceed.

    All three lose the same share, or vetoes would change how often the longer answer wins.
    """
    # A wrong label mirrors a right one, while a pair that is merely hard lies near 0.
    floor = _LEAST_OF_USUAL * float(conflict.abs().median())
    groups = [conflict[longer == side] for side in (-1, 0, 1)]
    groups = [group if len(group) >= _FEWEST_VOTES else conflict for group in groups]
    share = min(share, *(float((group > floor).double().mean()) for group in groups[::2]))
    return [max(floor, float(torch.quantile(group, 1 - share))) for group in groups]
