"""From keys to buckets, from buckets to pairs, and from verified pairs to decisions."""

from typing import Any

import numpy as np

from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, bit_count, kernel
from data_utils.dedup.kernels.signatures import Keys

SLOT_BITS = 10  # a file's keys are grouped by their top bits, so that a task can read its own share
_CROWDED = 64
_LEADERS = 4


@kernel
def by_slot(found: Keys) -> tuple[Keys, Array]:
    """Stable. Also gives the slots' bounds."""
    bounds = np.zeros(2**SLOT_BITS + 1, np.int64)
    for key in found.keys:
        bounds[(key >> U64(64 - SLOT_BITS)) + U64(1)] += 1
    bounds = bounds.cumsum()
    free = bounds.copy()
    ordered = Keys(np.empty_like(found.keys), np.empty_like(found.rows), np.empty_like(found.rows))
    for at in range(len(found.keys)):
        slot = found.keys[at] >> U64(64 - SLOT_BITS)
        to = free[slot]
        ordered.keys[to] = found.keys[at]
        ordered.rows[to] = found.rows[at]
        ordered.details[to] = found.details[at]
        free[slot] += 1
    return ordered, bounds


@kernel
def maybe_repeated(keys: Array, shift: int) -> Array:
    """Flags every key that comes again, and a few that do not. It spares sorting the rest."""
    bits = 6
    while 2**bits < 16 * len(keys):
        bits += 1
    seen = np.zeros((2 ** (bits - 6), 2), np.uint64)
    flags = np.empty(len(keys), np.bool_)
    for key in keys:
        place = ((key >> U64(shift)) * GOLDEN) >> U64(64 - bits)
        word = place >> U64(6)
        bit = U64(1) << (place & U64(63))
        seen[word, 1] |= seen[word, 0] & bit
        seen[word, 0] |= bit
    for at in range(len(keys)):
        place = ((keys[at] >> U64(shift)) * GOLDEN) >> U64(64 - bits)
        flags[at] = seen[place >> U64(6), 1] >> (place & U64(63)) & U64(1)
    return flags


@kernel
def pair_members(keys: Array, rows: Array, details: Array, shift: int, leaders: int, first: int) -> Any:
    """Pairs each member of a bucket from row `first` on with the earlier ones, as indexes.

    With `leaders`, only so many of the earliest rows take part. A crowded bucket is a template or boilerplate, and
    is treated so too: its true copies also meet in smaller ones.
    """
    pairs = np.empty((len(keys), 2), np.int64)
    count = 0
    start = 0
    earlier = np.empty(_CROWDED, np.int64)
    while start < len(keys):
        end = start + 1
        while end < len(keys) and keys[end] >> U64(shift) == keys[start] >> U64(shift):
            end += 1
        most = leaders or (_CROWDED if end - start <= _CROWDED else _LEADERS)
        known = 0
        for member in range(start, end):
            for other in earlier[: known if rows[member] >= first else 0]:
                close = not shift or bit_count(keys[member] ^ keys[other]) <= max(details[member], details[other])
                if close and rows[other] != rows[member]:
                    if count == len(pairs):
                        pairs = np.concatenate((pairs, np.empty_like(pairs)))
                    pairs[count, 0] = member
                    pairs[count, 1] = other
                    count += 1
            if known < most and (shift or not known or rows[earlier[known - 1]] != rows[member]):
                earlier[known] = member
                known += 1
        start = end
    return pairs[:count]


@kernel
def keep_first(pairs: Array, kept: Array) -> Array:
    """Removes each row that has a verified pair with an earlier kept row. Returns the pairs that did it.

    `pairs` are sorted by the later row, so each earlier row is settled before it is asked about.
    """
    used = np.zeros(len(pairs), np.bool_)
    for number in range(len(pairs)):
        if kept[pairs[number, 0]] and kept[pairs[number, 1]]:
            kept[pairs[number, 0]] = False
            used[number] = True
    return used


@kernel
def components(pairs: Array, rows: int) -> Array:
    """The earliest row that each can reach through the pairs."""
    roots = np.arange(rows)
    for number in range(len(pairs)):
        first = pairs[number, 0]
        second = pairs[number, 1]
        while roots[first] != first:
            roots[first] = roots[roots[first]]
            first = roots[first]
        while roots[second] != second:
            roots[second] = roots[roots[second]]
            second = roots[second]
        roots[max(first, second)] = min(first, second)
    for row in range(rows):
        roots[row] = roots[roots[row]]
    return roots
