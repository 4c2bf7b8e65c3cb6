"""Brings equal keys together across shards, by partitions of the key space, and pairs their rows."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.buckets import SLOT_BITS, by_slot, maybe_repeated, pair_members
from data_utils.dedup.kernels.hashing import U64, Array
from data_utils.dedup.kernels.signatures import Keys
from data_utils.dedup.match.shuffle import Spill, decode, distinct, encode, spill
from data_utils.dedup.signature import Job, Shard, Statistics

_KEYS_PER_TASK = 2**20
_PARTITIONS = 20
_MOST_GROWTH = 4


class Reason(NamedTuple):
    layer: str
    text: str


class Check(Protocol):
    """One way in which a row can be a duplicate."""

    reason: Reason

    def matches(self, kept: Array, first_round: bool) -> tuple[Array, Array]:
        """New pairs of duplicates among the kept rows, and their scores.

        The first round may give only a few, to thin out large clusters cheaply.
        """

    def verify(self, pairs: Array) -> Array:
        """A score for each later and earlier row; 0 for no duplicate."""


class KeyTable(NamedTuple):
    name: str  # stored in indexes
    keys: Callable[[store.ArrayFile, Array, Rules, Statistics], Keys]  # of some rows of a shard, in their order
    shift: int = 0  # so many low bits need only be close


def key_file(job: Job, number: int, table: str) -> str:
    """Where one table of a shard's keys lies: in the index, or else in the work folder."""
    shard = job.shards.shards[number]
    return f"{shard.url}.{table}" if table in shard.stored_tables else f"{job.folder}/keys/{number}.{table}"


class Buckets:
    """The keys that more than one row has. `present` must follow from the job alone, since the files are reused."""

    def __init__(self, job: Job, table: KeyTable, present: Array) -> None:
        self._job = job
        self._shift = table.shift
        self._rounds = 0
        job.key_tables.append(table.name)
        shards = [(number, shard, rows) for number, (shard, rows) in enumerate(job.shards) if present[rows].any()]
        files = [(key_file(job, number, table.name), rows.start) for number, _, rows in shards]
        tasks = [
            (url, table, shard, np.packbits(present[rows]), job.rules, job.statistics)
            for (url, _), (_, shard, rows) in zip(files, shards, strict=True)
        ]
        count = sum(job.runner.map(_write_keys, tasks, f"hashing {table.name}"))
        # Each partition opens every shard's file, so with more keys they grow in size as well as in number.
        size = min(max(count // _PARTITIONS, _KEYS_PER_TASK), _MOST_GROWTH * _KEYS_PER_TASK)
        edges = np.unique(np.linspace(0, 2**SLOT_BITS, -(-count // size) + 1).astype(int)).tolist()
        groups = [
            (f"{job.folder}/buckets/{table.name}.{low}-{high}", files, low, high, table.shift)
            for low, high in pairwise(edges)
        ]
        sizes = list(job.runner.map(_write_buckets, groups, f"grouping {table.name}"))
        self._files = [group[0] for group, size in zip(groups, sizes, strict=True) if size]
        # The memory that cached them then serves the next files, which is much faster than fresh memory.
        for url, _ in () if job.keeps_keys else files:
            store.remove(url)

    def pairs(self, among: Array, leaders: int = 0) -> list[Spill]:
        """Each partition's pairs of a later input row and an earlier row."""
        return self._map(_spill_pairs, among, leaders)

    def seeds(self, among: Array, leaders: int) -> list[Spill]:
        """The same pairs, once for each key that they share, beside its `details`."""
        return self._map(_spill_seeds, among, leaders)

    def _map(self, function: Callable[..., Spill], among: Array, leaders: int) -> list[Spill]:
        job = self._job
        common = job.shards.bounds, np.packbits(among), self._shift, leaders, job.first_input
        self._rounds += 1
        tasks = [(url, f"{url}.pairs-{self._rounds}", *common) for url in self._files]
        return list(job.runner.map(function, tasks, "pairing"))


def _write_keys(url: str, table: KeyTable, shard: Shard, present: Array, rules: Rules, statistics: Statistics) -> int:
    if store.exists(url):
        return int(store.ArrayFile(url).notes)
    found, bounds = by_slot(table.keys(shard.open(), np.flatnonzero(np.unpackbits(present)), rules, statistics))
    details = found.details if found.details.any() else found.details[:0]
    store.write_arrays(url, {**found._replace(details=details)._asdict(), "slots": bounds}, len(found.keys))
    return len(found.keys)


def _write_buckets(url: str, files: list[tuple[str, int]], low: int, high: int, shift: int) -> int:
    if store.exists(url):
        return int(store.ArrayFile(url).notes)
    pieces = []
    for name, first_row in files:
        file = store.ArrayFile(name)
        start, end = file.view("slots")[[low, high]].tolist()
        details = np.array(file.view("details", start, end)) if file.length("details") else np.zeros(end - start, "u4")
        pieces.append(
            (np.array(file.view("keys", start, end)), file.view("rows", start, end) + np.uint32(first_row), details)
        )
    keys, rows, details = map(np.concatenate, zip(*pieces, strict=True))
    order = np.flatnonzero(maybe_repeated(keys, shift))
    order = order[(keys[order] >> U64(shift)).argsort()]
    groups = keys[order] >> U64(shift)
    starts = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1]])[: len(order)])
    sizes = np.diff(starts, append=len(order))
    # Within a bucket, back into the order of reading, which is that of the rows. A stable sort is five times as slow.
    order = decode(np.sort(encode(np.repeat(starts, sizes), order)))[:, 1]
    firsts = rows[order[starts]]
    lasts = rows[order[starts + sizes - 1]]
    order = order[np.repeat(firsts != lasts, sizes)]
    store.write_arrays(url, {"keys": keys[order], "rows": rows[order], "details": details[order]}, len(order))
    return len(order)


def _members(url: str, among: Array, shift: int, leaders: int, first: int) -> tuple[Array, Array]:
    """The encoded pairs of one partition, and the details of their keys."""
    file = store.ArrayFile(url)
    rows = file.view("rows")
    wanted = (among[rows >> 3] >> (7 - (rows & 7)) & 1).astype(bool)
    rows = rows[wanted]
    details = file.view("details")[wanted]
    members = pair_members(file.view("keys")[wanted], rows, details, shift, leaders, first)
    return encode(*rows[members].T), encode(*details[members].T)


def _spill_pairs(url: str, target: str, shard_bounds: Array, *pairing: Any) -> Spill:
    return spill(target, shard_bounds, distinct(_members(url, *pairing)[0]))


def _spill_seeds(url: str, target: str, shard_bounds: Array, *pairing: Any) -> Spill:
    pairs, details = _members(url, *pairing)
    order = pairs.argsort()
    return spill(target, shard_bounds, pairs[order], details=details[order])
