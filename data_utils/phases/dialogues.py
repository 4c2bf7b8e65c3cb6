"""Finds the rows that continue one another's dialogue, from hashes of their turns."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.common.key_sets import Keys, among, union
from data_utils.examples.conversation import Dialogue

Rows = NDArray[np.int64]
_MOST_DIALOGUES = 16
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def prompt_hashes(prompt: Dialogue) -> list[int]:
    """Of the dialogue before each of its earlier answers, and last of the whole prompt.

    Case and spacing do not count. Saved models hold these hashes, so they must never change.
    """
    digest = hashlib.blake2b(digest_size=8)
    hashes = []
    for place, (role, content, *_) in enumerate(prompt):
        if place and role == "assistant":
            hashes.append(int.from_bytes(digest.digest()))
        text = " ".join(unicodedata.normalize("NFKC", content).casefold().split())
        digest.update(f"{role}\0{text}\0".encode(errors="replace"))
    return [*hashes, int.from_bytes(digest.digest())]


class Dialogues(NamedTuple):
    """The `prompt_hashes` of some rows, end to end."""

    hashes: Keys
    counts: Rows  # of each row; at least one

    @classmethod
    def joined(cls, parts: Sequence["Dialogues"]) -> "Dialogues":
        hashes = np.concatenate([np.empty(0, np.uint64), *(part.hashes for part in parts)])
        counts = np.concatenate([np.empty(0, np.int64), *(part.counts for part in parts)])
        return cls(hashes, counts)

    @property
    def prompts(self) -> Keys:
        return self.hashes[np.cumsum(self.counts) - 1]

    def hashes_of(self, rows: NDArray[np.bool_]) -> Keys:
        return self.hashes[np.repeat(rows, self.counts)]

    def openings(self) -> tuple[Keys, NDArray[np.bool_]]:
        """Each row's first prompt after any stock opening, and whether the row is itself part of a stock opening.

        A stock opening, such as a greeting or few-shot examples, is one that many different dialogues have.
        Tying those rows together would leave nothing to split.
        """
        if len(self.hashes) == len(self.counts):
            return self.hashes, np.zeros(len(self.counts), np.bool_)
        ends = np.cumsum(self.counts)
        starts = ends - self.counts
        prompts = self.prompts
        _, distinct = np.unique(prompts, return_index=True)
        # A dialogue that is there at several lengths counts once, by the row that no other continues.
        is_longest = np.zeros(len(prompts), np.bool_)
        is_longest[distinct] = ~among(prompts[distinct], union(np.delete(self.hashes, ends - 1)))
        hashes, dialogues = np.unique(self.hashes_of(is_longest), return_counts=True)
        most = np.clip(len(distinct) // 4, 2, max(_MOST_DIALOGUES, len(distinct) // 100))
        is_stock = among(self.hashes, hashes[dialogues > most])
        own_start = starts + np.add.reduceat(is_stock, starts, dtype=np.int64)
        return self.hashes[np.minimum(own_start, ends - 1)], is_stock[ends - 1]


def leaders(keys: Keys, openings: Keys, yields: NDArray[np.bool_]) -> Rows:
    """For each row, the one that stands for all that are linked to it by equal keys or equal openings.

    A row that `yields` leads only where all do. Taking the least key would move large groups to the split's start.
    """
    order = np.lexsort((keys * _SCRAMBLE, yields))
    ranks = np.argsort(order)
    links = [np.unique(column, return_inverse=True)[1] for column in (keys, openings)]
    while True:
        before = ranks
        for groups in links:
            least = np.full(len(ranks), len(ranks))
            np.minimum.at(least, groups, ranks)
            ranks = least[groups]
        if np.array_equal(ranks, before):
            return order[ranks]
