"""The paragraph and span layers on plain text: passages that an earlier row still holds are cut."""

import re
from bisect import bisect_left
from collections import Counter
from functools import partial
from itertools import groupby

import numpy as np

from data_utils.dedup.cluster import Decisions
from data_utils.dedup.kernels import passages, signatures
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.passages import END, MATCHED, ROW, SOURCE, START
from data_utils.dedup.kernels.row_tokens import TEXT
from data_utils.dedup.kernels.tokens import tokenise, utf8_of
from data_utils.dedup.match.buckets import Buckets, KeyTable, Reason, distinct, encode
from data_utils.dedup.match.lexical import piece_keys
from data_utils.dedup.signature import Job, Rules, ShardSet, Statistics, row_tokens
from data_utils.dedup.store import ArrayFile

CUTTING_LAYERS = ("paragraph", "span")
CUT = np.dtype([("row", "i8"), ("start", "i8"), ("end", "i8"), ("source", "i8"), ("score", "f4"), ("layer", "u1")])
# The second occurrence serves where the first shares only the key, and not the passage around it.
_OCCURRENCES = 2
_OPENING = re.compile("[\"'(\\[\u201c\u2018\u300c\u300e\uff08]{1,3}$")
_CLOSING = re.compile("[.!?,;:\"')\\]\u201d\u2019\u300d\u300f\uff09\u3002\uff01\uff1f\uff0c\uff1b\uff1a\u3001]*")


def _window_keys(file: ArrayFile, rows: Array, *_: object) -> signatures.Keys:
    tokens = row_tokens(file)
    return signatures.window_keys(tokens, rows[tokens.kinds[rows] == TEXT], passages.WINDOW, passages.SHORTEST_SPAN)


_TABLES = {"paragraph": KeyTable("pieces", partial(piece_keys, True)), "span": KeyTable("windows", _window_keys)}


def cuts_within(cuts: Array, rows: slice) -> Array:
    """Those in one shard, with its rows numbered from 0."""
    own = cuts[bisect_left(cuts["row"], rows.start) : bisect_left(cuts["row"], rows.stop)].copy()
    own["row"] -= rows.start
    return own


def find_cuts(job: Job, decisions: Decisions, present: Array) -> tuple[Array, dict[int, list[int]]]:
    """The cuts in tokens, sorted. A row with nothing left is removed; those come with their sources, largest first."""
    found = [np.empty((0, 8), np.int64)]
    for code, layer in enumerate(CUTTING_LAYERS):
        if layer in job.rules.layers:
            with decisions.timing(layer):
                buckets = Buckets(job, _TABLES[layer], present)
                seeds = np.concatenate([np.empty((0, 4), np.uint32), *buckets.seeds(decisions.kept, _OCCURRENCES)])
                seeds = seeds[encode(seeds[:, 0], seeds[:, 1]).argsort()]
                tasks = [(job.shards, some, layer, job.rules, job.statistics) for some in job.tasks_of(seeds)]
                found += [np.insert(some, 7, code, axis=1) for some in job.runner.map(_passages, tasks, "aligning")]
    return _accept(np.concatenate(found), job.shards.lengths, decisions)


def _passages(shards: ShardSet, seeds: Array, layer: str, rules: Rules, statistics: Statistics) -> Array:
    seeds = seeds[np.lexsort(seeds.T[::-1])].astype(np.int64)
    rows = distinct(seeds[:, :2])
    preset = rules.preset
    seeds[:, :2] = rows.searchsorted(seeds[:, :2])
    weights = statistics.weights(), max(statistics.weight_of(0) - 1, 1e-6)
    near = layer == "paragraph"
    found = passages.find_passages(shards.gather(rows), seeds, near, preset.similarity, preset.always_strict, *weights)
    found[:, [ROW, SOURCE]] = rows[found[:, [ROW, SOURCE]]]
    return found


