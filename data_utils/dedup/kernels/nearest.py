"""Keeps the best few of each query's neighbours, in whatever order they are found."""

import numpy as np

from data_utils.dedup.kernels.hashing import Array, inner

NONE = np.uint64(2**64 - 1)


@inner
def keep_lowest(lowest: Array, queries: Array, values: Array) -> None:
    """Enters each value in its query's sorted row of `lowest`, which starts full of NONE."""
    last = lowest.shape[1] - 1
    for at in range(len(values)):
        query = queries[at]
        if values[at] < lowest[query, last]:
            rank = last
            while rank and values[at] < lowest[query, rank - 1]:
                lowest[query, rank] = lowest[query, rank - 1]
                rank -= 1
            lowest[query, rank] = values[at]
