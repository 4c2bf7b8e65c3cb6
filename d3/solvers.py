"""From an advantage matrix to an order. S[i, j] > 0 says that batch i should come before batch j."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Matrix = NDArray[np.float64]
_SWAPS_PER_PAIR = 5
_MEMORY = 0.9  # of the running sum: training works off old noise, at about the pace of Adam's momentum
_MERIT_WEIGHT = 1.5  # in standard deviations of the steps' overlaps
_FLOOR = 1e-3


def violation_cost(advantage: ArrayLike, order: Sequence[int]) -> float:
    """The sum of max(0, S[i, j]) over the pairs that have j before i."""
    return float(np.tril(_wishes(advantage)[np.ix_(order, order)], -1).sum())


def row_sum_order(advantage: ArrayLike) -> list[int]:
    """By descending row sums."""
    return np.argsort(-_square(advantage).sum(axis=1), kind="stable").tolist()


def greedy_insertion_order(advantage: ArrayLike) -> list[int]:
    """Takes the batches as they came, and puts each where it adds the least cost; in a tie, last."""
    net = _net_wishes(advantage)
    order: list[int] = []
    for batch in range(len(net)):
        costs = np.concatenate([[0], np.cumsum(net[batch, order])])
        order.insert(len(order) - int(costs[::-1].argmin()), batch)
    return order


def random_swap_order(advantage: ArrayLike, swaps: int | None = None, seed: int = 0) -> list[int]:
    """Random-Swap Refinement: from the row-sum order, try random swaps and keep those that lower the cost."""
    net = _net_wishes(advantage)
    order = np.array(row_sum_order(advantage), dtype=int)
    if len(order) > 1:
        tries = _SWAPS_PER_PAIR * len(order) ** 2 if swaps is None else swaps
        for early, late in np.sort(np.random.default_rng(seed).integers(len(order), size=(tries, 2))).tolist():
            if swap_change(net, order, early, late) < 0:
                order[[early, late]] = order[[late, early]]
    return order.tolist()


def swap_change(net: Matrix, order: NDArray[np.int_], early: int, late: int) -> float:
    """What swapping two places adds to the cost. Only their pairs with the batches between them turn round."""
    first = order[early]
    second = order[late]
    between = order[early + 1 : late]
    return net[first, second] + net[first][between].sum() - net[second][between].sum()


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
    running = np.zeros(len(steps))
    order: list[int] = []
    for _ in steps:
        cost = running - wish
        cost[order] = np.inf
        order.append(int(cost.argmin()))
        running = _MEMORY * running + overlaps[order[-1]]
    return order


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


def cyclic_share(advantage: ArrayLike) -> float:
    """The share of triples whose three preferences go round in a circle. A plain sort has 0, pure noise 1/4."""
    before = (_square(advantage) > 0).astype(float)
    return float(np.trace(before @ before @ before)) / 3 / max(math.comb(len(before), 3), 1)


def _standardised(values: Matrix) -> Matrix:
    return (values - values.mean()) / (values.std() + 1e-9)


def _square(advantage: ArrayLike) -> Matrix:
    matrix = np.asarray(advantage, dtype=np.float64)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not np.isfinite(matrix).all():
        raise ValueError(f"An advantage matrix is square and finite; this one has the shape {matrix.shape}.")
    return matrix


def _wishes(advantage: ArrayLike) -> Matrix:
    return np.maximum(_square(advantage), 0)


def _net_wishes(advantage: ArrayLike) -> Matrix:
    """[i, j]: what it costs more to have j before i than i before j."""
    wishes = _wishes(advantage)
    return wishes - wishes.T
