"""The exact checks of a pair of rows. Each gives a score, and 0 where the later row is no duplicate of the earlier.

A duplicate has enough in common with its original, and differs from it in nothing that matters.
"""

import numpy as np

from data_utils.dedup.kernels import differences, sides
from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.codes import DIALOGUE, PAIR
from data_utils.dedup.kernels.differences import differ
from data_utils.dedup.kernels.hashing import Array, equal, find_slot, kernel, shingles, tally
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PROMPT, REJECTED, RowTokens, field, field_forms
from data_utils.dedup.kernels.sides import Judge, side
from data_utils.dedup.kernels.signatures import LONG, SHORT, WIDTH
from data_utils.dedup.kernels.token_sets import adds_terms, differ_in_terms, is_flipped, jaccard, of_classes, surplus
from data_utils.dedup.kernels.tokens import NUMBER, TERM, WORD
from data_utils.dedup.kernels.writing import depends_on_writing, differ_in_code

# COMPATIBLE is all that tokens can say of a paraphrase. ALIKE only ties prompts together, and removes no row.
EXACT, NEAR, RECORD, CONTAINED, COMPATIBLE, ALIKE = range(6)
_CONTAINED_SHARE = 0.9
_FEW_MORE = 3
_CONTRASTED_FROM = 0.5
_LOOSEST = 0.3  # Jaccard, of a short text with a slip or two


@kernel
def scores(check: int, rows: RowTokens, pairs: Array, judge: Judge) -> Array:
    """Any check but RECORD, on pairs of a later and an earlier row: [pairs, 2] to [pairs]."""
    found = np.zeros(len(pairs), np.float32)
    for number in range(len(pairs)):
        later = pairs[number, 0]
        earlier = pairs[number, 1]
        if rows.tasks[later] != rows.tasks[earlier]:
            continue
        if check == COMPATIBLE:
            found[number] = _are_compatible(rows, later, earlier, judge)
        elif check == EXACT or not is_flipped(rows, later, earlier):
            found[number] = _score(check, rows, later, earlier, judge)
    return found


@kernel
def _score(check: int, rows: RowTokens, later: int, earlier: int, judge: Judge) -> float:
    """That of the least similar field."""
    has_prompt = max(rows.kinds[later], rows.kinds[earlier]) >= DIALOGUE
    lowest = 1.0
    likeness = np.full(FIELDS, differences.COPY if check == EXACT else differences.CLOSE)
    for slot in range(FIELDS):
        own = field(rows, later, slot)
        other = field(rows, earlier, slot)
        if equal(own, other):
            continue
        if check == EXACT:
            return 0.0
        score, contained = jaccard(own, other)
        may_be_excerpt = slot >= CHOSEN if check == CONTAINED else not has_prompt and len(own) > LONG
        if score < judge.threshold and may_be_excerpt and len(own) > SHORT and contained >= judge.threshold / 2:
            share = _coverage(own, other) if check == CONTAINED else contained
            is_code = (side(rows, later, slot).traits | side(rows, earlier, slot).traits) & form.STRUCTURED
            if share >= max(judge.threshold, _CONTAINED_SHARE) and not is_code and not adds_terms(own, other):
                likeness[slot] = differences.EXCERPT
                lowest = min(lowest, share)
                continue
        if differ_in_terms(own, other):
            return 0.0
        if check == ALIKE and _asks_otherwise(own, other, has_prompt):
            return 0.0
        if score < judge.threshold:
            if check == ALIKE or score < _LOOSEST or abs(len(own) - len(other)) > 1 or len(own) < SHORT:
                return 0.0
            likeness[slot] = differences.LOOSE
        lowest = min(lowest, score)
    for slot in range(FIELDS if check != ALIKE else 0):
        own_side = side(rows, later, slot)
        other_side = side(rows, earlier, slot)
        is_same = own_side.traits == other_side.traits and equal(own_side.forms, other_side.forms)
        if not (is_same and equal(own_side.tokens, other_side.tokens)):
            role = _role(rows, later, earlier, slot) if has_prompt else sides.PLAIN
            if differ(own_side, other_side, role, likeness[slot], judge):
                return 0.0
    return lowest


@kernel
def _asks_otherwise(own: Array, other: Array, is_prompt: bool) -> bool:
    """Whether two similar prompts may land on different sides of a split. Checkpoints depend on this."""
    has_other_figures = not equal(of_classes(own, NUMBER, TERM), of_classes(other, NUMBER, TERM))
    return has_other_figures or (is_prompt and _fills_a_template(own, other))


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
    if max(len(first), len(second)) <= 1 or (start + end == shortest and len(first) + len(second) <= _FEW_MORE):
        return False
    own_extra, other_extra, _ = surplus(first, second, WORD, False)
    return 3 * (own_extra + other_extra) > len(first) + len(second)


@kernel
def _role(rows: RowTokens, later: int, earlier: int, slot: int) -> int:
    chosen = field(rows, later, CHOSEN)
    if slot >= CHOSEN:
        is_close = rows.kinds[later] == PAIR and _coverage(field(rows, later, REJECTED), chosen) >= _CONTRASTED_FROM
        return sides.CONTRASTED if is_close else sides.ANSWER
    other_chosen = field(rows, earlier, CHOSEN)
    if not len(chosen):  # a transcript holds its own answer
        is_answered = np.count_nonzero(field_forms(rows, later, slot) & form.ANSWERS) >= SHORT
        return sides.WITNESSED if is_answered else sides.PROMPT
    if min(len(chosen), len(other_chosen)) + len(field(rows, later, REJECTED)) < SHORT:
        return sides.PROMPT
    # An answer that takes up a word which is new in the prompt shows that the word matters.
    prompt_words, in_own, in_other = tally(field(rows, later, slot), field(rows, earlier, slot))
    answer_words, in_chosen, in_other_chosen = tally(chosen, other_chosen)
    for at in range(len(prompt_words)):
        if in_own[at] > in_other[at]:
            there = find_slot(answer_words, prompt_words[at])
            if in_chosen[there] > in_other_chosen[there]:
                return sides.PROMPT
    return sides.WITNESSED


@kernel
def _are_compatible(rows: RowTokens, later: int, earlier: int, judge: Judge) -> bool:
    for slot in range(FIELDS):
        own = side(rows, later, slot)
        other = side(rows, earlier, slot)
        if slot >= PROMPT and (adds_terms(own.tokens, other.tokens) or adds_terms(other.tokens, own.tokens)):
            return False
        role = sides.PLAIN if rows.kinds[later] < DIALOGUE else _role(rows, later, earlier, slot)
        if not other.traits & form.KNOWN:
            if depends_on_writing(own, role, judge):
                return False
        elif differ_in_code(own, other):
            return False
        # Where so little is reworded, an encoder sees less than an alignment does.
        is_close = jaccard(own.tokens, other.tokens)[0] >= judge.threshold
        if is_close and differ(own, other, role, differences.CLOSE, judge):
            return False
    return True


@kernel
def _coverage(own: Array, other: Array) -> float:
    """The share of `own` that lies within shingles of `other`."""
    hashes = shingles(own, WIDTH)
    table, _, in_other = tally(hashes, shingles(other, WIDTH))
    covered = covered_until = 0
    for at in range(len(own)):
        if at < len(hashes) and in_other[find_slot(table, hashes[at])]:
            covered_until = at + WIDTH
        covered += at < covered_until
    return covered / max(len(own), 1)
