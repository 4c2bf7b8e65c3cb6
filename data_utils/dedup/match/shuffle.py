"""Takes pairs from the partitions of the key space to the tasks that judge their later rows, through files."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels.hashing import U64, Array, bounds_of, joined

_PAIRS_PER_TASK = 2**19
_FEWEST_PAIRS = 2**13
_TASKS_WANTED = 8


class Spill(NamedTuple):
    """A file of pairs, sorted by their later row."""

    url: str
    counts: Array  # by that row's shard


def encode(later: Array, earlier: Array) -> Array:
    """A pair as one number, which sorts by the later row."""
    return later.astype(np.uint64) << U64(32) | earlier.astype(np.uint64)


def decode(codes: Array) -> Array:
    """The later and the earlier row of each: [pairs, 2]."""
    return np.stack([codes >> U64(32), codes & U64(2**32 - 1)], axis=1).astype(np.int64)


def distinct(values: Array) -> Array:
    """By sorting, which for such hashes is several times as fast as `np.unique`."""
    values = np.sort(values, axis=None)
    return values[np.concatenate([[True], values[1:] != values[:-1]])[: len(values)]]


def spill(url: str, shard_bounds: Array, pairs: Array, **beside: Array) -> Spill:
    """`pairs` are encoded and sorted."""
    bounds = pairs.searchsorted(shard_bounds.astype(np.uint64) << U64(32)).astype(np.int64)
    store.write_arrays(url, {"pairs": pairs, "bounds": bounds, **beside})
    return Spill(url, np.diff(bounds))


def divide(spills: Sequence[Spill]) -> Iterator[range]:
    """Runs of shards that each have one task's worth of pairs."""
    totals = bounds_of(sum(each.counts for each in spills) if spills else [])
    size = min(max(totals[-1] // _TASKS_WANTED, _FEWEST_PAIRS), _PAIRS_PER_TASK)
    edges = [0, *(np.flatnonzero(np.diff(totals[:-1] // size)) + 1).tolist(), len(totals) - 1]
    return (range(start, end) for start, end in pairwise(edges) if totals[end] > totals[start])


def files_for(spills: Sequence[Spill], shards: range) -> list[str]:
    return [each.url for each in spills if each.counts[shards.start : shards.stop].any()]


def collect(urls: Sequence[str], shards: range, name: str = "pairs") -> Array:
    """One column of all that the files have for these shards."""

    def part(file: store.ArrayFile) -> Array:
        return np.array(file.view(name, *file.view("bounds")[[shards.start, shards.stop]].tolist()))

    return joined((part(store.ArrayFile(url)) for url in urls), np.uint64)
