"""The order in which dynamic sampling takes prompts, and which of them it passes over (after GRESO, 2506.02177)."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from data_utils.batching import epoch_order

# A prompt's chance to be tried falls by half with each group of equal rewards in a row, down to this.
LEAST_CHANCE = 0.1
_LONGEST_STREAK = 8


class Taken(NamedTuple):
    rows: list[int]
    end: int  # the position to go on from
    skipped: int


class PromptStream:
    """The epochs' orders, one after another. All follows from the seed, a position and `streaks`."""

    def __init__(self, rows: int, seed: int, skips: bool) -> None:
        self.streaks = np.zeros(rows, dtype=np.uint8)  # of groups with equal rewards, by row
        self._seed = seed
        self._skips = skips
        self._epoch = -1

    def take(self, start: int, count: int, in_use: Collection[int] = ()) -> Taken:
        """`count` different rows from the position `start` on, or as many as are not `in_use`."""
        count = min(count, len(self.streaks) - len(in_use))
        rows: dict[int, None] = {}
        skipped = 0
        position = start
        while len(rows) < count:
            row, draw = self._at(position)
            position += 1
            if row in in_use or row in rows:
                continue
            if self._skips and draw >= max(0.5 ** int(self.streaks[row]), LEAST_CHANCE):
                skipped += 1
            else:
                rows[row] = None
        return Taken(list(rows), position, skipped)

    def record(self, were_equal: Mapping[int, bool]) -> None:
        """Take in which rows have just given a group of equal rewards."""
        for row, equal in were_equal.items():
            self.streaks[row] = min(self.streaks[row] + 1, _LONGEST_STREAK) if equal else 0

    def _at(self, position: int) -> tuple[int, float]:
        """A row, and its random draw for this visit."""
        rows = len(self.streaks)
        epoch, place = divmod(position, rows)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = epoch_order(rows, self._seed, epoch)
            self._draws = np.random.default_rng([self._seed, epoch, 1]).random(rows)
        return int(self._order[place]), float(self._draws[place])
