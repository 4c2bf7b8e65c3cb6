"""The sentence layer: paraphrases and translations among the rows that the other checks have kept."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels import similarity
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.match import meanings
from data_utils.dedup.match.buckets import Reason, distinct, encode
from data_utils.dedup.match.lexical import token_scores
from data_utils.dedup.match.meanings import DETAILS, OVERVIEW, Located
from data_utils.dedup.signature import Job, VectorFile

_ROWS_PER_TASK = 4096
_NOWHERE = -1


class SentenceCheck:
    """A `Check`. It embeds a row only when a round first needs it."""

    reason = Reason("sentence", "same meaning")

    def __init__(self, job: Job, indexed: Sequence[VectorFile]) -> None:
        self._job = job
        self._files = list[VectorFile]()
        self._file_of = {kind: np.full(job.shards.rows, _NOWHERE, np.int32) for kind in (OVERVIEW, DETAILS)}
        self._asked = {kind: np.zeros(job.shards.rows, bool) for kind in (OVERVIEW, DETAILS)}
        self._searched = np.zeros(job.shards.rows, bool)  # and found with all their neighbours
        self._last_kept = np.zeros(job.shards.rows, bool)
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

    def candidates(self, kept: Array, first_round: bool) -> Iterable[Array]:
        job = self._job
        if (kept == self._last_kept).all():
            return []
        self._searched &= self._last_kept  # a row that comes back has missed those that came meanwhile
        self._last_kept = kept.copy()
        rows = np.flatnonzero(kept)
        self._embed(OVERVIEW, rows)
        queries = rows[(rows >= job.first_input) & ~self._searched[rows]]
        stored = self._locate(OVERVIEW, rows)
        asked = self._locate(OVERVIEW, queries)
        if not asked:
            return []
        task = stored, asked, job.rules.preset.cosine - meanings.ACROSS_SCRIPTS, job.runner.threads
        [(pairs, crowded)] = job.runner.map(_search, [task], "searching")
        self._searched[queries] = True
        self._searched[crowded] = False
        return [encode(pairs.max(axis=1), pairs.min(axis=1))]

    def verify(self, pairs: Array) -> Array:
        job = self._job
        cosine = job.rules.preset.cosine
        self._embed(OVERVIEW, distinct(pairs))
        tasks = [(some, self._locate(OVERVIEW, distinct(some)), cosine) for some in job.tasks_of(pairs)]
        scores, undecided = map(np.concatenate, zip(*job.runner.map(_by_overviews, tasks, "verifying"), strict=True))
        if job.rules.terms and scores.any():
            scores[scores > 0] *= token_scores(job, similarity.SAME_TERMS, pairs[scores > 0])
        if (undecided := undecided & (scores > 0)).any():
            self._embed(DETAILS, distinct(pairs[undecided]))
            detailed = [
                (some, self._locate(OVERVIEW, distinct(some)), self._locate(DETAILS, distinct(some)), cosine)
                for some in job.tasks_of(pairs[undecided])
            ]
            scores[undecided] *= np.concatenate(list(job.runner.map(_by_details, detailed, "verifying")))
        return scores

    def files_for_index(self, kept: Array) -> list[VectorFile]:
        """A later run will not have the text, so every kept row gets its details now."""
        rows = self._job.first_input + np.flatnonzero(kept[self._job.first_input :])
        self._embed(OVERVIEW, rows)
        self._embed(DETAILS, rows[self._file_of[OVERVIEW][rows] != _NOWHERE])
        return self._files


def _vectors(located: Located) -> Iterator[tuple[Array, Array]]:
    for url, own, rows in located:
        file = store.ArrayFile(url)
        places = file.view("rows").searchsorted(own)
        yield rows, file.take("vectors", places, places + 1)


def _search(stored: Located, asked: Located, lowest: float, threads: int | None) -> tuple[Array, Array]:
    from data_utils.dedup.match import neighbours  # needs the semantic extra

    count = sum(len(file.rows) for file in stored)
    return neighbours.search(partial(_vectors, stored), count, partial(_vectors, asked), lowest, threads)


def _by_overviews(pairs: Array, located: Located, cosine: float) -> tuple[Array, Array]:
    """The scores, and which of them need the details."""
    rows = meanings.read_overviews(located)
    scores = np.zeros(len(pairs), np.float32)
    undecided = np.zeros(len(pairs), bool)
    for at, (later, earlier) in enumerate(pairs.tolist()):
        if later in rows and earlier in rows:
            scores[at] = meanings.overview_score(rows[later], rows[earlier], cosine)
            undecided[at] = not (rows[later].is_one_sentence and rows[earlier].is_one_sentence)
    return scores, undecided


def _by_details(pairs: Array, overviews: Located, details: Located, cosine: float) -> Array:
    rows = meanings.read_overviews(overviews)
    vectors = meanings.read_details(details)
    return np.array(
        [
            meanings.details_agree(rows[one], rows[other], (vectors[one], vectors[other]), cosine)
            for one, other in pairs.tolist()
        ]
    )
