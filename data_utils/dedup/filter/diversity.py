"""How varied the rows are, before and after."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels.codes import BAD
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT
from data_utils.dedup.kernels.statistics import distinct_count, new_registers, survey
from data_utils.dedup.signature import row_tokens
from data_utils.dedup.store import ArrayFile

_LABELS = ("topic", "language", "domain")
_SLOTS = 2**20  # labels that share one count as the same


class Survey(NamedTuple):
    """The counts of one shard, before or after."""

    registers: Array
    tokens: int
    labels: list[tuple[Array, Array]]  # for each kind of label, the slots that occur, and how often


class _Totals:
    def __init__(self) -> None:
        self.registers = new_registers()
        self.tokens = 0
        self.labels = np.zeros((len(_LABELS), _SLOTS), np.uint32)

    def add(self, counts: Survey) -> None:
        self.registers = np.minimum(self.registers, counts.registers)
        self.tokens += counts.tokens
        for totals, (slots, numbers) in zip(self.labels, counts.labels, strict=True):
            totals[slots] += numbers


class Diversity:
    """The sum of the shards' surveys. Its size does not grow with the rows."""

    def __init__(self) -> None:
        self._before = _Totals()
        self._after = _Totals()

    def add(self, surveys: tuple[Survey, Survey]) -> None:
        self._before.add(surveys[0])
        self._after.add(surveys[1])

    def figures(self) -> dict[str, dict[str, float]]:
        """Those of the summary."""
        at_first = distinct_count(self._before.registers)
        return {"before": _figures(self._before, at_first), "after": _figures(self._after, at_first)}


def survey_shard(file: ArrayFile, kept: Array, cuts: Array, weights: Array) -> tuple[Survey, Survey]:
    """`kept` and `cuts` are the shard's own."""
    rows = row_tokens(file)
    stays = np.repeat(kept, rows.lengths()).astype(np.uint32)
    firsts = rows.bounds[cuts["row"] * FIELDS + PROMPT]
    for start, end in zip((firsts + cuts["start"]).tolist(), (firsts + cuts["end"]).tolist(), strict=True):
        stays[start:end] = 0
    before = new_registers()
    after = new_registers()
    key_terms = survey(rows, stays, weights, before, after) >> np.uint64(2)
    topics = file.view("topics")
    labels = np.where(topics != 0, topics, key_terms), file.view("scripts"), file.view("domains")
    return (
        Survey(before, len(stays), [_counted(values[rows.kinds != BAD]) for values in labels]),
        Survey(after, int(np.count_nonzero(stays)), [_counted(values[kept]) for values in labels]),
    )


def _counted(labels: Array) -> tuple[Array, Array]:
    slots, counts = np.unique(labels[labels != 0].astype(np.uint64) % np.uint64(_SLOTS), return_counts=True)
    return slots.astype(np.int32), counts.astype(np.uint32)


def _figures(counts: _Totals, at_first: float) -> dict[str, float]:
    trigrams = distinct_count(counts.registers)
    return {
        "tokens": counts.tokens,
        "ngram_coverage": min(trigrams / at_first, 1.0) if at_first else 1.0,
        "distinct_ngram_share": min(trigrams / max(counts.tokens, 1), 1.0),
        **{f"{name}_entropy": _entropy(labels) for name, labels in zip(_LABELS, counts.labels, strict=True)},
    }


def _entropy(counts: Array) -> float:
    """In bits."""
    shares = np.sort(counts[counts > 0]) / max(counts.sum(), 1)
    return abs(float((shares * np.log2(shares)).sum()))