def _accept(found: Array, lengths: Array, decisions: Decisions) -> tuple[Array, dict[int, list[int]]]:
    """Row after row, so that what a source has lost is known before it is relied on."""
    # A row that others were removed for must stay, so it may not be emptied.
    keepers = set(decisions.keepers[decisions.present & ~decisions.kept].tolist())
    found = found[np.lexsort((found[:, START], found[:, SOURCE], found[:, 7], found[:, ROW]))]
    lost: dict[int, list[tuple[int, int]]] = {}
    cuts = []
    emptied = {}
    lines = (line for at in range(0, len(found), 2**14) for line in found[at : at + 2**14].tolist())
    for row, proposals in groupby(lines, key=lambda line: line[ROW]):
        taken: list[tuple[int, int]] = []
        own = []
        for line in proposals:
            _, start, end, source, source_start, source_end, _, layer = line
            scale = (source_end - source_start) / (end - start)
            for low, high in _free_parts(start, end, taken):
                there = source_start + round((low - start) * scale), source_start + round((high - start) * scale)
                if not any(first < there[1] and there[0] < last for first, last in lost.get(source, ())):
                    taken.append((low, high))
                    own.append((row, low, high, source, line[MATCHED] / (line[END] - start), layer))
        if sum(high - low for low, high in taken) < lengths[row]:
            cuts += sorted(own)
        elif row in keepers or not own:
            continue
        else:
            shares: Counter[int] = Counter()
            for _, low, high, source, _, _ in own:
                shares[source] += high - low
            emptied[row] = [source for source, _ in shares.most_common()]
            layer = max(own, key=lambda cut: cut[2] - cut[1])[5]
            reason = Reason(CUTTING_LAYERS[layer], "every passage is in earlier rows")
            decisions.remove(row, emptied[row][0], min(cut[4] for cut in own), reason)
        lost[row] = taken
    return np.array(cuts, CUT), emptied


def _free_parts(start: int, end: int, taken: list[tuple[int, int]]) -> list[tuple[int, int]]:
    parts = []
    for low, high in sorted(part for part in taken if part[0] < end and start < part[1]):
        parts += [(start, low)] if low > start else []
        start = high
    return parts + ([(start, end)] if start < end else [])


def character_ranges(texts: list[str], cuts: Array) -> list[list[tuple[int, int]]]:
    """Each text's cuts in characters, with the passage's own punctuation and one of the gaps beside it."""
    found = tokenise(*utf8_of(texts), with_bytes=True)
    result = []
    groups = np.split(cuts, np.flatnonzero(np.diff(cuts["row"])) + 1) if len(cuts) else []
    for text, first_token, own in zip(texts, found.bounds.tolist(), groups, strict=False):
        starts = found.byte_ranges[first_token + own["start"], 0]
        ends = found.byte_ranges[first_token + own["end"] - 1, 1]
        if not text.isascii():
            inside = np.flatnonzero(np.frombuffer(text.encode(), np.uint8) & 0xC0 == 0x80)  # they start no character
            starts = starts - inside.searchsorted(starts)
            ends = ends - inside.searchsorted(ends)
        ranges: list[tuple[int, int]] = []
        touching = (own["end"] == np.append(own["start"][1:], -1)).tolist()
        opening = None  # of the run of cuts that this one continues
        for number, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            floor = ranges[-1][1] if ranges else 0
            if opening is not None:
                start = floor
            else:
                quote = _OPENING.search(text, max(start - 3, floor), start)
                start = max(quote.start() if quote else start, floor)
                opening = len(ranges)
            ranges.append((start, max(next(_CLOSING.finditer(text, end)).end(), start)))
            if not touching[number]:
                _take_a_gap(text, ranges, opening, ranges[opening - 1][1] if opening else 0)
                opening = None
        result.append(ranges)
    return result


def _take_a_gap(text: str, ranges: list[tuple[int, int]], first: int, floor: int) -> None:
    """Of the blanks on either side, the one with more line breaks stays. At the text's start or end, neither."""
    start = ranges[first][0]
    end = ranges[-1][1]
    before = floor + len(text[floor:start].rstrip())
    after = len(text) - len(text[end:].lstrip())
    gaps = [(gap.count("\n"), bool(gap)) for gap in (text[before:start], text[end:after])]
    at_an_edge = before == 0 or after == len(text)
    if at_an_edge or gaps[0] < gaps[1]:
        ranges[first] = before, ranges[first][1]
    if at_an_edge or gaps[0] >= gaps[1]:
        ranges[-1] = ranges[-1][0], after
