"""Each kept row's nearest neighbours, over rounds in which rows go and come back. The caller rescores them.

A round indexes only the rows that it asks for, and searches that index and those of the earlier rounds. So what is
left of a large cluster meets in a small index, where the first one had spread it over many lists.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.kernels.nearest import NONE
from data_utils.dedup.match.inverted_lists import Block, InvertedLists, Reader, flagged, nearest_in, write_codes
from data_utils.dedup.match.shuffle import distinct, encode
from data_utils.dedup.runners import Runner

_NO_ROUND = -1


class _Round(NamedTuple):
    lists: InvertedLists
    crowded: list[str]  # files of the rows that may have more neighbours than were found, with those that were


class Neighbours:
    def __init__(
        self, runner: Runner, folder: str, rows: int, first_query: int, reader_of: Callable[[Array], Reader]
    ) -> None:
        """Rows before `first_query` are only found. `reader_of` is given sorted rows."""
        self._runner = runner
        self._folder = folder
        self._first_query = first_query
        self._reader_of = reader_of
        self._rounds = list[_Round]()
        self._round_of = np.full(rows, _NO_ROUND, np.int32)  # the one whose index answers for a row

    def pairs(self, kept: Array, lowest: float) -> list[Array]:
        """Encoded pairs of kept rows with a cosine of about `lowest` or more. Earlier ones need not come again."""
        self._round_of[~kept] = _NO_ROUND  # if it comes back, it has missed the rows that came meanwhile
        self._round_of[self._with_room(kept)] = _NO_ROUND
        rows = np.flatnonzero(kept & (self._round_of == _NO_ROUND))
        if not len(rows) or rows[-1] < self._first_query:
            return []
        self._round_of[rows] = len(self._rounds)
        folder = f"{self._folder}/{hashlib.sha256(self._round_of.data).hexdigest()[:16]}"
        blocks = write_codes(self._runner, folder, rows, self._reader_of)
        own = _Round(InvertedLists(self._runner, folder, blocks, self._first_query), [])
        self._rounds.append(own)
        found = [
            url
            for number in self._current_rounds()
            for url in self._rounds[number].lists.search(f"{folder}/{number}", blocks, self._round_of == number, lowest)
        ]
        tasks = [(f"{folder}/crowded-{number}", found, number, block) for number, block in enumerate(blocks)]
        results = list(self._runner.map(_join, tasks, "pairing"))
        own.crowded.extend(task[0] for task, (_, is_crowded) in zip(tasks, results, strict=True) if is_crowded)
        return [pairs for pairs, _ in results]

    def _current_rounds(self) -> list[int]:
        return np.flatnonzero(np.bincount(self._round_of[self._round_of != _NO_ROUND])).tolist()

    def _with_room(self, kept: Array) -> Array:
        """The crowded rows that have lost a neighbour. The others would find the same ones again."""
        flags = np.packbits(kept)
        files = [(number, url) for number in self._current_rounds() for url in self._rounds[number].crowded]
        results = self._runner.map(_lost_one, [(url, flags) for _, url in files], "pairing")
        return joined(
            (rows[self._round_of[rows] == number] for (number, _), rows in zip(files, results, strict=True)), np.int64
        )


def _join(url: str, found: Sequence[str], number: int, block: Block) -> tuple[Array, bool]:
    """A block's pairs, and whether any of its rows is crowded."""
    rows, nearest = nearest_in(found, number, block)
    neighbours = nearest.astype(np.uint32)
    if (is_crowded := nearest[:, -1] != NONE).any():
        store.write_arrays(url, {"rows": rows[is_crowded], "neighbours": neighbours[is_crowded]})
    at, ranks = np.nonzero(nearest != NONE)
    pairs = np.sort(np.stack([rows[at], neighbours[at, ranks]]), axis=0)
    return distinct(encode(pairs[1], pairs[0])), bool(is_crowded.any())


def _lost_one(url: str, kept: Array) -> Array:
    file = store.ArrayFile(url)
    return file["rows"][~flagged(kept, file.view("neighbours")).all(axis=1)]
