"""Decides what a row loses to the passages that earlier rows hold: whole sentences, everything, or nothing."""

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.forms import ASKS, OPENS, flags_in
from data_utils.dedup.kernels.hashing import Array, kernel
from data_utils.dedup.kernels.lexicon import ANAPHOR, is_listed
from data_utils.dedup.kernels.passages import END, ROW, SOURCE, SOURCE_END, SOURCE_START, START
from data_utils.dedup.kernels.row_tokens import PROMPT, RowTokens
from data_utils.dedup.kernels.sides import Judge, Side, chosen_of, is_related, side, vocabulary_of
from data_utils.dedup.kernels.tokens import WORD

WORTH_KEEPING = 20  # tokens that no earlier row has
_SHORTEST_CUT = 10
_SCRAP_SHARE = 0.1
_NOWHERE = -1


@kernel
def decide(rows: RowTokens, places: Array, passages: Array, lost: Array, is_keeper: Array, judge: Judge) -> Array:
    """A line for each cut: its passage's number, its start and end, and whether its row goes whole.

    `passages` are sorted by row, and `places` gives each one's row within `rows`. No row is relied on for a range that
    `lost` has, whose lines are a row, a start and an end. Where a row has lines there, it loses no more than those.
    """
    found = np.empty((len(rows.tokens) // 4 + len(passages), 4), np.int64)
    count = first = 0
    while first < len(passages):
        last = first + 1
        while last < len(passages) and places[last] == places[first]:
            last += 1
        own = side(rows, places[first], PROMPT)
        holders = np.full(own.size, _NOWHERE, np.int64)
        allowed = _lost_in(lost, passages[first, ROW], 0, own.size) if len(lost) else np.ones(own.size, np.bool_)
        usable = np.zeros(own.size, np.bool_)
        runs = np.empty((own.size, 3), np.int64)
        run_count = 0
        taken = np.zeros(own.size, np.bool_)
        for number in range(first, last):
            line = passages[number]
            start = line[START]
            end = line[END]
            gone = _lost_in(lost, line[SOURCE], line[SOURCE_START], line[SOURCE_END])
            for at in range(start, end):
                is_held = not gone[(at - start) * len(gone) // (end - start)]
                usable[at] = is_held and allowed[at]
                if is_held and holders[at] == _NOWHERE:
                    holders[at] = number
            run_count = _take_sentences(own, usable, taken, start, end, number, runs, run_count)
        if _is_scrap(own, holders, judge):
            run_count = _runs_of(holders, runs) if allowed.all() and not is_keeper[places[first]] else 0
            found[count : count + run_count, 3] = 1
        else:
            run_count = run_count if _can_stand_alone(own, holders, taken, judge) else 0
            found[count : count + run_count, 3] = 0
        order = runs[:run_count, 1].argsort()
        for at in range(run_count):
            for column in range(3):
                found[count + at, column] = runs[order[at], column]
        count += run_count
        first = last
    return found[:count]


@kernel
def _lost_in(lost: Array, row: int, start: int, end: int) -> Array:
    """Which of a row's tokens from `start` to `end` are in a range of `lost`."""
    flags = np.zeros(end - start, np.bool_)
    low = 0
    high = len(lost)
    while low < high:
        middle = (low + high) // 2
        if lost[middle, 0] < row or (lost[middle, 0] == row and lost[middle, 2] <= start):
            low = middle + 1
        else:
            high = middle
    while low < len(lost) and lost[low, 0] == row and lost[low, 1] < end:
        flags[max(lost[low, 1] - start, 0) : lost[low, 2] - start] = True
        low += 1
    return flags


@kernel
def _take_sentences(
    own: Side, usable: Array, taken: Array, start: int, end: int, number: int, runs: Array, count: int
) -> int:
    """Adds the runs of whole sentences within a passage that no other passage has taken. Returns the new count."""
    run = sentence = _NOWHERE
    is_free = False
    for at in range(start, end + 1):
        is_boundary = at == own.size or own.forms[at] & OPENS != 0
        if is_boundary or at == end:
            run_end = at if is_boundary and is_free else sentence
            if run != _NOWHERE and (run_end != at or at == end):
                if run_end - run >= _SHORTEST_CUT:
                    taken[run:run_end] = True
                    runs[count, 0] = number
                    runs[count, 1] = run
                    runs[count, 2] = run_end
                    count += 1
                run = _NOWHERE
            run = at if run == _NOWHERE else run
            sentence = at
            is_free = True
        if at < end and (not usable[at] or taken[at] or own.forms[at] & form.ITEM):
            is_free = False
    return count


@kernel
def _runs_of(holders: Array, runs: Array) -> int:
    count = 0
    for at in range(len(holders)):
        if holders[at] != _NOWHERE:
            if not at or holders[at - 1] != holders[at]:
                runs[count, 0] = holders[at]
                runs[count, 1] = at
                count += 1
            runs[count - 1, 2] = at + 1
    return count


@kernel
def _is_scrap(own: Side, holders: Array, judge: Judge) -> bool:
    """Whether all that is the row's own is a byline or the like: a few words that neither ask nor tell anything."""
    rest = chosen_of(own, holders == _NOWHERE)
    size = len(rest.tokens)
    if not size:
        return True
    if size >= WORTH_KEEPING // 2 or size > _SCRAP_SHARE * own.size or own.traits & form.TASK:
        return False
    if flags_in(rest.forms, 0, size) & (ASKS | form.LITERAL) or np.any(rest.tokens & 3 != WORD):
        return False
    opened = False  # whether one of its words opens a sentence, and so does not merely change one that is shared
    for at in range(own.size):
        is_own = holders[at] == _NOWHERE
        opened = is_own and (opened or own.forms[at] & (OPENS | form.OPENS_LINE) != 0)
        if is_own and not opened:
            return False
    return not is_related(rest, vocabulary_of(own.tokens[holders != _NOWHERE]), judge)


@kernel
def _can_stand_alone(own: Side, holders: Array, taken: Array, judge: Judge) -> bool:
    """Whether what remains has enough of its own, and does not depend on what is cut, as a question on its context."""
    rest = chosen_of(own, holders == _NOWHERE)
    size = len(rest.tokens)
    if size < WORTH_KEEPING or not taken.any():
        return False
    if is_related(rest, vocabulary_of(own.tokens[taken]), judge):
        return False
    for at in range(1, own.size):
        if taken[at] != taken[at - 1]:
            if own.forms[at] & form.INTRODUCED or (not taken[at] and is_listed(judge.lexicon, ANAPHOR, own.tokens[at])):
                return False
            step = -1 if taken[at] else 1
            beside = at - taken[at]
            while 0 <= beside < own.size and holders[beside] != _NOWHERE and not taken[beside]:
                beside += step
            if 0 <= beside < own.size and not taken[beside] and own.forms[beside] & ASKS:
                return False
    is_task = own.traits & form.TASK != 0
    is_instruction = (is_task or taken[0]) and np.any(own.forms[taken] & ASKS)
    is_context = is_task and size < taken.sum() and flags_in(rest.forms, 0, size) & ASKS != 0
    return not is_instruction and not is_context
