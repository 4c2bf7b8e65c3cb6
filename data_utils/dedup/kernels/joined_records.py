"""Looks for a record's fields in one that is a single text, as all are in an index of release 0.1.0.

That text shows no ends of words or fields. So what cannot be placed counts against the pair.
"""

import numpy as np

from data_utils.dedup.kernels.citations import Record, clause_end
from data_utils.dedup.kernels.codes import AUTHORS, FIELD_CODES, TITLE, VENUE
from data_utils.dedup.kernels.hashing import Array, kernel, signed
from data_utils.dedup.kernels.record_fields import (
    FILLER,
    LONGEST,
    START,
    Words,
    abbreviates,
    code_of,
    common_start,
    letters_of,
    some_words,
    spelt_at,
    word,
    words_of,
)
from data_utils.dedup.kernels.tokens import NUMBER

_ARTICLE = 3  # letters of "The"
_SUBTITLE = 16  # letters after a journal's name; fewer may make it another journal's
_SKIPPED = 11  # letters between two of its words: the rest of one, and fillers
_FIELD_OPENING = 2


@kernel
def has_fields(own: Record, text: Array, is_citation: bool) -> bool:
    """Of a citation, its title, authors and venue. Numbers are left to the check of the two whole texts."""
    if max(len(text), len(own.tokens)) > 10 * LONGEST:
        return False
    if not is_citation:
        return _end_of(own, FIELD_CODES, text, 0) == len(text)
    for start in range(len(text)):
        end = _end_of(own, TITLE, text, start)
        if end > start and _is_whole_title(own, text, start, end):
            rest = np.concatenate((text[:start], text[end:]))
            return _has_an_author(own, rest) and _has_venue(own, rest)
    return False


@kernel
def _end_of(own: Record, code: int, text: Array, at: int) -> int:
    """Where a field ends that starts at `at`; -1 if it does not stand there. FIELD_CODES stands for all fields."""
    start = 0
    for end in range(1, len(own.tokens) + 1):
        if end == len(own.tokens) or own.forms[end] & START:
            if code in (FIELD_CODES, code_of(signed(own.forms[start]))):
                length = spelt_at(own.tokens[start:end], text[at:])
                if not length and not own.forms[start] & FILLER:
                    return -1
                at += length
            start = end
    return at


@kernel
def _is_whole_title(own: Record, text: Array, start: int, end: int) -> bool:
    """Whether other fields border on it, and no "Erratum" or "Part 2"."""
    opens = start == 0
    closes = end == len(text)
    for at in range(1, len(own.tokens)):
        code = code_of(signed(own.forms[at]))
        if code != code_of(signed(own.forms[at - 1])):
            if code == TITLE:
                opens |= start > 0 and text[start - 1] == own.tokens[at - 1]
            else:
                needed = 1 if own.tokens[at] & 3 == NUMBER else _FIELD_OPENING
                closes |= common_start(own.tokens[at:], text[end:]) >= needed
    return opens and closes


@kernel
def _has_an_author(own: Record, text: Array) -> bool:
    names = words_of(own.tokens, own.forms, AUTHORS)
    found = not len(names.forms)
    for at in range(0 if found else len(text)):
        found |= spelt_at(word(names, 0), text[at:]) > 0
    return found


@kernel
def _has_venue(own: Record, text: Array) -> bool:
    """It is a run of letters that follows a number, such as the year, or else it ends the first run."""
    venue = words_of(own.tokens, own.forms, VENUE)
    if not len(venue.forms):
        return True
    name = some_words(venue, 0, clause_end(venue, 0))
    start = 0
    for end in range(len(text) + 1):
        if end == len(text) or text[end] & 3 == NUMBER:
            run = text[start:end]
            if start and (_is_name(name, run) or (len(name.forms) > 1 and _is_name(name, run[_ARTICLE:]))):
                return True
            if not start and common_start(venue.tokens, run[-len(venue.tokens) :]) == len(venue.tokens):
                return True
            start = end + 1
    return False


@kernel
def _is_name(name: Words, run: Array) -> bool:
    """Whether the run is the name in short, or opens with its words or what they are short for."""
    letters = letters_of(name)
    if len(name.forms) == 1:
        return common_start(letters, run) == len(letters) and not 0 < len(run) - len(letters) < _SUBTITLE
    if abbreviates(run, letters) and common_start(run, letters) < len(run):
        return True
    at = 0
    for number in range(len(name.forms)):
        latest = at + (_SKIPPED if number else 0)
        while common_start(word(name, number), run[at:]) < len(word(name, number)):
            at += 1
            if at > latest:
                return False
        at += len(word(name, number))
    return True
