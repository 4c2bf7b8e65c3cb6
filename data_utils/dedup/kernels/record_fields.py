"""A record's fields and their words. Its tokens are letters and numbers, and their forms say where each belongs."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels.codes import (
    FIELD_CODES,
)
from data_utils.dedup.kernels.hashing import Array, kernel, shingles, signed, tally
from data_utils.dedup.kernels.tokens import NUMBER

# A form is a value << 16 | a field << 5 | flags. Indexes hold them.
FIELD_SHIFT = 5
VALUE_SHIFT = 16
START = 1  # of a word
CLAUSE = 2  # the word follows a colon or the like
FILLER = 4  # the word may be left out
VALUED = 8  # the word is compared by its value, as a number is in any spelling
TRANSLATED = 16  # a title that is a translation, or a journal's name that may have one
NOTICE = 2**16 - 1  # the value of "erratum", "reply", "non" and such words, which make another paper of a title

CONFLICT, UNKNOWN, AGREE = -1, 0, 1
LONGEST = 600  # tokens of a field that is still compared word by word
_SHORTEST_WITH_TYPO = 5
_GRAM = 3


class Words(NamedTuple):
    """One field without its fillers."""

    tokens: Array  # with them
    starts: Array
    ends: Array
    forms: Array


@kernel
def code_of(form: int) -> int:
    return form >> FIELD_SHIFT & FIELD_CODES - 1


@kernel
def words_of(tokens: Array, forms: Array, code: int) -> Words:
    """Of one field of a record. A filler passes its CLAUSE on to the next word."""
    own = np.empty(len(tokens), np.uint32)
    table = np.empty((3, len(tokens)), np.int64)
    length = count = clause = 0
    for at in range(len(tokens)):
        form = signed(forms[at])
        if code_of(form) == code:
            own[length] = tokens[at]
            length += 1
            clause |= form & CLAUSE if form & START else 0
            if form & START and not form & FILLER:
                table[0, count] = length - 1
                table[2, count] = form | clause
                clause = 0
                count += 1
            if count and not form & FILLER:
                table[1, count - 1] = length
    return Words(own[:length], table[0, :count], table[1, :count], table[2, :count])


@kernel
def word(field: Words, number: int) -> Array:
    return field.tokens[field.starts[number] : field.ends[number]]


@kernel
def some_words(field: Words, first: int, last: int) -> Words:
    return Words(field.tokens, field.starts[first:last], field.ends[first:last], field.forms[first:last])


@kernel
def first_values(own: Words, other: Words) -> int:
    """The verdict on a field that is one value, such as a year."""
    if not len(own.forms) or not len(other.forms):
        return UNKNOWN
    return AGREE if own.forms[0] >> VALUE_SHIFT == other.forms[0] >> VALUE_SHIFT else CONFLICT


@kernel
def values_lacking(own: Words, other: Words, lowest: int) -> int:
    """How many of one field's values, from `lowest` up, the other does not have."""
    lacking = 0
    for form in own.forms:
        if form & VALUED and form >> VALUE_SHIFT >= lowest:
            is_there = False
            for theirs in other.forms:
                is_there |= theirs & VALUED != 0 and theirs >> VALUE_SHIFT == form >> VALUE_SHIFT
            lacking += not is_there
    return lacking


@kernel
def same_values(own: Words, other: Words) -> bool:
    """In the same order: stage 2 of phase 3 is not stage 3 of phase 2."""
    at = 0
    for form in own.forms:
        if form & VALUED:
            while at < len(other.forms) and not other.forms[at] & VALUED:
                at += 1
            if at == len(other.forms) or other.forms[at] >> VALUE_SHIFT != form >> VALUE_SHIFT:
                return False
            at += 1
    return not any_valued(some_words(other, at, len(other.forms)))


@kernel
def any_valued(field: Words) -> bool:
    flags = 0
    for form in field.forms:
        flags |= form
    return flags & VALUED != 0


@kernel
def common_start(first: Array, second: Array) -> int:
    at = 0
    while at < min(len(first), len(second)) and first[at] == second[at]:
        at += 1
    return at


@kernel
def spelt_at(letters: Array, text: Array) -> int:
    """How many tokens at the start of `text` spell the word; 0 if none do. A long word may have one slip.

    Its first letter is never one, as "atypical" is not "typical".
    """
    same = common_start(letters, text)
    if same == len(letters):
        return same
    if not same or len(letters) < _SHORTEST_WITH_TYPO or letters[same] & 3 == NUMBER:
        return 0
    for own, theirs in ((1, 0), (1, 1), (0, 1), (2, 2)):
        rest = letters[same + own :]
        if same + theirs <= len(text) and same + own <= len(letters):
            is_swap = own == 2 and letters[same] == text[same + 1] and letters[same + 1] == text[same]
            if (own < 2 or is_swap) and common_start(rest, text[same + theirs :]) == len(rest):
                return same + theirs + len(rest)
    return 0


@kernel
def is_spelt_alike(first: Array, second: Array) -> bool:
    return (
        abs(len(first) - len(second)) <= 1
        and max(spelt_at(first, second), spelt_at(second, first)) > 0
        and (min(len(first), len(second)) >= _SHORTEST_WITH_TYPO - 1 or len(first) == len(second))
    )


@kernel
def abbreviates(short: Array, full: Array) -> bool:
    """Whether it has the other's first letter, and some more in their order: "Natl", "St" or "J"."""
    at = 0
    for token in full:
        at += at < len(short) and short[at] == token
    return len(short) > 0 and at == len(short) and short[0] == full[0]


@kernel
def stands_in(own: Words, text: Array) -> bool:
    """Whether the words stand in the text in their order, however it is spaced. Values are left to `same_values`."""
    at = 0
    for number in range(len(own.forms)):
        if not own.forms[number] & VALUED:
            letters = word(own, number)
            length = spelt_at(letters, text[at:])
            while not length:
                at += 1
                if at >= len(text):
                    return False
                length = spelt_at(letters, text[at:])
            # A slip at a word's end may have taken the next one's first letter.
            at += length - (text[at + length - 1] != letters[-1])
    return True


@kernel
def letters_of(field: Words) -> Array:
    """From its first word to its last."""
    return field.tokens[field.starts[0] : field.ends[-1]]


@kernel
def same_wording(own: Words, other: Words) -> bool:
    """Whether two fields differ only in spacing, fillers and slips."""
    return stands_in(own, letters_of(other)) and stands_in(other, letters_of(own)) and same_values(own, other)


@kernel
def shared_grams(own: Array, other: Array) -> tuple[float, float]:
    """As a share of the shorter one's, and of the longer one's."""
    _, in_own, in_other = tally(shingles(own, _GRAM), shingles(other, _GRAM))
    shared = own_count = other_count = 0
    for slot in range(len(in_own)):
        shared += in_own[slot] > 0 and in_other[slot] > 0
        own_count += in_own[slot] > 0
        other_count += in_other[slot] > 0
    return shared / max(min(own_count, other_count), 1), shared / max(own_count, other_count, 1)
