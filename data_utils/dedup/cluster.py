"""Step 3, cluster: each row stays, in order, unless it was verified to be a duplicate of an earlier one that stays.

Checks propose and verify in rounds until none has a new pair among the kept rows. The kept rows are then those that
comparing one row after another would give, however the work was divided.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from data_utils.dedup.kernels.buckets import keep_first
from data_utils.dedup.kernels.codes import BAD
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.match.buckets import Check, Reason
from data_utils.dedup.match.shuffle import decode, distinct, encode
from data_utils.dedup.signature import Job
from data_utils.errors import DataError

NOBODY = -1


class Decisions:
    def __init__(self, present: Array) -> None:
        self.present = present  # the rows that the checks see
        self.kept = present.copy()
        self.keepers = np.full(len(present), NOBODY, np.int64)
        self.scores = np.zeros(len(present), np.float32)
        self.reason_codes = np.zeros(len(present), np.uint8)
        self.reasons: list[Reason] = []
        self.seconds: Counter[str] = Counter()
        self.copies = np.empty((0, 2), np.int64)  # each exact copy, with its original
        self.pairs = np.empty((0, 2), np.int64)  # all that were verified
        self._pair_scores = np.empty(0, np.float32)
        self._pair_reasons = np.empty(0, np.uint8)

    @contextmanager
    def timing(self, layer: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[layer] += time.perf_counter() - started  # type: ignore[assignment]

    def remove(self, rows: Array | int, keepers: Array | int, scores: Array | float, reason: Reason) -> None:
        """Outside the rounds: before them, or after."""
        self.present[rows] = self.kept[rows] = False
        self.keepers[rows] = keepers
        self.scores[rows] = scores
        self.reason_codes[rows] = self._code(reason)

    def withdraw(self, rows: Array, reason: Reason) -> None:
        """Removes rows for no other row's sake, and brings back those that had gone for them."""
        self.remove(rows, NOBODY, 0.0, reason)
        self._resolve()

    def send_copies_after_originals(self) -> None:
        """A copy has its original's very tokens, so whatever was verified for the one holds for the other."""
        copies, originals = self.copies[~self.kept[self.copies[:, 1]]].T
        for column in (self.keepers, self.scores, self.reason_codes):
            column[copies] = column[originals]

    def settle(self, checks: Sequence[Check], exhaustive: bool = False) -> None:
        """`exhaustive` removes nothing, so that `pairs` also has those between duplicates."""
        started = [False] * len(checks)
        inherited = [np.empty(0, np.uint64) for _ in checks]
        position = 0
        while position < len(checks):
            check = checks[position]
            next_position = position + started[position]
            with self.timing(check.reason.layer):
                pairs, scores = check.matches(self.kept, not started[position])
                started[position] = True
                while len(pairs):
                    kept = self.kept
                    keepers = self.keepers.copy()
                    self._add(pairs, scores, check.reason)
                    if exhaustive:
                        break
                    self._resolve()
                    restored = np.flatnonzero(self.kept & ~kept)
                    if (self.kept != kept).any():
                        next_position = 0 if len(restored) else min(next_position, position)
                    # Their keeper has gone. Most will be duplicates of the row that it went for.
                    heirs = self.keepers[keepers[restored]]
                    codes = encode(restored[heirs != NOBODY], heirs[heirs != NOBODY])
                    codes = np.setdiff1d(codes, inherited[position], assume_unique=True)
                    inherited[position] = distinct(np.concatenate([inherited[position], codes]))
                    pairs = decode(codes)
                    scores = check.verify(pairs) if len(pairs) else scores[:0]
            position = next_position

    def _code(self, reason: Reason) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return self.reasons.index(reason)

    def _add(self, pairs: Array, scores: Array, reason: Reason) -> None:
        found = scores > 0
        pairs = np.concatenate([self.pairs, pairs[found]])
        scores = np.concatenate([self._pair_scores, scores[found]])
        reasons = np.concatenate([self._pair_reasons, np.full(found.sum(), self._code(reason), np.uint8)])
        order = np.lexsort((pairs[:, 1], -scores, reasons, pairs[:, 0]))
        self.pairs = pairs[order]
        self._pair_scores = scores[order]
        self._pair_reasons = reasons[order]

    def _resolve(self) -> None:
        self.kept = self.present.copy()
        used = keep_first(self.pairs, self.kept)
        rows, keepers = self.pairs[used].T
        self.keepers[self.kept] = NOBODY
        self.keepers[rows] = keepers
        self.scores[rows] = self._pair_scores[used]
        self.reason_codes[rows] = self._pair_reasons[used]


def copies_within_domains(job: Job, copies: Array) -> Array:
    """Leaves each domain its own first copy, which stands in if the cap takes the original."""
    originals = np.unique(copies[:, 1])
    rows, texts = np.concatenate([np.stack([originals, originals], axis=1), copies]).T
    labels = np.stack([texts.astype(np.uint64), job.shards.column("domains", np.uint64)[rows]], axis=1)
    _, firsts, groups = np.unique(labels, axis=0, return_index=True, return_inverse=True)
    pairs = np.stack([rows, rows[firsts[groups]]], axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def apply_domain_cap(job: Job, decisions: Decisions, share: float) -> bool:
    """The largest domains come down to one level, the highest at which none is over `share` of what is left.

    Returns whether any row went.
    """
    domains = job.shards.column("domains", np.uint64)
    rows = np.flatnonzero(decisions.kept)
    rows = rows[rows >= job.first_input]
    total = len(rows)
    rows = rows[domains[rows] != 0]
    counts = np.unique(domains[rows], return_counts=True)[1]
    if not len(counts):
        raise DataError("--domain_cap needs the rows' URLs, and none was found. Name their column with --url_column.")
    level = int(counts.max())
    while level > (allowed := math.floor(share * (np.minimum(counts, level).sum() + total - len(rows)) + 1e-9)):
        level = allowed
    if not level:
        raise DataError(f"With only {len(counts)} domains, one is always over --domain_cap {share}. Raise it.")
    surplus = rows[_ranks(domains[rows]) >= level]
    # Their duplicates would otherwise come back to a full domain, one in each round.
    followers = np.flatnonzero(decisions.present & np.isin(decisions.keepers, surplus))
    followers = followers[np.isin(domains[followers], domains[surplus])]
    decisions.withdraw(np.concatenate([surplus, followers]), Reason("url", "over the domain cap"))
    return len(surplus) > 0


def apply_topic_floor(job: Job, decisions: Decisions, floor: int) -> None:
    """Brings back a topic's earliest removed rows, but none that went for an evaluation set or an earlier run."""
    topics = job.shards.column("topics", np.uint64)
    topics[: job.first_input] = 0
    if not topics.any():
        raise DataError(
            "--topic_floor needs the rows' topics, and none was found. Name their column with --topic_column."
        )
    elsewhere = (decisions.keepers != NOBODY) & (decisions.keepers < job.first_input)
    rows = np.flatnonzero((topics != 0) & ~elsewhere & (job.shards.column("kinds", np.uint8) != BAD))
    rows = rows[np.argsort(~decisions.kept[rows], kind="stable")]
    restored = rows[(_ranks(topics[rows]) < floor) & ~decisions.kept[rows]]
    decisions.kept[restored] = True
    decisions.keepers[restored] = NOBODY
    if len(restored):
        job.notes.append(f"{len(restored):,} rows stay for the floor of {floor:,} a topic (--topic_floor)")


def _ranks(labels: Array) -> Array:
    """How many earlier entries have the same label."""
    order = labels.argsort(kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks
