"""Deduplication that tightens as training goes on. Its budget is a share of the verified duplicates alone."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_utils.batching import epoch_batches

# Up to each share of the run, this share of the duplicates is left out. After the last, all but the best of a cluster.
_BUDGETS = ((0.1, 0.525), (0.8, 0.675))


class DedupSchedule:
    """Which training rows are allowed, at each point of a run."""

    def __init__(self, rows: Mapping[str, NDArray[Any]], seed: int) -> None:
        """Each training row's `sample`, `cluster`, `quality` and `score`, which is 0 unless it is a duplicate."""
        samples, first, of_row = np.unique(rows["sample"], return_index=True, return_inverse=True)
        clusters, qualities, scores = (rows[name][first] for name in ("cluster", "quality", "score"))
        duplicates = np.random.default_rng(seed).permutation(np.flatnonzero(scores > 0))
        duplicates = duplicates[np.argsort(-scores[duplicates], kind="stable")]  # the closest copies go first
        allowed = np.ones((len(_BUDGETS) + 1, len(samples)), bool)
        for stretch, (_, budget) in enumerate(_BUDGETS):
            allowed[stretch, duplicates[: round(budget * len(duplicates))]] = False
        ranked = np.lexsort((scores, -qualities, clusters))
        allowed[-1, ranked[1:]] = clusters[ranked[1:]] != clusters[ranked[:-1]]
        self._allowed = allowed[:, of_row]
        self._seed = seed

    def allowed(self, progress: float) -> NDArray[np.bool_]:
        """[rows], once the share `progress` of the run is done."""
        return self._allowed[sum(progress >= until for until, _ in _BUDGETS)]

    def batches(self, batch_size: int, epochs: int | None, max_steps: int | None) -> Iterator[list[int]]:
        """The usual shuffles, less the rows that are left out just then. The nearer limit measures progress."""
        rows = self._allowed.shape[1]
        steps = 0
        for epoch in range(epochs) if epochs else count():
            batch: list[int] = []
            for place, row in enumerate(epoch_batches(rows, rows, self._seed, epoch)[0], start=epoch * rows):
                progress = max(place / (epochs * rows) if epochs else 0, steps / max_steps if max_steps else 0)
                if self.allowed(progress)[row]:
                    batch.append(row)
                if len(batch) == batch_size or (batch and (place + 1) % rows == 0):
                    yield batch
                    batch = []
                    steps += 1
                    if steps == max_steps:
                        return
