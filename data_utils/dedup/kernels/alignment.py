"""Lists the edits that turn one text into another, in time that grows with their length alone."""

import numpy as np

from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, find_slot, kernel

_RUN = 3  # tokens that must agree for an edit to end


@kernel
def edits(own: Array, other: Array) -> Array:
    """Each edit's start and end in `own`, then in `other`: [edits, 4]. Between them, the texts agree."""
    own_end = len(own)
    other_end = len(other)
    at = 0
    while at < min(own_end, other_end) and own[at] == other[at]:
        at += 1
    while at < min(own_end, other_end) and own[own_end - 1] == other[other_end - 1]:
        own_end -= 1
        other_end -= 1
    other_at = at
    size = 8
    while size < 2 * (own_end + other_end - 2 * at):
        size *= 2
    runs = np.zeros(size, np.uint64)
    places = np.full((size, 2), -1, np.int32)  # where each run was first met, in either text
    found = np.empty((min(own_end, other_end) // _RUN + 2, 4), np.int64)
    count = 0
    while at < own_end or other_at < other_end:
        end, resumed = _next_agreement(own[:own_end], other[:other_end], at, other_at, runs, places)
        found[count, 0] = at
        found[count, 1] = end
        found[count, 2] = other_at
        found[count, 3] = resumed
        count += 1
        at = end
        other_at = resumed
        while at < own_end and other_at < other_end and own[at] == other[other_at]:
            at += 1
            other_at += 1
    return found[:count]


@kernel
def _next_agreement(own: Array, other: Array, at: int, other_at: int, runs: Array, places: Array) -> tuple[int, int]:
    """Looks ever further ahead in both texts, until one shows a run that the other has shown."""
    for ahead in range(max(len(own) - at, len(other) - other_at) - _RUN + 1):
        for side in range(2):
            tokens = other if side else own
            start = other_at if side else at
            if start + ahead + _RUN <= len(tokens):
                run = U64(1)
                for token in tokens[start + ahead : start + ahead + _RUN]:
                    run = run * GOLDEN + U64(token)
                slot = find_slot(runs, run)
                runs[slot] = run
                if not start <= places[slot, side] <= start + ahead:
                    places[slot, side] = start + ahead
                if places[slot, 0] >= at and places[slot, 1] >= other_at:
                    return places[slot, 0], places[slot, 1]
    return len(own), len(other)
