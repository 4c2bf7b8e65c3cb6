"""The cap on a web domain, and the floor under a topic."""

import math

import numpy as np

from data_utils.dedup.decisions import NOBODY, Decisions, Reason
from data_utils.dedup.job import Job
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import BAD
from data_utils.errors import DataError


def apply_domain_cap(job: Job, decisions: Decisions, share: float) -> None:
    """The largest domains come down to one level, the highest at which none is over `share` of what is left."""
    domains, rows = job.shards.column("domains", np.uint64), np.flatnonzero(decisions.kept)
    rows = rows[rows >= job.first_input]
    total, rows = len(rows), rows[domains[rows] != 0]
    counts = np.unique(domains[rows], return_counts=True)[1]
    if not len(counts):
        raise DataError("--domain_cap needs the rows' URLs, and none was found. Name their column with --url_column.")
    level = int(counts.max())
    while level > (allowed := math.floor(share * (np.minimum(counts, level).sum() + total - len(rows)) + 1e-9)):
        level = allowed
    if not level:
        raise DataError(f"With only {len(counts)} domains, one is always over --domain_cap {share}. Raise it.")
    decisions.remove(rows[_ranks(domains[rows]) >= level], NOBODY, 0.0, Reason("url", "over the domain cap"))


def apply_topic_floor(job: Job, decisions: Decisions, floor: int) -> None:
    """Brings back a topic's earliest removed rows, but none that overlaps an evaluation set."""
    topics = job.shards.column("topics", np.uint64)
    topics[: job.first_input] = 0
    if not topics.any():
        raise DataError(
            "--topic_floor needs the rows' topics, and none was found. Name their column with --topic_column."
        )
    leaks = (decisions.keepers != NOBODY) & (decisions.keepers < job.first_indexed)
    rows = np.flatnonzero((topics != 0) & ~leaks & (job.shards.column("kinds", np.uint8) != BAD))
    rows = rows[np.argsort(~decisions.kept[rows], kind="stable")]
    restored = rows[(_ranks(topics[rows]) < floor) & ~decisions.kept[rows]]
    decisions.kept[restored], decisions.keepers[restored] = True, NOBODY
    if len(restored):
        job.notes.append(f"{len(restored):,} rows stay for the floor of {floor:,} a topic (--topic_floor)")


def _ranks(labels: Array) -> Array:
    """How many earlier entries have the same label."""
    order, ranks = labels.argsort(kind="stable"), np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks
