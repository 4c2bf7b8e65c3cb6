"""An order in which the steps' noise cancels as it goes, and which leans toward the advantage matrix."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from d3.solvers import Matrix

_MEMORY = 0.9  # of the running sum: training works off old noise, at about the pace of Adam's momentum
_MERIT_WEIGHT = 1.5  # in standard deviations of the steps' overlaps
_FLOOR = 1e-3


def whitener(gradient: Tensor) -> Callable[[], Tensor]:
    """The square root of an Adam-like preconditioner, from one gradient's mean squares by row and by column.

    It needs no optimizer state, which ZeRO shards and which a first window does not have.
    """
    squares = gradient.square()
    mean = squares.mean()
    if mean == 0:  # an unused branch: its scale is not known, and any guess could drown the rest
        return lambda: mean
    if gradient.ndim != 2:
        return lambda: mean**-0.25
    rows, columns = ((squares.mean(dim, keepdim=True) / mean + _FLOOR) ** -0.25 for dim in (1, 0))
    return lambda: rows * (columns * mean**-0.25)


def balanced_order(steps: Matrix, advantage: Matrix, counts: Matrix) -> list[int]:
    """Greedy herding: next comes the batch that best cancels the recent ones. `steps` is [L, k], a sketch each.

    Steps count by their direction alone, as clipping and Adam leave little of their length. So a batch with few
    tokens or a long gradient is mostly noise, and should wait until the learning rate has fallen.
    """
    lengths = np.maximum(np.linalg.norm(steps, axis=1), 1e-300)
    directions = steps / lengths[:, None]
    centred = directions - directions.mean(axis=0)
    overlaps = centred @ centred.T
    overlaps /= overlaps[~np.eye(len(steps), dtype=bool)].std() + 1e-6
    wins = np.sign(advantage).sum(axis=1)  # by sign, since a few sharp batches would swamp the sums
    wish = _MERIT_WEIGHT * _standardised(_standardised(wins) + _standardised(counts) - _standardised(np.log(lengths)))
    running, order = np.zeros(len(steps)), list[int]()
    for _ in steps:
        cost = running - wish
        cost[order] = np.inf
        order.append(int(cost.argmin()))
        running = _MEMORY * running + overlaps[order[-1]]
    return order


def _standardised(values: Matrix) -> Matrix:
    return (values - values.mean()) / (values.std() + 1e-9)
