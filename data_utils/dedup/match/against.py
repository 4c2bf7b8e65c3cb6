"""The check against evaluation sets."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from data_utils.dedup.kernels import signatures, similarity
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.kernels.row_tokens import PROMPT, field
from data_utils.dedup.match.buckets import Buckets, KeyTable, Reason, distinct
from data_utils.dedup.signature import Job, ShardSet, row_tokens
from data_utils.dedup.store import ArrayFile

_WINDOW = 8
_THRESHOLD_FOR_RECORDS = 0.8  # that preset's own is a cosine


def _quote_keys(file: ArrayFile, rows: Array, *_: object) -> signatures.Keys:
    """Of every field's windows, and of the whole prompt, which may be too short for one."""
    tokens = row_tokens(file)
    keys = signatures.window_keys(tokens, rows, _WINDOW, similarity.QUOTABLE), signatures.prompt_keys(tokens, rows)
    return signatures.Keys(*map(np.concatenate, zip(*keys, strict=True)))


class OverlapCheck:
    """A `Check` of the inputs for rows that repeat or quote an evaluation row."""

    reason = Reason("against", "overlaps an evaluation row")

    def __init__(self, job: Job, present: Array) -> None:
        self._job = job
        self._present = present.copy()
        self._present[job.first_indexed : job.first_input] = False

    @cached_property
    def _buckets(self) -> Buckets:
        return Buckets(self._job, KeyTable("quotes", _quote_keys), self._present, self._job.first_indexed)

    @cached_property
    def _cores(self) -> Array:
        return next(self._job.runner.map(_cores, [(self._job.shards, self._job.first_indexed)], "finding templates"))

    def candidates(self, kept: Array, first_round: bool) -> Iterator[Array]:
        return self._buckets.pairs(kept, int(first_round))

    def verify(self, pairs: Array) -> Array:
        job = self._job
        preset = job.rules.preset
        threshold = _THRESHOLD_FOR_RECORDS if preset.by_character else preset.similarity
        lines = np.concatenate([pairs, self._cores[pairs[:, 1]]], axis=1)
        tasks = [(job.shards, some, threshold) for some in job.tasks_of(lines)]
        return joined(job.runner.map(_scores, tasks, "verifying"), np.float32)


def _scores(shards: ShardSet, lines: Array, threshold: float) -> Array:
    rows = distinct(lines[:, :2])
    lines = np.concatenate([rows.searchsorted(lines[:, :2]), lines[:, 2:]], axis=1)
    return similarity.overlaps(shards.gather(rows), lines, threshold)


def _cores(shards: ShardSet, count: int) -> Array:
    """The start and end of each prompt without its template: an opening or ending that three different ones share."""
    rows = shards.gather(np.arange(count))
    prompts = [field(rows, row, PROMPT) for row in range(count)]
    ends = np.array(list(map(len, prompts))) - _shared_openings([prompt[::-1] for prompt in prompts])
    return np.stack([np.minimum(_shared_openings(prompts), ends), ends], axis=1)


def _shared_openings(prompts: list[Array]) -> Array:
    ordered = sorted({prompt.tobytes() for prompt in prompts})
    lengths = dict.fromkeys(ordered, 0)
    for trio in zip(ordered, ordered[1:], ordered[2:], strict=False):
        first, last = (np.frombuffer(each, np.uint32) for each in trio[::2])
        shortest = min(len(first), len(last))
        shared = int(np.append(first[:shortest] != last[:shortest], True).argmax())
        lengths |= {each: max(lengths[each], shared) for each in trio}
    return np.array([lengths[prompt.tobytes()] for prompt in prompts], np.int64)
