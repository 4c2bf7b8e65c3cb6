"""Whether two citations are of one publication. A field that one of them lacks is no evidence either way.

The same title by the same authors is not enough: a talk, its paper and the paper's erratum all have that.
"""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels.codes import AUTHORS, DOI, ISSUE, PAGES, TITLE, VENUE, VOLUME, YEAR
from data_utils.dedup.kernels.hashing import GOLDEN, Array, equal, kernel, shingles
from data_utils.dedup.kernels.record_fields import (
    AGREE,
    CLAUSE,
    CONFLICT,
    LONGEST,
    NOTICE,
    TRANSLATED,
    UNKNOWN,
    VALUE_SHIFT,
    Words,
    abbreviates,
    any_valued,
    common_start,
    first_values,
    is_spelt_alike,
    letters_of,
    same_values,
    same_wording,
    shared_grams,
    some_words,
    values_lacking,
    word,
    words_of,
)
from data_utils.dedup.kernels.row_tokens import PROMPT, RowTokens, field, field_forms

_TELLING_TITLE = 3  # words; with fewer, it may be a column's name such as "Editorial"
_SHORTEST_CUT = 100  # letters
_KEY_LETTERS = 40
_MOST_WORDS = 100  # of authors and venues that are compared
_LONG_ENDING = 3  # words
_CONTRACTED = 5  # letters, as in "Dtsch"


class Limits(NamedTuple):
    title: float  # the share of trigrams in common that a reworded title needs
    longer_title: float  # and that one with some more words needs
    authors: float  # the share of the shorter list's names that the other must have


class Record(NamedTuple):
    tokens: Array
    forms: Array


@kernel
def both(own: Record, other: Record, code: int) -> tuple[Words, Words]:
    return words_of(own.tokens, own.forms, code), words_of(other.tokens, other.forms, code)


@kernel
def title_keys(rows: RowTokens, wanted: Array) -> Array:
    """A hash of each title's opening, and of its end: [wanted, 2]. 0 for a row without a title."""
    keys = np.zeros((len(wanted), 2), np.uint64)
    for number, row in enumerate(wanted):
        title = words_of(field(rows, row, PROMPT), field_forms(rows, row, PROMPT), TITLE)
        if len(title.forms):
            keys[number, 0] = shingles(letters_of(title)[:_KEY_LETTERS], _KEY_LETTERS)[0]
            keys[number, 1] = shingles(letters_of(title)[-_KEY_LETTERS:], _KEY_LETTERS)[0] ^ GOLDEN
    return keys


@kernel
def citation_score(own: Record, other: Record, limits: Limits) -> float:
    """The likeness of their titles; 0 for two publications."""
    volume = first_values(*both(own, other, VOLUME))
    doi = first_values(*both(own, other, DOI))
    pages, other_pages = both(own, other, PAGES)
    page = _pages(pages, other_pages)
    if doi == CONFLICT or (doi == UNKNOWN and min(volume, page) == CONFLICT):
        return 0.0
    # Journals have names in several languages, and a paper may be online in the year before its volume.
    same_place = doi == AGREE or min(volume, page) == AGREE
    years, other_years = both(own, other, YEAR)
    year = first_values(years, other_years)
    if year == CONFLICT:
        gap = abs((years.forms[0] >> VALUE_SHIFT) - (other_years.forms[0] >> VALUE_SHIFT))
        if gap > 1 or not (same_place or volume == AGREE):
            return 0.0
    venue = _venues(*both(own, other, VENUE))
    title, other_title = both(own, other, TITLE)
    shortest = min(len(title.forms), len(other_title.forms))
    one_is_translated = shortest > 0 and (title.forms[0] ^ other_title.forms[0]) & TRANSLATED != 0
    if venue == CONFLICT and not same_place and not (one_is_translated and year == AGREE):
        return 0.0
    names, other_names = both(own, other, AUTHORS)
    authors = _authors(names, other_names, limits.authors)
    if authors == CONFLICT:
        return 0.0

    if not shortest:
        return 1.0 if doi == AGREE and authors == AGREE and page != CONFLICT else 0.0
    if shortest < _TELLING_TITLE and min(volume, page) != AGREE and doi != AGREE:
        issue = first_values(*both(own, other, ISSUE))
        if issue == CONFLICT or authors != AGREE:
            return 0.0
    within, likeness = shared_grams(title.tokens, other_title.tokens)
    if max(len(title.tokens), len(other_title.tokens)) > LONGEST:
        return likeness if likeness == 1 else 0.0
    if same_wording(title, other_title):
        return max(likeness, limits.title)
    if values_lacking(title, other_title, NOTICE) or values_lacking(other_title, title, NOTICE):
        return 0.0
    short, full = (title, other_title) if len(title.tokens) < len(other_title.tokens) else (other_title, title)
    if (same_place or (min(authors, year) == AGREE and venue != CONFLICT)) and (
        _lacks_a_clause(short, full)
        or _is_cut_short(short, full)
        or (likeness >= limits.longer_title and _lacks_inner_words(short, full))
    ):
        return within
    # Several abstracts share a page, but only one article runs from this page to that.
    same_article = same_place and page == AGREE and _is_range(pages) and _is_range(other_pages)
    may_be_reworded = (same_article and max(authors, venue) == AGREE) or (
        one_is_translated and min(authors, year, venue) == AGREE
    )
    other_numbers = values_lacking(title, other_title, 0) > 0 and values_lacking(other_title, title, 0) > 0
    return within if may_be_reworded and within >= limits.title and not other_numbers else 0.0


