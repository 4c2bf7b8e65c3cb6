"""Mixes sources in given proportions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from data_utils.errors import DataError

_MOST_GROWTH = 100


def blended_counts(rows: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Each source's rows in the shortest epoch that has the weights' proportions and leaves no row out."""
    scale = max(count / weight for count, weight in zip(rows, weights, strict=True))
    wanted = [scale * weight if count else 0 for count, weight in zip(rows, weights, strict=True)]
    if sum(wanted) > _MOST_GROWTH * sum(rows):
        raise DataError(
            f"With these --data_weights, an epoch that holds every row is over {_MOST_GROWTH} times the data. "
            "Give the largest source more weight, or use a part of it."
        )
    return [round(count) for count in wanted]


def blended_order(rows: Sequence[int], counts: Sequence[int], seed: int) -> NDArray[np.int64]:
    """Indexes into the sources laid end to end: whole passes, then a seeded sample for the rest."""
    pieces, start = [], 0
    for source, (available, count) in enumerate(zip(rows, counts, strict=True)):
        if available:
            passes, rest = divmod(count, available)
            sample = np.random.default_rng([abs(seed), source]).permutation(available)[:rest]
            pieces += [start + np.tile(np.arange(available), passes), start + np.sort(sample)]
        start += available
    return np.concatenate(pieces)
