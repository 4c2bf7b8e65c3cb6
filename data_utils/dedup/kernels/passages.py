"""Grows a shared key into the passage that two texts have in common, token by token."""

from typing import Any

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.differences import CLOSE, differ
from data_utils.dedup.kernels.hashing import Array, inner, kernel
from data_utils.dedup.kernels.row_tokens import PROMPT, RowTokens, field
from data_utils.dedup.kernels.sides import PLAIN, Judge, Side, part_of, side
from data_utils.dedup.kernels.statistics import slot_of
from data_utils.dedup.kernels.token_sets import differ_in_terms, jaccard
from data_utils.dedup.kernels.tokens import WORD

WINDOW = 16
SHORTEST_SPAN = 30
# A common token weighs 1 and the rarest 5/3, so a span has 30 to 50 tokens at least.
_SPAN_WEIGHT = 50
_RARE_BONUS = 2 / 3
_SLACK = 3  # a near-copy may skip this many tokens
_FIRM_RUN = 4  # if this many then agree
_PIECE_SHARE = 0.8
_TWINS = 0.7
ROW, START, END, SOURCE, SOURCE_START, SOURCE_END, MATCHED = range(7)


@inner
def _run_length(own: Array, other: Array, at: int, other_at: int, step: int, limit: int) -> int:
    length = 0
    while length < limit and 0 <= at < len(own) and 0 <= other_at < len(other) and own[at] == other[other_at]:
        length += 1
        at += step
        other_at += step
    return length


@inner
def _has_guarded(tokens: Array, at: int, step: int, count: int) -> bool:
    while count and tokens[at] & 3 == WORD:
        at += step
        count = count - 1
    return count > 0


@inner
def _extend(own: Array, other: Array, at: int, other_at: int, step: int, slack: int) -> tuple[int, int, int]:
    """Walks both texts while they agree but for small edits of plain words. Returns their stops and the matches."""
    matched = 0
    while True:
        run = _run_length(own, other, at, other_at, step, len(own))
        matched += run
        at += step * run
        other_at += step * run
        best = (slack + 1, slack + 1)
        for skip in range(slack + 1):
            for other_skip in range(slack + 1):
                ahead = _run_length(own, other, at + step * skip, other_at + step * other_skip, step, _FIRM_RUN)
                if ahead == _FIRM_RUN and skip + other_skip < best[0] + best[1]:
                    best = (skip, other_skip)
        if best[0] > slack or _has_guarded(own, at, step, best[0]) or _has_guarded(other, other_at, step, best[1]):
            return at, other_at, matched
        at += step * best[0]
        other_at += step * best[1]


@kernel
def _are_twins(own: Side, other: Side, judge: Judge) -> bool:
    """Two texts from one template. Cutting what they share would leave a bare slot."""
    if min(own.size, other.size) < _TWINS * max(own.size, other.size) or jaccard(own.tokens, other.tokens)[0] < _TWINS:
        return False
    return differ_in_terms(own.tokens, other.tokens) or differ(own, other, PLAIN, CLOSE, judge)


@kernel
def may_be_cut(rows: RowTokens, row: int) -> bool:
    return side(rows, row, PROMPT).traits & form.PROSE != 0


@kernel
def find_passages(rows: RowTokens, seeds: Array, judge: Judge) -> Any:
    """`seeds` are sorted: a row, an earlier row, the details of their keys, and 0 for pieces or 1 for windows.

    Returns a line for each passage, with that last column beside it. A row that is another's twin has none.
    """
    is_twin = np.zeros(len(rows.kinds), np.bool_)
    found = np.empty((len(seeds), 8), np.int64)
    count = 0
    reached = 0
    is_compared = False
    for number in range(len(seeds)):
        row = seeds[number, 0]
        source = seeds[number, 1]
        if not number or row != seeds[number - 1, 0] or source != seeds[number - 1, 1]:
            reached = 0
            is_compared = False
        elif seeds[number, 4] != seeds[number - 1, 4]:
            reached = 0
        near = seeds[number, 4] == 0
        slack = _SLACK if near else 0
        at = seeds[number, 2] >> 8
        source_at = seeds[number, 3] >> 8
        if at < reached or is_twin[row] or not may_be_cut(rows, row):
            continue
        own = field(rows, row, PROMPT)
        other = field(rows, source, PROMPT)
        # Similar pieces may start differently, so begin where they first agree.
        piece = seeds[number, 2] & 255
        agrees = not near
        for ahead in range(piece):
            for shift in (0, -1, 1, -2, 2):
                if (
                    not agrees
                    and _run_length(own, other, at + ahead, source_at + ahead + shift, 1, _FIRM_RUN) == _FIRM_RUN
                ):
                    at += ahead
                    source_at = source_at + ahead + shift
                    agrees = True
        if not agrees:
            continue
        end, source_end, forward = _extend(own, other, at, source_at, 1, slack)
        start, source_start, backward = _extend(own, other, at - 1, source_at - 1, -1, slack)
        start += 1
        source_start += 1
        matched = forward + backward
        if near:
            long_enough = matched >= _PIECE_SHARE * piece and matched >= judge.threshold * (end - start)
        else:
            weight = 0.0
            for token in own[start:end]:
                weight += 1 + _RARE_BONUS * (judge.weights[slot_of(token)] - 1) / judge.top_weight
            long_enough = weight >= _SPAN_WEIGHT
        if not long_enough:
            continue
        reached = end
        text = side(rows, row, PROMPT)
        source_text = side(rows, source, PROMPT)
        if not is_compared:
            is_twin[row] = _are_twins(text, source_text, judge)
            is_compared = True
        if not differ(part_of(text, start, end), part_of(source_text, source_start, source_end), PLAIN, CLOSE, judge):
            for column, value in enumerate(
                (row, start, end, source, source_start, source_end, matched, seeds[number, 4])
            ):
                found[count, column] = value
            count += 1
    return found[:count][~is_twin[found[:count, ROW]]]
