"""The cap on a web domain, and the floor under a topic."""

import math

import numpy as np

from data_utils.dedup.decisions import NOBODY, Decisions, Reason
from data_utils.dedup.job import Job
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import BAD
from data_utils.errors import DataError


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
    decisions.kept[restored], decisions.keepers[restored] = True, NOBODY
    if len(restored):
        job.notes.append(f"{len(restored):,} rows stay for the floor of {floor:,} a topic (--topic_floor)")


def _ranks(labels: Array) -> Array:
    """How many earlier entries have the same label."""
    order, ranks = labels.argsort(kind="stable"), np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks
