"""The check against evaluation sets."""

from functools import cached_property

import numpy as np

from data_utils.dedup.kernels import signatures, similarity
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import PROMPT, field
from data_utils.dedup.match.buckets import KeyTable, Reason
from data_utils.dedup.match.lexical import TokenCheck
from data_utils.dedup.signature import Job, ShardSet, row_tokens
from data_utils.dedup.store import ArrayFile

_WINDOW = 8


def _quote_keys(file: ArrayFile, rows: Array, *_: object) -> signatures.Keys:
    """Of every field's windows, and of the whole prompt, which may be too short for one."""
    tokens = row_tokens(file)
    keys = signatures.window_keys(tokens, rows, _WINDOW, similarity.QUOTABLE), signatures.prompt_keys(tokens, rows)
    return signatures.Keys(*map(np.concatenate, zip(*keys, strict=True)))


class OverlapCheck(TokenCheck):
    """Finds the inputs' rows that repeat or quote an evaluation row."""

    def __init__(self, job: Job, present: Array) -> None:
        present = present.copy()
        present[job.first_indexed : job.first_input] = False
        reason = Reason("against", "overlaps an evaluation row")
        super().__init__(job, reason, similarity.OVERLAP, [KeyTable("quotes", _quote_keys)], present, job.first_indexed)

    @cached_property
    def _cores(self) -> Array:
        return next(self.job.runner.map(_cores, [(self.job.shards, self.job.first_indexed)], "finding templates"))

    def verify(self, pairs: Array) -> Array:
        return super().verify(np.concatenate([pairs, self._cores[pairs[:, 1]]], axis=1))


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