@kernel
def _pages(own: Words, other: Words) -> int:
    """By the first page. A paper in two languages has two ranges, in either order."""
    if first_values(own, other) != CONFLICT:
        return first_values(own, other)
    lacking = values_lacking(some_words(own, 0, 1), other, 0) + values_lacking(some_words(other, 0, 1), own, 0)
    return CONFLICT if lacking else AGREE


@kernel
def _is_range(pages: Words) -> bool:
    return first_values(pages, some_words(pages, 1, 2)) == CONFLICT


@kernel
def _lacks_a_clause(short: Words, full: Words) -> bool:
    """Whether one title is the other without a subtitle, or a second language. A part's number is no subtitle."""
    count = len(full.forms)
    for at in range(1, count if len(short.forms) >= _TELLING_TITLE else 0):
        if full.forms[at] & CLAUSE:
            head = some_words(full, 0, at)
            tail = some_words(full, at, count)
            for kept, dropped in ((head, tail), (tail, head)):
                if not any_valued(dropped) and same_wording(short, kept):
                    return True
    return False


@kernel
def _is_cut_short(short: Words, full: Words) -> bool:
    """Whether it ends within a word of the other, as it does where an export limits a field's length."""
    last = len(short.forms) - 1
    if not 0 < last < len(full.forms) or len(short.tokens) < _SHORTEST_CUT:
        return False
    is_within = common_start(word(short, last), word(full, last)) == len(word(short, last)) < len(word(full, last))
    return is_within and same_wording(some_words(short, 0, last), some_words(full, 0, last))


@kernel
def _lacks_inner_words(short: Words, full: Words) -> bool:
    """One word in place of another makes another study, and so do words at the end: "in children"."""
    at = 0
    for number in range(len(full.forms)):
        if at == len(short.forms):
            return False
        at += is_spelt_alike(word(short, at), word(full, number))
        if not at:
            return False
    return at == len(short.forms) and same_values(short, full)


@kernel
def _authors(own: Words, other: Words, limit: float) -> int:
    """By the words of their names, since lists are cut short and given names become initials."""
    fewest = min(len(own.forms), len(other.forms), _MOST_WORDS)
    if not fewest:
        return UNKNOWN
    short, full = (own, other) if len(own.forms) <= len(other.forms) else (other, own)
    shared = 0
    for number in range(fewest):
        for theirs in range(min(len(full.forms), 3 * _MOST_WORDS)):
            if is_spelt_alike(word(short, number), word(full, theirs)):
                shared += 1
                break
    return AGREE if shared >= limit * fewest else CONFLICT


@kernel
def clause_end(words: Words, start: int) -> int:
    end = start + 1
    while end < len(words.forms) and not words.forms[end] & CLAUSE:
        end += 1
    return end


@kernel
def _venues(own: Words, other: Words) -> int:
    """Each clause may be a name of its own. Two later ones may also be only a city that both are printed in."""
    if not len(own.forms) or not len(other.forms):
        return UNKNOWN
    if _names_venue(own, other) or _names_venue(other, own):
        return AGREE
    start = 0
    while start < min(len(own.forms), _MOST_WORDS):
        name = some_words(own, start, clause_end(own, start))
        other_start = 0
        while other_start < min(len(other.forms), _MOST_WORDS):
            other_name = some_words(other, other_start, clause_end(other, other_start))
            is_telling = not start or not other_start or min(len(name.forms), len(other_name.forms)) > 2
            if is_telling and (_names_venue(name, other_name) or _names_venue(other_name, name)):
                return AGREE
            other_start += len(other_name.forms)
        start += len(name.forms)
    return UNKNOWN if (own.forms[0] | other.forms[0]) & TRANSLATED else CONFLICT


@kernel
def _names_venue(short: Words, full: Words) -> bool:
    """Word for word. A name may lose a long ending, but "Diabetes" is not "Diabetes Care"."""
    count = len(short.forms)
    lacks_ending = count < len(full.forms) and _shortens(word(short, count - 1), word(full, count - 1))
    if len(full.forms) > 1 and not lacks_ending and _is_contraction(letters_of(short), full):
        return True
    if count == 1:
        return len(full.forms) == 1 and equal(word(short, 0), word(full, 0))
    if count > len(full.forms) or 0 < len(full.forms) - count < _LONG_ENDING:
        return False
    for number in range(count):
        first = word(short, number)
        second = word(full, number)
        if not (_shortens(first, second) or _shortens(second, first) or is_spelt_alike(first, second)):
            return False
    return True


@kernel
def _shortens(short: Array, full: Array) -> bool:
    return common_start(short, full) == len(short) or (len(short) <= _CONTRACTED and abbreviates(short, full))


@kernel
def _is_contraction(letters: Array, full: Words) -> bool:
    """Whether the letters are the beginnings of all the words, as in "JAMA" or "Eur J Cardiothorac Surg"."""
    at = 0
    for number in range(len(full.forms)):
        left = len(full.forms) - number - 1
        length = common_start(letters[at : max(len(letters) - left, 0)], word(full, number))
        if not length:
            return False
        at += length
    return at == len(letters)
