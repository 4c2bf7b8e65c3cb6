"""The paragraph and span layers on prose: sentences that an earlier row still holds are cut.

First each row plans its cuts, as if no other row lost anything. Then it makes those for which it relies on nothing that
another row has planned to lose. So no row waits for another, and all the work is done in tasks.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.cluster import Decisions
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels import passages, signatures
from data_utils.dedup.kernels.codes import TEXT
from data_utils.dedup.kernels.cuts import decide
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.passages import END, MATCHED, ROW, SOURCE, START
from data_utils.dedup.kernels.sides import Judge
from data_utils.dedup.match import shuffle
from data_utils.dedup.match.buckets import Buckets, KeyTable, Reason
from data_utils.dedup.match.lexical import judge_of, piece_keys
from data_utils.dedup.match.shuffle import decode, distinct
from data_utils.dedup.signature import Job, ShardSet, Statistics, row_tokens
from data_utils.dedup.store import ArrayFile

CUTTING_LAYERS = ("paragraph", "span")
CUT = np.dtype([("row", "i8"), ("start", "i8"), ("end", "i8"), ("source", "i8"), ("score", "f4"), ("layer", "u1")])
_LAYER = MATCHED + 1  # a further column of a passage
# The second occurrence serves where the first shares only the key, and not the passage around it.
_OCCURRENCES = 2
_NOTHING_LOST = np.empty((0, 3), np.int64)


def _window_keys(file: ArrayFile, rows: Array, *_: object) -> signatures.Keys:
    tokens = row_tokens(file)
    return signatures.window_keys(tokens, rows[tokens.kinds[rows] == TEXT], passages.WINDOW, passages.SHORTEST_SPAN)


_TABLES = {"paragraph": KeyTable("pieces", partial(piece_keys, True)), "span": KeyTable("windows", _window_keys)}


@dataclass
class Cuts:
    """The cuts stay in the work folder, a file for each shard that has any."""

    files: dict[int, str] = field(default_factory=dict)
    passages: Counter[str] = field(default_factory=Counter)  # by layer, or "against"
    tokens: Counter[str] = field(default_factory=Counter)


def read_cuts(url: str | None) -> Array:
    """Those of one shard in tokens, sorted, with its rows numbered from 0."""
    return np.frombuffer(store.read_bytes(url) if url else b"", CUT)


class _Group(NamedTuple):
    """The shards of one task."""

    url: str  # of its plans
    shards: ShardSet
    numbers: range
    keepers: Array  # packed flags of its rows that others were removed for. They must stay
    rules: Rules
    statistics: Statistics


def find_cuts(job: Job, decisions: Decisions, present: Array) -> Cuts:
    """Also removes the rows that have next to nothing of their own. The `present` rows get keys."""
    spills = {}
    for layer in filter(job.rules.layers.__contains__, CUTTING_LAYERS):
        with decisions.timing(layer):
            spills[layer] = Buckets(job, _TABLES[layer], present).seeds(decisions.kept, _OCCURRENCES)
    cuts = Cuts()
    is_keeper = np.zeros(job.shards.rows, bool)
    keepers = decisions.keepers[decisions.present & ~decisions.kept]
    is_keeper[keepers] = True
    groups = []
    for numbers in shuffle.divide([each for own in spills.values() for each in own]):
        rows = slice(*job.shards.bounds[[numbers.start, numbers.stop]])
        url = f"{job.folder}/cuts/plan-{numbers.start}"
        groups.append(_Group(url, job.shards, numbers, np.packbits(is_keeper[rows]), job.rules, job.statistics))
    if not groups:
        return cuts
    with decisions.timing(next(reversed(spills))):
        seeds = [{layer: shuffle.files_for(own, group.numbers) for layer, own in spills.items()} for group in groups]
        list(job.runner.map(_plan, list(zip(groups, seeds, strict=True)), "aligning"))
        plans = [(group.url, int(job.shards.bounds[group.numbers.start])) for group in groups]
        tasks = [(group, plans, job.first_indexed) for group in groups]
        for made, remarks, emptied in job.runner.map(_cut, tasks, "cutting"):
            cuts.files |= made.files
            cuts.passages += made.passages
            cuts.tokens += made.tokens
            for number, url in remarks.items():
                job.remarks.setdefault(number, []).append(url)
            for code, layer in enumerate(CUTTING_LAYERS):
                if len(own := emptied[emptied["layer"] == code]):
                    reason = Reason(layer, "every passage is in earlier rows")
                    decisions.remove(own["row"], own["source"], own["score"], reason)
    return cuts


def _plan(group: _Group, seed_files: dict[str, list[str]]) -> None:
    """Writes the passages of the rows that would lose any, and the ranges that they would lose."""
    judge = judge_of(group.rules, group.statistics)
    seeds = np.concatenate([_seeds(urls, group.numbers, layer) for layer, urls in seed_files.items()])
    seeds = seeds[shuffle.encode(seeds[:, 0], seeds[:, 1]).argsort(kind="stable")]
    found = [np.empty((0, _LAYER + 1), np.int64)]
    lost = [_NOTHING_LOST]
    for some in group.shards.batches(seeds):
        rows = distinct(some[:, :2]).astype(np.int64)
        tokens = group.shards.gather(rows)
        some = np.concatenate([rows.searchsorted(some[:, :2]), some[:, 2:]], axis=1)
        own = passages.find_passages(tokens, some, judge)
        places = own[:, ROW].copy()
        own[:, [ROW, SOURCE]] = rows[own[:, [ROW, SOURCE]]]
        lines = decide(tokens, places, own, _NOTHING_LOST, _are_keepers(group, rows), judge)
        ranges = np.stack([own[lines[:, 0], ROW], lines[:, 1], lines[:, 2]], axis=1)
        goes = lines[:, 3] == 1
        ranges[goes, 1] = 0
        ranges[goes, 2] = group.shards.lengths[ranges[goes, 0]]
        lost.append(ranges)
        found.append(own[np.isin(own[:, ROW], ranges[:, 0])])
    ranges = np.concatenate(lost)
    store.write_arrays(group.url, {"passages": np.concatenate(found), "rows": ranges[:, 0].copy(), "lost": ranges})


def _seeds(urls: Sequence[str], shards: range, layer: str) -> Array:
    """A row, an earlier row, the details of their keys and the layer, sorted: [seeds, 5]."""
    pairs = shuffle.collect(urls, shards)
    details = shuffle.collect(urls, shards, "details")
    order = np.lexsort((details, pairs))
    seeds = np.full((len(order), 5), CUTTING_LAYERS.index(layer), np.uint32)
    seeds[:, :2] = decode(pairs[order])
    seeds[:, 2:4] = decode(details[order])
    return seeds


def _are_keepers(group: _Group, rows: Array) -> Array:
    flags = np.unpackbits(group.keepers).astype(bool)
    return flags[np.clip(rows - group.shards.bounds[group.numbers.start], 0, None)]


def _lost_by(rows: Array, plans: Sequence[tuple[str, int]]) -> Array:
    """The planned losses of some sorted rows. Each file of plans comes with its first row."""
    lost = [_NOTHING_LOST]
    for (url, _), own in zip(plans, np.split(rows, rows.searchsorted([first for _, first in plans]))[1:], strict=True):
        if len(own):
            file = ArrayFile(url)
            starts, ends = (file.view("rows").searchsorted(own, side) for side in ("left", "right"))
            if (has_any := starts < ends).any():
                lost.append(file.take("lost", starts[has_any], ends[has_any]))
    return np.concatenate(lost)


def _cut(group: _Group, plans: Sequence[tuple[str, int]], first_indexed: int) -> tuple[Cuts, dict[int, str], Array]:
    """Also the files of remarks by shard, and a line for each row that goes, with the source that has most of it."""
    found = _accepted(group, plans, judge_of(group.rules, group.statistics))
    cuts = Cuts()
    remarks = {}
    emptied = []
    for number in group.numbers:
        first_row, after = group.shards.bounds[number : number + 2]
        own, parts = (each[(first_row <= each["row"]) & (each["row"] < after)] for each in found)
        url = f"{group.url}.{number}"
        if len(own):
            own["row"] -= first_row
            cuts.files[number] = url
            store.write_bytes(url, own.tobytes())
            layers = np.where(own["source"] < first_indexed, "against", np.array(CUTTING_LAYERS)[own["layer"]])
            for layer in set(layers.tolist()):
                cuts.passages[layer] += int((layers == layer).sum())
                cuts.tokens[layer] += int((own["end"] - own["start"])[layers == layer].sum())
        lines, others = _by_largest_source(parts)
        emptied.append(lines)
        if others:
            remarks[number] = f"{url}.json"
            text = json.dumps({int(row - first_row): {"also_in": sources} for row, sources in others.items()})
            store.write_bytes(remarks[number], text.encode())
    return cuts, remarks, np.concatenate(emptied)


def _accepted(group: _Group, plans: Sequence[tuple[str, int]], judge: Judge) -> tuple[Array, Array]:
    """The cuts, and the parts of the rows that go."""
    found: tuple[list[Array], list[Array]] = [np.empty(0, CUT)], [np.empty(0, CUT)]
    planned = ArrayFile(group.url)["passages"]
    for own in group.shards.batches(planned, columns=(ROW,)):
        rows = distinct(own[:, ROW])
        lost = _lost_by(distinct(own[:, [ROW, SOURCE]]), plans)
        places = rows.searchsorted(own[:, ROW])
        lines = decide(group.shards.gather(rows), places, own, lost, _are_keepers(group, rows), judge)
        used = own[lines[:, 0]]
        cuts = np.zeros(len(lines), CUT)
        cuts["row"] = used[:, ROW]
        cuts["start"] = lines[:, 1]
        cuts["end"] = lines[:, 2]
        cuts["source"] = used[:, SOURCE]
        cuts["score"] = used[:, MATCHED] / (used[:, END] - used[:, START])
        cuts["layer"] = used[:, _LAYER]
        for goes, parts in enumerate(found):
            parts.append(cuts[lines[:, 3] == goes])
    return np.concatenate(found[0]), np.concatenate(found[1])


def _by_largest_source(parts: Array) -> tuple[Array, dict[int, list[int]]]:
    """One line for each row, and the further sources of those that have several, largest first."""
    lines = []
    others = {}
    for own in filter(len, np.split(parts, np.flatnonzero(np.diff(parts["row"])) + 1)):
        shares: Counter[int] = Counter()
        for source, size in zip(own["source"].tolist(), (own["end"] - own["start"]).tolist(), strict=True):
            shares[source] += size
        first, *rest = (source for source, _ in shares.most_common())
        line = own[(own["end"] - own["start"]).argmax()].copy()
        line["source"] = first
        line["score"] = own["score"].min()
        lines.append(line)
        if rest:
            others[int(line["row"])] = rest
    return np.array(lines, CUT), others
