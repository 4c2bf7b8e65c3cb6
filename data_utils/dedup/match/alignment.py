"""Pairs the words of two texts by greedy string tiling, so that what is left over is what differs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

UNPAIRED = -1
_SEEDS = (16, 8, 5, 4, 3, 2, 1, 1)  # the last twice, for a word whose nearest partner was taken


class Block(NamedTuple):
    """Key words that follow one another in both texts. Each range is of places, from the first of them to the last."""

    first: range
    second: range


def align(first: Sequence[int], second: Sequence[int], is_key: Sequence[bool]) -> dict[int, int]:
    """The place in `second` of each key word of `first` that has a partner, in order.

    Long runs are paired first, and the other words only say which of two equal key words is meant.
    """
    partners = [UNPAIRED] * len(first)
    taken = [False] * len(second)

    def is_free(own: int, other: int) -> bool:
        is_inside = 0 <= own < len(first) and 0 <= other < len(second)
        return is_inside and partners[own] == UNPAIRED and not taken[other] and first[own] == second[other]

    for size in _SEEDS:
        for _, own, other in sorted(_seeds(first, second, partners, taken, size)):
            if any(is_key[own : own + size]) and all(is_free(own + at, other + at) for at in range(size)):
                while is_free(own - 1, other - 1):
                    own -= 1
                    other -= 1
                while is_free(own, other):
                    partners[own] = other
                    taken[other] = True
                    own += 1
                    other += 1
    return {own: other for own, other in enumerate(partners) if other != UNPAIRED and is_key[own]}


def _seeds(
    first: Sequence[int], second: Sequence[int], partners: list[int], taken: list[bool], size: int
) -> Iterator[tuple[int, int, int]]:
    """Each free run of `first` with its nearest copy in `second`, after how far that is from where it was expected."""
    starts = defaultdict(list)
    for other in range(len(second) - size + 1):
        if not taken[other] and not taken[other + size - 1]:
            starts[tuple(second[other : other + size])].append(other)
    shift = 0
    for own in range(len(first) - size + 1):
        if partners[own] != UNPAIRED:
            shift = partners[own] - own
        elif copies := starts.get(tuple(first[own : own + size])):
            at = bisect_left(copies, own + shift)
            yield min((abs(other - own - shift), own, other) for other in copies[max(at - 1, 0) : at + 1])


def reorderings(pairs: dict[int, int]) -> Iterator[list[Block]]:
    """Each shortest stretch whose key words are in another order in the second text, as its blocks in the first."""
    ranks = {other: rank for rank, other in enumerate(sorted(pairs.values()))}
    blocks: list[Block] = []
    highest = UNPAIRED
    last = UNPAIRED
    for count, (own, other) in enumerate(pairs.items()):
        begun = blocks.pop() if blocks and ranks[other] == last + 1 else Block(range(own, own), range(other, other))
        blocks.append(Block(range(begun.first.start, own + 1), range(begun.second.start, other + 1)))
        last = ranks[other]
        highest = max(highest, last)
        if highest == count:
            if len(blocks) > 1:
                yield blocks
            blocks = []
