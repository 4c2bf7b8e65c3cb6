"""What the layers of one run share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.statistics import TABLE_SIZE, inverse_frequencies
from data_utils.dedup.runners import Runner
from data_utils.dedup.shards import Rules, ShardSet

_TOKENS_PER_TASK = 2**23


class Statistics(NamedTuple):
    """In how many rows each token stands. An index freezes them, since its keys depend on them."""

    url: str
    rows: int

    def weights(self) -> Array:
        return store.ArrayFile(self.url)["weights"]

    def weight_of(self, count: float) -> float:
        return float(inverse_frequencies(np.array(count), self.rows))

    @classmethod
    def of(cls, shards: ShardSet, url: str) -> "Statistics":
        counts = np.zeros(TABLE_SIZE, np.int64)
        for file in (shard.open() for shard in shards.shards):
            counts[file.view("counted")] += file.view("counts")
        store.write_arrays(url, {"weights": inverse_frequencies(counts, shards.rows)})
        return cls(url, shards.rows)


@dataclass
class Job:
    """Rows are numbered through the evaluation sets, then the index, then the inputs. Only the last can be removed."""

    rules: Rules
    runner: Runner
    folder: str  # named by the shards and the rules, so whatever it holds may be reused
    shards: ShardSet
    statistics: Statistics
    first_indexed: int = 0
    first_input: int = 0
    notes: list[str] = field(default_factory=list)
    key_tables: list[str] = field(default_factory=list)  # those that have been written

    def tasks_of(self, pairs: Array) -> Iterator[Array]:
        """Pairs sorted by their first column, in runs whose rows a task can hold. A row's pairs stay together."""
        is_new = np.concatenate([[True], (pairs[1:, :2] != pairs[:-1, :2]).any(axis=1)])[: len(pairs)]
        work = np.cumsum((self.shards.lengths[pairs[:, :2]].sum(axis=1) + 50) * is_new) // _TOKENS_PER_TASK
        edges = np.unique(pairs[:, 0].searchsorted(pairs[np.flatnonzero(np.diff(work)) + 1, 0]))
        return filter(len, np.split(pairs, edges))
