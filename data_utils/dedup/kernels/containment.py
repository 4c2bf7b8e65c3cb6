"""Finds texts inside longer ones: a table of n-grams proposes them in one pass, and an alignment pairs their words."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, find_slot, inner, kernel, mix, shingles, signed

NOWHERE = -1
_SEED = 3  # words that start a run of an alignment
_MOST_SEEDS = 16  # places tried for one, so that repetitive text takes linear time
_NEARBY = 64  # words between two hits in one passage
_SHORT_STEP = 4


class GramTable(NamedTuple):
    """Sorted n-grams of one width, each with the part that it is from."""

    width: int
    grams: Array
    parts: Array
    places: Array  # within the part
    starts: Array  # of the grams with the same top bits
    filter: Array  # a bit for each value of the low bits, which spares most look-ups


def gram_table(width: int, grams: Array, parts: Array, places: Array) -> GramTable:
    """Of grams that are sorted."""
    bits = max(len(grams).bit_length(), 3)
    counts = np.bincount((grams >> U64(64 - bits)).astype(np.int64), minlength=2**bits)
    starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.uint32)
    is_set = np.zeros(2 ** (bits + 4), bool)
    is_set[grams & U64(len(is_set) - 1)] = True
    return GramTable(width, grams, parts, places, starts, np.packbits(is_set, bitorder="little"))


@kernel
def grams_of(words: Array, bounds: Array, texts: Array, width: int) -> tuple[Array, Array, Array]:
    """Every n-gram of these texts, with its text and its place there."""
    size = np.maximum(bounds[texts + 1] - bounds[texts] - width + 1, 0).sum()
    grams = np.empty(size, np.uint64)
    owners = np.empty(size, np.int32)
    places = np.empty(size, np.int32)
    filled = 0
    for text in texts:
        if bounds[text + 1] - bounds[text] >= width:
            for place, gram in enumerate(shingles(words[bounds[text] : bounds[text + 1]], width)):
                grams[filled] = gram
                owners[filled] = text
                places[filled] = place
                filled += 1
    return grams, owners, places


@kernel
def text_hashes(words: Array, starts: Array, ends: Array) -> Array:
    """A hash of each range of words."""
    hashes = np.empty(len(starts), np.uint64)
    for text in range(len(starts)):
        value = U64(1)
        for word in words[starts[text] : ends[text]]:
            value = value * GOLDEN + U64(word)
        hashes[text] = mix(value)
    return hashes


@kernel
def spread_over_words(values: Array, starts: Array, width: int, size: int) -> Array:
    """For each word, the highest value of an n-gram that holds it."""
    highest = np.zeros(size, values.dtype)
    for gram in range(len(starts)):
        for at in range(starts[gram], starts[gram] + width):
            highest[at] = max(highest[at], values[gram])
    return highest


@kernel
def scan(table: GramTable, needed: Array, words: Array, bounds: Array, enough: Array, one_a_row: bool) -> Array:
    """The parts that have their `needed` n-grams, or a row's `enough`, close together in that row.

    Each line has the row, the part, its count of distinct n-grams there, and the place of one within the part.
    """
    found = [(0, 0, 0, 0)][:0]
    # Of each part: its last hit, the first of that passage, the count since, and its line. All count from 1.
    passages = np.zeros((len(needed), 4), np.int64)
    last_seen = np.zeros(len(table.grams), np.int32)
    shift = U64(64 - round(np.log2(len(table.starts) - 1)))
    mask = U64(8 * len(table.filter) - 1)
    for row in range(len(bounds) - 1):
        if bounds[row + 1] - bounds[row] < table.width:
            continue
        first_line = len(found)
        grams = shingles(words[bounds[row] : bounds[row + 1]], table.width)
        for place in range(len(grams)):
            gram = grams[place]
            if not table.filter[(gram & mask) >> U64(3)] >> (gram & U64(7)) & U64(1):
                continue
            at = bounds[row] + place + 1
            for entry in range(table.starts[gram >> shift], table.starts[(gram >> shift) + U64(1)]):
                if table.grams[entry] != gram:
                    continue
                part = signed(table.parts[entry])
                if passages[part, 0] <= bounds[row] or at - passages[part, 0] > _NEARBY + needed[part]:
                    passages[part, 1] = at
                    passages[part, 2] = 0
                passages[part, 0] = at
                passages[part, 2] += last_seen[entry] < passages[part, 1]
                last_seen[entry] = at
                hits = passages[part, 2]
                if hits >= min(needed[part], enough[row]):
                    line = row, part, hits, signed(table.places[entry])
                    if passages[part, 3] <= first_line:
                        found.append(line)
                        passages[part, 3] = len(found)
                    elif hits > found[passages[part, 3] - 1][2]:
                        found[passages[part, 3] - 1] = line
            if one_a_row and len(found) > first_line:
                break
    lines = np.empty((len(found), 4), np.int64)
    for number, line in enumerate(found):
        for column in range(4):
            lines[number, column] = line[column]
    return lines


@kernel
def align(part: Array, is_telling: Array, text: Array) -> Array:
    """The place in `text` of each word of `part`, or NOWHERE. Runs of words may come in any order, but close together.

    Only words that are `is_telling` decide where in a long text to look.
    """
    partners = np.full(len(part), NOWHERE, np.int64)
    width = min(_SEED, len(part))
    if not width or len(text) < width:
        return partners
    own = shingles(part, width)
    other = shingles(text, width)
    size = 8
    while size < 2 * len(own):
        size *= 2
    table = np.zeros(size, np.uint64)
    worth = np.zeros(size, np.int64)
    for at in range(len(own)):
        slot = find_slot(table, own[at])
        table[slot] = own[at]
        worth[slot] = max(worth[slot], 1 + 8 * (is_telling[at] or is_telling[at + width - 1]))
    slots = np.empty(len(other), np.int64)
    for at in range(len(other)):
        slots[at] = find_slot(table, other[at])
    start, end = _best_window(slots, worth, np.zeros(size, np.int64), 2 * len(part) + _NEARBY)
    firsts = np.full(size, NOWHERE, np.int64)
    following = np.empty(len(other), np.int64)
    for at in range(end - 1, start - 1, -1):
        following[at] = firsts[slots[at]]
        firsts[slots[at]] = at

    runs = [(0, 0, 0)][:0]
    at = 0
    expected = start
    while at < len(own):
        best = expected
        longest = _run_length(part, at, text, expected)
        place = firsts[find_slot(table, own[at])]
        for _ in range(_MOST_SEEDS):
            if place == NOWHERE:
                break
            length = _run_length(part, at, text, place)
            if length > longest or (length == longest and abs(place - expected) < abs(best - expected)):
                best = place
                longest = length
            place = following[place]
        if longest >= width:
            before = _run_length(part[:at][::-1][:_NEARBY], 0, text[:best][::-1], 0)
            runs.append((-longest - before, at - before, best - before))
            at += longest
            expected = best + longest
        else:
            at += 1
            expected += 1
    is_taken = np.zeros(len(text), np.bool_)
    for negative_length, at, place in sorted(runs):
        for step in range(-negative_length):
            if partners[at + step] == NOWHERE and not is_taken[place + step]:
                partners[at + step] = place + step
                is_taken[place + step] = True
    _fill_gaps(part, text, partners, is_taken, 1)
    _fill_gaps(part, text, partners, is_taken, -1)
    return partners


@inner
def _best_window(slots: Array, worth: Array, counts: Array, width: int) -> tuple[int, int]:
    """The stretch of at most `width` seeds whose distinct ones are worth the most."""
    total = best = best_end = 0
    for at in range(len(slots)):
        total += worth[slots[at]] * (counts[slots[at]] == 0)
        counts[slots[at]] += 1
        if at >= width:
            counts[slots[at - width]] -= 1
            total -= worth[slots[at - width]] * (counts[slots[at - width]] == 0)
        if total > best:
            best = total
            best_end = at + 1
    return max(best_end - width, 0), min(best_end + width // 2, len(slots))


@kernel
def _run_length(part: Array, at: int, text: Array, place: int) -> int:
    length = 0
    while at + length < len(part) and place + length < len(text) and part[at + length] == text[place + length]:
        length += 1
    return length


@inner
def _fill_gaps(part: Array, text: Array, partners: Array, is_taken: Array, direction: int) -> None:
    """Pairs the single words between edits, by short steps from the word that was paired last."""
    last = NOWHERE
    skipped = 0
    for step in range(len(part)):
        at = step if direction > 0 else len(part) - 1 - step
        if partners[at] == NOWHERE and last != NOWHERE and skipped < _SHORT_STEP:
            for distance in range(1, _SHORT_STEP + 1):
                place = last + direction * distance
                if not 0 <= place < len(text) or is_taken[place]:
                    break
                if text[place] == part[at]:
                    partners[at] = place
                    is_taken[place] = True
                    break
        skipped = skipped + 1 if partners[at] == NOWHERE else 0
        last = last if partners[at] == NOWHERE else partners[at]
