"""From an advantage matrix to an order. S[i, j] > 0 says that batch i should come before batch j."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Matrix = NDArray[np.float64]
_SWAPS_PER_PAIR = 5


def violation_cost(advantage: ArrayLike, order: Sequence[int]) -> float:
    """The sum of max(0, S[i, j]) over the pairs that have j before i."""
    return float(np.tril(_wishes(advantage)[np.ix_(order, order)], -1).sum())


def row_sum_order(advantage: ArrayLike) -> list[int]:
    return np.argsort(-_square(advantage).sum(axis=1), kind="stable").tolist()


def greedy_insertion_order(advantage: ArrayLike) -> list[int]:
    """Takes the batches as they came, and puts each where it adds the least cost; in a tie, last."""
    net, order = _net_wishes(advantage), list[int]()
    for batch in range(len(net)):
        costs = np.concatenate([[0], np.cumsum(net[batch, order])])
        order.insert(len(order) - int(costs[::-1].argmin()), batch)
    return order


def random_swap_order(advantage: ArrayLike, swaps: int | None = None, seed: int = 0) -> list[int]:
    """Random-Swap Refinement: from the row-sum order, try random swaps and keep those that lower the cost."""
    net, order = _net_wishes(advantage), np.array(row_sum_order(advantage), dtype=int)
    if len(order) > 1:
        tries = _SWAPS_PER_PAIR * len(order) ** 2 if swaps is None else swaps
        for early, late in np.sort(np.random.default_rng(seed).integers(len(order), size=(tries, 2))).tolist():
            if swap_change(net, order, early, late) < 0:
                order[[early, late]] = order[[late, early]]
    return order.tolist()


def swap_change(net: Matrix, order: NDArray[np.int_], early: int, late: int) -> float:
    """What swapping two places adds to the cost. Only their pairs with the batches between them turn round."""
    first, second, between = order[early], order[late], order[early + 1 : late]
    return net[first, second] + net[first][between].sum() - net[second][between].sum()


def cyclic_share(advantage: ArrayLike) -> float:
    """The share of triples whose three preferences go round in a circle. A plain sort has 0, pure noise 1/4."""
    before = (_square(advantage) > 0).astype(float)
    return float(np.trace(before @ before @ before)) / 3 / max(math.comb(len(before), 3), 1)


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
