"""Whether two records, such as citations, stand for the same thing."""

import numpy as np

from data_utils.dedup.kernels.hashing import Array, equal, kernel, shingles, tally
from data_utils.dedup.kernels.row_tokens import FIELDS, RowTokens, field
from data_utils.dedup.kernels.statistics import CHARACTER_GRAM, slot_of
from data_utils.dedup.kernels.token_sets import differ_in_terms, is_flipped, surplus
from data_utils.dedup.kernels.tokens import NUMBER


@kernel
def record_scores(rows: RowTokens, pairs: Array, threshold: float, weights: Array) -> Array:
    """For each later and earlier row; 0 for no duplicate."""
    found = np.zeros(len(pairs), np.float32)
    for number in range(len(pairs)):
        later = pairs[number, 0]
        earlier = pairs[number, 1]
        found[number] = rows.tasks[later] == rows.tasks[earlier] and not is_flipped(rows, later, earlier)
        for slot in range(FIELDS):
            own = field(rows, later, slot)
            other = field(rows, earlier, slot)
            if found[number] and not equal(own, other):
                score = _cosine(own, other, weights)
                own_numbers, other_numbers, _ = surplus(own, other, NUMBER, True)
                apart = (own_numbers > 0 and other_numbers > 0) or differ_in_terms(own, other)
                found[number] = min(found[number], score) if score >= threshold and not apart else 0.0
    return found


@kernel
def _cosine(own: Array, other: Array, weights: Array) -> float:
    """Of the sets of character grams, by IDF. Counting repeats would let a list's separators weigh in."""
    table, in_own, in_other = tally(shingles(own, CHARACTER_GRAM), shingles(other, CHARACTER_GRAM))
    product = own_square = other_square = 0.0
    for slot in range(len(table)):
        if table[slot]:
            square = weights[slot_of(table[slot])] ** 2
            product += square * (in_own[slot] > 0 and in_other[slot] > 0)
            own_square += square * (in_own[slot] > 0)
            other_square += square * (in_other[slot] > 0)
    return product / (own_square * other_square) ** 0.5 if product else 0.0
