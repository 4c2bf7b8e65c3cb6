"""The sentence layer: paraphrases and translations among the rows that the other checks have kept."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels import similarity
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.match import meanings
from data_utils.dedup.match.buckets import Reason
from data_utils.dedup.match.lexical import token_scores
from data_utils.dedup.match.meanings import DETAILS, OVERVIEW, Located
from data_utils.dedup.match.shuffle import decode, distinct
from data_utils.dedup.match.thresholds import Thresholds, measure_thresholds
from data_utils.dedup.signature import Job, VectorFile

_ROWS_PER_TASK = 4096
_NOWHERE = -1


class SentenceCheck:
    """A `Check`. It embeds a row only when a round first needs it."""

    reason = Reason("sentence", "same meaning")

    def __init__(self, job: Job, indexed: Sequence[VectorFile]) -> None:
        from data_utils.dedup.match.neighbours import Neighbours  # needs the semantic extra

        self._job = job
        self._files = list[VectorFile]()
        self._file_of = {kind: np.full(job.shards.rows, _NOWHERE, np.int32) for kind in (OVERVIEW, DETAILS)}
        self._asked = {kind: np.zeros(job.shards.rows, bool) for kind in (OVERVIEW, DETAILS)}
        self._neighbours = Neighbours(
            job.runner, f"{job.folder}/search", job.shards.rows, job.first_input, self._reader
        )
        self._tested = np.empty(0, np.uint64)
        self.unreadable = 0
        for asked in self._asked.values():
            asked[job.first_indexed : job.first_input] = True
        first_shard = next((number for number, shard in enumerate(job.shards.shards) if shard.block is None), 0)
        for number, url in indexed:
            kind = OVERVIEW if OVERVIEW in url.rpartition("/")[2] else DETAILS
            self._register(kind, first_shard + number, url, store.ArrayFile(url)["rows"])

    def _register(self, kind: str, number: int, url: str, own: Array) -> None:
        self._file_of[kind][own + self._job.shards.bounds[number]] = len(self._files)
        self._files.append((number, url))

    def _embed(self, kind: str, rows: Array) -> None:
        job = self._job
        rows = rows[~self._asked[kind][rows]]
        self._asked[kind][rows] = True
        numbers = []
        tasks = []
        for number, own in job.shards.by_shard(rows):
            for some in np.array_split(own, -(-len(own) // _ROWS_PER_TASK)):
                url = f"{job.folder}/vectors/{kind}-{number}-{hashlib.sha256(some.tobytes()).hexdigest()[:16]}"
                numbers.append(number)
                tasks.append((kind, url, job.shards.shards[number], some, job.rules, job.runner.threads))
        results = job.runner.map(meanings.write_meanings, tasks, "embedding", alone=True)
        for number, task, (own, unreadable) in zip(numbers, tasks, results, strict=True):
            self._register(kind, number, task[1], own)
            self.unreadable += unreadable

    def _locate(self, kind: str, rows: Array) -> Located:
        rows = rows[self._file_of[kind][rows] != _NOWHERE]
        rows = rows[self._file_of[kind][rows].argsort(kind="stable")]
        located = []
        for some in filter(len, np.split(rows, np.flatnonzero(np.diff(self._file_of[kind][rows])) + 1)):
            number, url = self._files[self._file_of[kind][some[0]]]
            located.append(meanings.FileRows(url, some - self._job.shards.bounds[number], some))
        return located

    def _reader(self, rows: Array) -> Callable[[], Array]:
        return partial(_vectors, self._locate(OVERVIEW, rows))

    def matches(self, kept: Array, first_round: bool) -> tuple[Array, Array]:
        self._embed(OVERVIEW, np.flatnonzero(kept))
        lowest = self._job.rules.preset.cosine - meanings.ACROSS_SCRIPTS
        found = self._neighbours.pairs(kept & (self._file_of[OVERVIEW] != _NOWHERE), lowest)
        codes = np.setdiff1d(distinct(joined(found, np.uint64)), self._tested, assume_unique=True)
        self._tested = np.concatenate([self._tested, codes])
        pairs = decode(codes)
        return pairs, self.verify(pairs) if len(pairs) else np.empty(0, np.float32)

    @cached_property
    def _thresholds(self) -> Thresholds:
        """Measured once, on the rows that the first round has embedded."""
        return measure_thresholds(self._job, self._file_of[OVERVIEW] != _NOWHERE, partial(self._locate, OVERVIEW))

    def verify(self, pairs: Array) -> Array:
        job = self._job
        thresholds = self._thresholds
        self._embed(OVERVIEW, distinct(pairs))
        tasks = [(some, self._locate(OVERVIEW, distinct(some)), thresholds) for some in job.shards.batches(pairs)]
        scores, undecided = map(np.concatenate, zip(*job.runner.map(_by_overviews, tasks, "verifying"), strict=True))
        if scores.any():
            scores[scores > 0] *= token_scores(job, similarity.COMPATIBLE, pairs[scores > 0])
        if (undecided := undecided & (scores > 0)).any():
            self._embed(DETAILS, distinct(pairs[undecided]))
            detailed = [
                (some, self._locate(OVERVIEW, distinct(some)), self._locate(DETAILS, distinct(some)), thresholds)
                for some in job.shards.batches(pairs[undecided])
            ]
            scores[undecided] *= np.concatenate(list(job.runner.map(_by_details, detailed, "verifying")))
        return scores

    def files_for_index(self, kept: Array) -> list[VectorFile]:
        """A later run will not have the text, so every kept row gets its details now."""
        rows = self._job.first_input + np.flatnonzero(kept[self._job.first_input :])
        self._embed(OVERVIEW, rows)
        self._embed(DETAILS, rows[self._file_of[OVERVIEW][rows] != _NOWHERE])
        return self._files


def _vectors(located: Located) -> Array:
    """In the order of their rows."""
    vectors = []
    for url, own, _ in located:
        file = store.ArrayFile(url)
        places = file.view("rows").searchsorted(own)
        vectors.append(file.take("vectors", places, places + 1))
    return np.concatenate(vectors)[np.concatenate([file.rows for file in located]).argsort()]


def _by_overviews(pairs: Array, located: Located, thresholds: Thresholds) -> tuple[Array, Array]:
    """The scores, and which of them need the details."""
    rows = meanings.read_overviews(located)
    scores = np.zeros(len(pairs), np.float32)
    undecided = np.zeros(len(pairs), bool)
    cosines = thresholds.of(pairs).tolist()
    for at, (later, earlier) in enumerate(pairs.tolist()):
        if later in rows and earlier in rows:
            scores[at] = meanings.overview_score(rows[later], rows[earlier], cosines[at], thresholds.in_context)
            undecided[at] = not (rows[later].is_one_sentence and rows[earlier].is_one_sentence)
    return scores, undecided


def _by_details(pairs: Array, overviews: Located, details: Located, thresholds: Thresholds) -> Array:
    rows = meanings.read_overviews(overviews)
    vectors = meanings.read_details(details)
    return np.array(
        [
            meanings.details_agree(
                rows[one], rows[other], (vectors[one], vectors[other]), cosine, thresholds.in_context
            )
            for (one, other), cosine in zip(pairs.tolist(), thresholds.of(pairs).tolist(), strict=True)
        ]
    )
