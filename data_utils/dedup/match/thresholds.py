"""The cosine that each pair of the sentence layer needs: the preset's, unless `adaptive` or `topic` asks for more."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.hashing import GOLDEN, Array, joined
from data_utils.dedup.match.meanings import Located, read_overviews
from data_utils.dedup.match.shuffle import distinct
from data_utils.dedup.signature import Job, ShardSet

_NEVER = 2.0
_SMALLEST_GROUP = 32
_MOST_GROUPS = 256
_SAMPLE = 64
_HIGHEST_BACKGROUND = 0.8  # a group may be all paraphrases of one text


class Thresholds(NamedTuple):
    shards: ShardSet
    rules: Rules
    backgrounds: dict[int, float]  # by group, the cosine of two of its rows that have nothing else in common

    @property
    def in_context(self) -> bool:
        return "context" in self.rules.methods

    def of(self, pairs: Array) -> Array:
        cosine = self.rules.preset.cosine
        cosines = np.full(len(pairs), cosine)
        rows = distinct(pairs)
        places = rows.searchsorted(pairs)
        if self.backgrounds:
            by_row = [
                self.backgrounds.get(domain, self.backgrounds.get(language, 0.0))
                for language, domain in zip(*(labels.tolist() for labels in _groups(self.shards, rows)), strict=True)
            ]
            # The preset's share of the way from unrelated rows to equal ones, not from 0.
            cosines += (1 - cosine) * np.array(by_row)[places].min(axis=1)
        if "topic" in self.rules.methods:
            topics = _column(self.shards, "topics", rows)[places]
            cosines[topics.all(axis=1) & (topics[:, 0] != topics[:, 1])] = _NEVER
        return cosines


def measure_thresholds(job: Job, embedded: Array, locate: Callable[[Array], Located]) -> Thresholds:
    """For `adaptive`, samples the largest groups of the rows that are `embedded`."""
    backgrounds = {}
    if "adaptive" in job.rules.methods:
        rows = np.flatnonzero(embedded)
        samples = {}
        for labels in _groups(job.shards, rows):
            groups, sizes = np.unique(labels, return_counts=True)
            largest = np.argsort(-sizes, kind="stable")[:_MOST_GROUPS]
            for group in groups[largest[sizes[largest] >= _SMALLEST_GROUP]]:
                members = rows[labels == group]
                samples[int(group)] = members[:: -(-len(members) // _SAMPLE)].copy()
        tasks = [(locate(sample),) for sample in samples.values()]
        backgrounds = dict(zip(samples, job.runner.map(_background, tasks, "adapting"), strict=True))
    return Thresholds(job.shards, job.rules, backgrounds)


def _background(located: Located) -> float:
    """The median, since some of the rows may be duplicates."""
    vectors = np.stack([overview.vector for _, overview in sorted(read_overviews(located).items())])
    return float(np.clip(np.median((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]), 0, _HIGHEST_BACKGROUND))


def _groups(shards: ShardSet, rows: Array) -> tuple[Array, Array]:
    """Each row's language, for which its script stands, and its domain in it: its topic, or else its host."""
    scripts, topics, hosts = (_column(shards, name, rows) for name in ("scripts", "topics", "domains"))
    return scripts, np.where(topics != 0, topics, hosts) * GOLDEN + scripts


def _column(shards: ShardSet, name: str, rows: Array) -> Array:
    parts = (shards.shards[number].open().take(name, own, own + 1) for number, own in shards.by_shard(rows))
    return joined((part.astype(np.uint64) for part in parts), np.uint64)
