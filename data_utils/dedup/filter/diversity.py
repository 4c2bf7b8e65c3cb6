"""How varied the rows are, before and after."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import BAD, FIELDS, PROMPT
from data_utils.dedup.kernels.statistics import distinct_count, new_registers, survey
from data_utils.dedup.signature import row_tokens
from data_utils.dedup.store import ArrayFile

_LABELS = ("topic", "language", "domain")


@dataclass
class _Counts:
    registers: Array = field(default_factory=new_registers)
    tokens: int = 0
    labels: dict[str, Counter[int]] = field(default_factory=lambda: {name: Counter() for name in _LABELS})


@dataclass
class Diversity:
    """The counts of one shard, or the sum of many."""

    before: _Counts = field(default_factory=_Counts)
    after: _Counts = field(default_factory=_Counts)

    def add(self, other: "Diversity") -> None:
        for total, counts in ((self.before, other.before), (self.after, other.after)):
            total.registers = np.minimum(total.registers, counts.registers)
            total.tokens += counts.tokens
            for name in _LABELS:
                total.labels[name].update(counts.labels[name])

    def figures(self) -> dict[str, dict[str, float]]:
        """Those of the summary."""
        at_first = distinct_count(self.before.registers)
        return {"before": _figures(self.before, at_first), "after": _figures(self.after, at_first)}


def survey_shard(file: ArrayFile, kept: Array, cuts: Array, weights: Array) -> Diversity:
    """`kept` and `cuts` are the shard's own."""
    rows = row_tokens(file)
    stays = np.repeat(kept, rows.lengths()).astype(np.uint32)
    firsts = rows.bounds[cuts["row"] * FIELDS + PROMPT]
    for start, end in zip((firsts + cuts["start"]).tolist(), (firsts + cuts["end"]).tolist(), strict=True):
        stays[start:end] = 0
    before = _Counts(tokens=len(stays))
    after = _Counts(tokens=int(np.count_nonzero(stays)))
    key_terms = survey(rows, stays, weights, before.registers, after.registers)
    topics = file.view("topics")
    labels = np.where(topics != 0, topics, key_terms), file.view("scripts"), file.view("domains")
    for side, counted in ((before, rows.kinds != BAD), (after, kept)):
        for name, values in zip(_LABELS, labels, strict=True):
            found, counts = np.unique(values[counted & (values != 0)], return_counts=True)
            side.labels[name].update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    return Diversity(before, after)


def _figures(counts: _Counts, at_first: float) -> dict[str, float]:
    trigrams = distinct_count(counts.registers)
    return {
        "tokens": counts.tokens,
        "ngram_coverage": min(trigrams / at_first, 1.0) if at_first else 1.0,
        "distinct_ngram_share": min(trigrams / max(counts.tokens, 1), 1.0),
        **{f"{name}_entropy": _entropy(labels) for name, labels in counts.labels.items()},
    }


def _entropy(counts: Counter[int]) -> float:
    """In bits."""
    shares = np.sort(np.fromiter(counts.values(), float)) / max(counts.total(), 1)
    return abs(float((shares * np.log2(shares)).sum()))
