"""The exact checks of a pair of rows. Each gives a score, and 0 where the later row is no duplicate of the earlier."""

from typing import Any

import numpy as np

from data_utils.dedup.kernels.hashing import Array, equal, find_slot, kernel, shingles, tally
from data_utils.dedup.kernels.row_tokens import (
    CHOSEN,
    DIALOGUE,
    FIELDS,
    PROMPT,
    RowTokens,
    body,
    field,
    whole,
)
from data_utils.dedup.kernels.signatures import LONG, SHORT, WIDTH
from data_utils.dedup.kernels.token_sets import adds_terms, differ_in_terms, is_flipped, jaccard, of_classes, surplus
from data_utils.dedup.kernels.tokens import NUMBER, TERM, WORD

EXACT, NEAR, RECORD, CONTAINED, SAME_TERMS, OVERLAP = range(6)
_ALWAYS_GUARDED = 64
GUARDED = 300  # tokens of plain text; beyond them, a changed number is a date stamp or the like
_LITTLE_ELSE = 3
_CONTAINED_SHARE = 0.9
QUOTABLE = 13
_LONGEST_GAP = 3


@kernel
def scores(check: int, rows: RowTokens, pairs: Array, threshold: float, always_strict: bool, weights: Array) -> Array:
    """Any check but OVERLAP, on pairs of a later and an earlier row: [pairs, 2] to [pairs]."""
    found = np.zeros(len(pairs), np.float32)
    for number in range(len(pairs)):
        later = pairs[number, 0]
        earlier = pairs[number, 1]
        if check == EXACT:
            found[number] = equal(body(rows, later), body(rows, earlier)) and equal(
                field(rows, later, 0), field(rows, earlier, 0)
            )
        elif check == SAME_TERMS:
            own = body(rows, later)
            other = body(rows, earlier)
            found[number] = not adds_terms(own, other) and not adds_terms(other, own)
        elif not is_flipped(rows, later, earlier):
            found[number] = 1
            for slot in range(FIELDS):
                own = field(rows, later, slot)
                other = field(rows, earlier, slot)
                if found[number] and not equal(own, other):
                    has_prompt = max(rows.kinds[later], rows.kinds[earlier]) >= DIALOGUE
                    score = _field_score(check, own, other, slot, has_prompt, threshold, always_strict, weights)
                    found[number] = min(found[number], score)
    return found


@kernel
def overlaps(rows: RowTokens, pairs: Array, threshold: float) -> Array:
    """Each line has a row, an evaluation row, and the start and end of that one's prompt within its template."""
    found = np.zeros(len(pairs), np.float32)
    for number in range(len(pairs)):
        later, evaluated, start, end = pairs[number]
        found[number] = _overlap(rows, later, evaluated, start, end, threshold)
    return found


@kernel
def _field_score(
    check: int,
    own: Array,
    other: Array,
    slot: int,
    has_prompt: bool,
    threshold: float,
    always_strict: bool,
    weights: Array,
) -> float:
    score, contained = jaccard(own, other)
    if score >= threshold:
        apart = held_apart(own, other, has_prompt or always_strict)
        return 0.0 if apart or (has_prompt and slot <= PROMPT and _fills_a_template(own, other)) else score
    may_be_part = slot >= CHOSEN if check == CONTAINED else not has_prompt and len(own) > LONG
    if may_be_part and len(own) > SHORT and contained >= threshold / 2:
        share, _, gaps_matter = _coverage(own, other)
        guarded = has_prompt or always_strict
        share = share if check == CONTAINED else contained
        if share >= max(threshold, _CONTAINED_SHARE) and not (guarded and gaps_matter) and not adds_terms(own, other):
            return share
    return 0.0


@kernel
def held_apart(own: Array, other: Array, strict: bool) -> bool:
    """Whether two similar texts differ in a number, an operator, a negation or a listed term."""
    if equal(of_classes(own, NUMBER, TERM), of_classes(other, NUMBER, TERM)):
        return False
    shortest = min(len(own), len(other))
    if strict or shortest <= _ALWAYS_GUARDED or differ_in_terms(own, other):
        return True
    if shortest > GUARDED:
        return False
    own_extra, other_extra, rest = surplus(own, other, NUMBER, False)
    if own_extra and other_extra:
        return True
    # One that is added, moved or put for a word counts where little else has changed.
    return rest <= _LITTLE_ELSE and (own_extra - other_extra) * (len(own) - len(other)) >= 0


@kernel
def _fills_a_template(own: Array, other: Array) -> bool:
    """Whether two prompts have different inputs between a shared start and end."""
    start = 0
    end = 0
    shortest = min(len(own), len(other))
    while start < shortest and own[start] == other[start]:
        start += 1
    while start + end < shortest and own[len(own) - 1 - end] == other[len(other) - 1 - end]:
        end += 1
    first = own[start : len(own) - end]
    second = other[start : len(other) - end]
    if max(len(first), len(second)) <= 1 or (start + end == shortest and len(first) + len(second) <= _LITTLE_ELSE):
        return False
    own_extra, other_extra, _ = surplus(first, second, WORD, False)
    return 3 * (own_extra + other_extra) > len(first) + len(second)


@kernel
def _coverage(own: Array, other: Array) -> tuple[float, int, bool]:
    """The share of `own` within shingles of `other`, its longest gap, and whether a gap holds a guarded token."""
    hashes = shingles(own, WIDTH)
    table, _, in_other = tally(hashes, shingles(other, WIDTH))
    covered = covered_until = gap = longest = 0
    gaps_matter = False
    for at in range(len(own)):
        if at < len(hashes) and in_other[find_slot(table, hashes[at])]:
            covered_until = at + WIDTH
        gap = 0 if at < covered_until else gap + 1
        covered = covered + (gap == 0)
        longest = max(longest, gap)
        gaps_matter |= gap > 0 and own[at] & 3 != WORD
    return covered / len(own), longest, gaps_matter


@kernel
def _overlap(rows: RowTokens, later: int, evaluated: int, start: int, end: int, threshold: float) -> Any:
    """Whether a row quotes an evaluation row's prompt or text, or has its own quoted there, whatever the answers."""
    subject = field(rows, later, PROMPT)
    question = field(rows, evaluated, PROMPT)
    core = question[start:end]
    if len(subject) and equal(subject, question):
        return 1.0
    score = jaccard(subject, question)[0]
    if score >= threshold and not held_apart(subject, question, False) and not _fills_a_template(subject, question):
        return score
    is_text = rows.kinds[evaluated] < DIALOGUE
    is_bare = len(question) - len(core) < QUOTABLE
    return max(
        _quoted(question, whole(rows, later), threshold, is_text and is_bare),
        _quoted(core, whole(rows, later), threshold, is_text) if len(core) < len(question) else 0.0,
        _quoted(subject, whole(rows, evaluated), threshold, rows.kinds[later] < DIALOGUE and is_bare),
    )


@kernel
def _quoted(part: Array, text: Array, threshold: float, is_document: bool) -> float:
    """A long document may have gaps. In a prompt, the gap is the very question."""
    if len(part) < QUOTABLE:
        return 0.0
    share, gap, gaps_matter = _coverage(part, text)
    is_close = (is_document and len(part) > GUARDED) or (gap <= _LONGEST_GAP and not gaps_matter)
    return share if share >= threshold and is_close else 0.0
