"""Two texts as sets of tokens or of shingles."""

import numpy as np

from data_utils.dedup.kernels.codes import PAIR
from data_utils.dedup.kernels.hashing import U64, Array, equal, kernel, shingles, tally
from data_utils.dedup.kernels.row_tokens import CHOSEN, REJECTED, RowTokens, field
from data_utils.dedup.kernels.signatures import SHORT, SHORT_WIDTH, WIDTH
from data_utils.dedup.kernels.tokens import TERM


@kernel
def jaccard(own: Array, other: Array) -> tuple[float, float]:
    """Of the two sets of shingles. Also the share of `own`'s that `other` has."""
    shortest = min(len(own), len(other))
    if shortest < SHORT_WIDTH:
        return (1.0 if equal(own, other) else 0.0), 0.0
    width = WIDTH if shortest >= SHORT else SHORT_WIDTH
    _, in_own, in_other = tally(shingles(own, width), shingles(other, width))
    shared = either = owned = 0
    for slot in range(len(in_own)):
        shared += (in_own[slot] > 0) & (in_other[slot] > 0)
        either += (in_own[slot] | in_other[slot]) > 0
        owned += in_own[slot] > 0
    return shared / either, shared / owned


@kernel
def is_flipped(rows: RowTokens, later: int, earlier: int) -> bool:
    """Whether two pairs may match better crosswise. Near-equal sides would otherwise hide a conflict of labels."""
    if rows.kinds[later] != PAIR or rows.kinds[earlier] != PAIR:
        return False
    if equal(field(rows, later, CHOSEN), field(rows, later, REJECTED)):
        return True  # they differ in case or punctuation alone, so tokens cannot tell
    lead = 0.0
    for own in (CHOSEN, REJECTED):
        for other in (CHOSEN, REJECTED):
            lead += jaccard(field(rows, later, own), field(rows, earlier, other))[0] * (1 if own == other else -1)
    return lead < -1e-9


@kernel
def of_classes(tokens: Array, lowest: int, highest: int) -> Array:
    """The tokens of the classes from `lowest` to `highest`."""
    found = np.empty(len(tokens), np.uint32)
    count = 0
    for token in tokens:
        found[count] = token
        count += (token & 3 >= lowest) & (token & 3 <= highest)
    return found[:count]


@kernel
def surplus(own: Array, other: Array, lowest: int, as_sets: bool) -> tuple[int, int, int]:
    """How many tokens of the classes from `lowest` each has that the other lacks, and how many other tokens differ."""
    table, in_own, in_other = tally(own, other)
    own_extra = other_extra = rest = 0
    for slot in range(len(table)):
        lead = min(in_own[slot], 1) - min(in_other[slot], 1) if as_sets else in_own[slot] - in_other[slot]
        if table[slot] & U64(3) >= U64(lowest):
            own_extra = own_extra + max(lead, 0)
            other_extra = other_extra + max(-lead, 0)
        else:
            rest += abs(lead)
    return own_extra, other_extra, rest


@kernel
def differ_in_terms(own: Array, other: Array) -> bool:
    return not equal(of_classes(own, TERM, TERM), of_classes(other, TERM, TERM))


@kernel
def adds_terms(own: Array, other: Array) -> bool:
    return surplus(of_classes(own, TERM, TERM), of_classes(other, TERM, TERM), TERM, True)[0] > 0
