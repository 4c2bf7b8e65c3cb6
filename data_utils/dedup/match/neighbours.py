"""Nearest neighbours by FAISS. It holds 8-bit codes beyond a small size; the caller rescores what it finds."""

import math
from collections.abc import Callable, Iterable

import faiss
import numpy as np

from data_utils.dedup.kernels.hashing import Array

NEIGHBOURS = 16
FLAT_UP_TO = 20_000
_MOST_LISTS = 1024
_VECTORS_PER_LIST = 50
_PROBES = 16  # FAISS's default of 1 misses a fifth of the neighbours
_QUANTISING_ERROR = 0.02

Vectors = Callable[[], Iterable[tuple[Array, Array]]]  # rows with their vectors, in pieces, anew on each call


def search(stored: Vectors, count: int, queries: Vectors, lowest: float, threads: int | None) -> tuple[Array, Array]:
    """Pairs of a query and a neighbour of about `lowest` or more, and the queries that may have more of them."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(threads or before)
    try:
        index = _index(stored, count)
        for rows, vectors in stored():
            index.add_with_ids(vectors.astype(np.float32), rows)
        pairs = [np.empty((0, 2), np.int64)]
        crowded = [np.empty(0, np.int64)]
        for rows, vectors in queries():
            scores, found = index.search(vectors.astype(np.float32), NEIGHBOURS + 1)
            is_close = (scores >= lowest - _QUANTISING_ERROR) & (found >= 0)
            query, rank = np.nonzero(is_close & (found != rows[:, None]))
            pairs.append(np.stack([rows[query], found[query, rank]], axis=1))
            crowded.append(rows[is_close[:, -1]])
    finally:
        faiss.omp_set_num_threads(before)  # PyTorch shares the setting, and its rounding depends on it
    return np.concatenate(pairs), np.concatenate(crowded)


def _index(stored: Vectors, count: int) -> faiss.Index:
    width = next(iter(stored()))[1].shape[1]
    if count <= FLAT_UP_TO:
        return faiss.IndexIDMap(faiss.IndexFlatIP(width))
    lists = max(min(_MOST_LISTS, round(2 * math.sqrt(count)), count // _VECTORS_PER_LIST), 1)
    index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    # Rows spread evenly, whatever pieces they come in.
    step = max(count // (lists * _VECTORS_PER_LIST), 1)
    seen = 0
    sample = []
    for _, vectors in stored():
        sample.append(vectors[-seen % step :: step].astype(np.float32))
        seen += len(vectors)
    index.train(np.concatenate(sample))
    faiss.extract_index_ivf(index).nprobe = _PROBES
    return index
