"""Whether two records, such as citations, stand for the same thing."""

import numpy as np

from data_utils.dedup.kernels.citations import Limits, Record, both, citation_score
from data_utils.dedup.kernels.codes import DOI, FIRST_OTHER
from data_utils.dedup.kernels.hashing import Array, equal, kernel, shingles, signed, tally
from data_utils.dedup.kernels.joined_records import has_fields
from data_utils.dedup.kernels.record_fields import (
    LONGEST,
    VALUED,
    Words,
    abbreviates,
    code_of,
    is_spelt_alike,
    letters_of,
    same_values,
    shared_grams,
    word,
)
from data_utils.dedup.kernels.row_tokens import FIELDS, RowTokens, field, field_forms
from data_utils.dedup.kernels.statistics import CHARACTER_GRAM, slot_of
from data_utils.dedup.kernels.token_sets import differ_in_terms, is_flipped, surplus
from data_utils.dedup.kernels.tokens import NUMBER

LIMITS = Limits(title=0.5, longer_title=0.95, authors=0.5)  # chosen by benchmarks/dedup_records.py
_LONG_FIELD_SHARE = 0.9


def record_scores(rows: RowTokens, pairs: Array, threshold: float, weights: Array) -> Array:
    """For each later and earlier row; 0 for no duplicate. `threshold` is for the cosine of two whole records."""
    return _scores(rows, pairs, threshold, weights, LIMITS)


@kernel
def _scores(rows: RowTokens, pairs: Array, threshold: float, weights: Array, limits: Limits) -> Array:
    found = np.zeros(len(pairs), np.float32)
    for number in range(len(pairs)):
        later = pairs[number, 0]
        earlier = pairs[number, 1]
        found[number] = rows.tasks[later] == rows.tasks[earlier] and not is_flipped(rows, later, earlier)
        for slot in range(FIELDS):
            own = Record(field(rows, later, slot), field_forms(rows, later, slot))
            other = Record(field(rows, earlier, slot), field_forms(rows, earlier, slot))
            if found[number] and not _is_copy(own, other):
                score = _score(own, other, threshold, weights, limits)
                is_apart = score > 0 and differ_in_terms(own.tokens, other.tokens)
                found[number] = 0.0 if is_apart else min(found[number], score)
    return found


@kernel
def _is_copy(own: Record, other: Record) -> bool:
    if not equal(own.tokens, other.tokens):
        return False
    return equal(own.forms, other.forms) or not own.forms[0] or not other.forms[0]


@kernel
def _score(own: Record, other: Record, threshold: float, weights: Array, limits: Limits) -> float:
    if not len(own.tokens) or not len(other.tokens):
        return 0.0
    if _is_citation(own) and _is_citation(other):
        score = citation_score(own, other, limits)
        return score if score and _other_fields_agree(own, other) else 0.0
    score = _cosine(own.tokens, other.tokens, weights)
    if score < threshold:
        return 0.0
    if own.forms[0] and other.forms[0] and _is_citation(own) == _is_citation(other) and _share_fields(own, other):
        return score if _other_fields_agree(own, other) else 0.0
    own_numbers, other_numbers, _ = surplus(own.tokens, other.tokens, NUMBER, True)
    if own_numbers and other_numbers:
        return 0.0
    fielded, joined = (own, other) if own.forms[0] else (other, own)
    return score if not fielded.forms[0] or has_fields(fielded, joined.tokens, _is_citation(fielded)) else 0.0


@kernel
def _is_citation(record: Record) -> bool:
    lowest = FIRST_OTHER
    for form in record.forms:
        lowest = min(lowest, code_of(signed(form)))
    return 0 < lowest <= DOI


@kernel
def _codes(record: Record) -> Array:
    """Of its fields, in their order."""
    codes = np.empty(len(record.forms), np.uint64)
    count = 0
    for form in record.forms:
        codes[count] = code_of(signed(form))
        count += not count or codes[count] != codes[count - 1]
    return codes[:count]


@kernel
def _share_fields(own: Record, other: Record) -> bool:
    """Whether one has all the fields of the other. Else one field may go by two names, and is never compared."""
    _, in_own, in_other = tally(_codes(own), _codes(other))
    only_own = only_other = False
    for slot in range(len(in_own)):
        only_own |= in_own[slot] > 0 and not in_other[slot]
        only_other |= in_other[slot] > 0 and not in_own[slot]
    return not (only_own and only_other)


@kernel
def _other_fields_agree(own: Record, other: Record) -> bool:
    """Those that both have, and that have no rule of their own."""
    for code in _codes(own):
        if code >= FIRST_OTHER:
            first, second = both(own, other, signed(code))
            if len(first.forms) and len(second.forms) and not _field_agrees(first, second):
                return False
    return True


@kernel
def _field_agrees(own: Words, other: Words) -> bool:
    """Each word needs a counterpart: "Ann Lee" is not "Bo Lee", nor a "Phone 8" a "Phone 8 Pro"."""
    if not same_values(own, other):
        return False
    if equal(letters_of(own), letters_of(other)):
        return True
    if max(len(own.tokens), len(other.tokens)) > LONGEST:
        return shared_grams(own.tokens, other.tokens)[1] >= _LONG_FIELD_SHARE
    return _has_counterparts(own, other) and _has_counterparts(other, own)


@kernel
def _has_counterparts(own: Words, other: Words) -> bool:
    """In any order, as in "Lee, Ann". An initial between two names needs none if the other has no word to spare."""
    count = len(own.forms)
    for number in range(count):
        letters = word(own, number)
        is_initial = len(letters) == 1 and 0 < number < count - 1 and count > len(other.forms)
        found = is_initial or own.forms[number] & VALUED != 0
        for theirs in range(len(other.forms)):
            found = found or _same_word(letters, word(other, theirs)) or _same_word(word(other, theirs), letters)
        if not found:
            return False
    return True


@kernel
def _same_word(short: Array, full: Array) -> bool:
    """Another last letter is no slip, but "Maria" for "Mario". A short form is much shorter, as "Rd" is."""
    if len(full) >= max(2 * len(short), 3) and abbreviates(short, full):
        return True
    return short[-1] == full[-1] and is_spelt_alike(short, full)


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
