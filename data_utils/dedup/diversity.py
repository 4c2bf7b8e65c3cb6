"""How varied the rows are, before and after."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import BAD, FIELDS, PROMPT
from data_utils.dedup.kernels.statistics import distinct_count, new_registers, survey
from data_utils.dedup.shards import row_tokens
from data_utils.dedup.store import ArrayFile

_LABELS = ("topic", "language", "domain")


@dataclass
class Diversity:
    """Counts that add up over shards."""

    registers: Array = field(default_factory=new_registers)
    tokens: int = 0
    labels: dict[str, Counter[int]] = field(default_factory=lambda: {name: Counter() for name in _LABELS})

    def add(self, other: "Diversity") -> None:
        self.registers, self.tokens = np.minimum(self.registers, other.registers), self.tokens + other.tokens
        for name, counts in other.labels.items():
            self.labels[name].update(counts)

    def figures(self, before: "Diversity") -> dict[str, float]:
        trigrams, at_first = distinct_count(self.registers), distinct_count(before.registers)
        return {
            "tokens": self.tokens,
            "ngram_coverage": min(trigrams / at_first, 1.0) if at_first else 1.0,
            "distinct_ngram_share": min(trigrams / max(self.tokens, 1), 1.0),
            **{f"{name}_entropy": _entropy(counts) for name, counts in self.labels.items()},
        }


def survey_shard(file: ArrayFile, kept: Array, cuts: Array, weights: Array) -> tuple[Diversity, Diversity]:
    rows, before, after = row_tokens(file), Diversity(), Diversity()
    stays = np.repeat(kept, rows.lengths()).astype(np.uint32)
    firsts = rows.bounds[cuts["row"] * FIELDS + PROMPT]
    for start, end in zip((firsts + cuts["start"]).tolist(), (firsts + cuts["end"]).tolist(), strict=True):
        stays[start:end] = 0
    key_terms = survey(rows, stays, weights, before.registers, after.registers)
    before.tokens, after.tokens = len(stays), int(np.count_nonzero(stays))
    topics = file.view("topics")
    labels = np.where(topics != 0, topics, key_terms), file.view("scripts"), file.view("domains")
    for side, counted in ((before, rows.kinds != BAD), (after, kept)):
        for name, values in zip(_LABELS, labels, strict=True):
            found, counts = np.unique(values[counted & (values != 0)], return_counts=True)
            side.labels[name].update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    return before, after


def _entropy(counts: Counter[int]) -> float:
    """In bits."""
    shares = np.sort(np.fromiter(counts.values(), float)) / max(counts.total(), 1)
    return abs(float((shares * np.log2(shares)).sum()))
