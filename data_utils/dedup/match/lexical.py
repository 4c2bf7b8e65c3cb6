"""The checks that remove whole rows by their tokens, each with the keys that propose its pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np

from data_utils.dedup.kernels import signatures, similarity
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.kernels.records import record_scores
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PROMPT, TEXT
from data_utils.dedup.kernels.signatures import Keys
from data_utils.dedup.match.buckets import Buckets, KeyTable, Reason, distinct
from data_utils.dedup.match.word_vectors import word_vector_table
from data_utils.dedup.signature import Job, Rules, ShardSet, Statistics, row_tokens
from data_utils.dedup.store import ArrayFile

_COMMON_SHARE = 0.01
_COMMON_AT_LEAST = 30
_OVERLAP_FOR_RECORDS = 0.8  # that preset's own threshold is a cosine


def _stored_keys(name: str, file: ArrayFile, rows: Array, *_: object) -> Keys:
    keys = file.view(name)
    rows = rows[keys[rows] != 0]
    return Keys(keys[rows], rows.astype(np.uint32), np.zeros(len(rows), np.uint32))


def _minhash_keys(file: ArrayFile, rows: Array, rules: Rules, statistics: Statistics) -> Keys:
    if not rules.preset.by_character:
        return signatures.document_keys(row_tokens(file), rows, rules.preset.bands)
    lowest = statistics.weight_of(max(_COMMON_SHARE * statistics.rows, _COMMON_AT_LEAST))
    return signatures.record_keys(row_tokens(file), rows, rules.preset.bands, statistics.weights(), lowest)


def _simhash_keys(file: ArrayFile, rows: Array, rules: Rules, statistics: Statistics) -> Keys:
    return signatures.simhash_keys(row_tokens(file), rows, statistics.weights(), rules.preset.hamming)


def simhash_table(hamming: int) -> KeyTable:
    return KeyTable("simhash", _simhash_keys, signatures.simhash_shift(hamming))


def piece_keys(of_text: bool, file: ArrayFile, rows: Array, *_: object) -> Keys:
    """Of plain text, or else of answers."""
    tokens = row_tokens(file)
    pieces = file["pieces"]
    fields = tokens.bounds.searchsorted(pieces >> 8, "right") - 1
    is_wanted = np.zeros(len(tokens.kinds), bool)
    is_wanted[rows] = (tokens.kinds[rows] == TEXT) == of_text
    chosen = is_wanted[fields // FIELDS] & (fields % FIELDS >= (PROMPT if of_text else CHOSEN))
    return signatures.piece_keys(tokens, pieces[chosen], fields[chosen])


CONTENTS = KeyTable("contents", partial(_stored_keys, "contents"))
UNLABELLED_PAIRS = KeyTable("unlabelled", partial(_stored_keys, "unlabelled"))
URLS = KeyTable("urls", partial(_stored_keys, "urls"))
MINHASH = KeyTable("minhash", _minhash_keys)
ANSWER_PIECES = KeyTable("answers", partial(piece_keys, False))


@dataclass
class TokenCheck:
    """A `Check` whose pairs share a key in one of `tables`, and pass one of the checks of `similarity`."""

    job: Job
    reason: Reason
    check: int
    tables: Sequence[KeyTable]
    present: Array  # read when the first candidates are asked for
    limit: int | None = None  # as for `Buckets`

    @cached_property
    def _buckets(self) -> list[Buckets]:
        return [Buckets(self.job, table, self.present, self.limit) for table in self.tables]

    def candidates(self, kept: Array, first_round: bool) -> Iterable[Array]:
        return chain.from_iterable(buckets.pairs(kept, int(first_round)) for buckets in self._buckets)

    def verify(self, pairs: Array) -> Array:
        return token_scores(self.job, self.check, pairs)


def token_scores(job: Job, check: int, pairs: Array) -> Array:
    """A score for each of the sorted pairs; 0 for no duplicate. Any further columns are for the check."""
    tasks = [(check, job.shards, some, job.rules, job.statistics) for some in job.tasks_of(pairs)]
    return joined(job.runner.map(_scores, tasks, "verifying"), np.float32)


def _scores(check: int, shards: ShardSet, pairs: Array, rules: Rules, statistics: Statistics) -> Array:
    rows = distinct(pairs[:, :2])
    tokens = shards.gather(rows)
    pairs = np.concatenate([rows.searchsorted(pairs[:, :2]), pairs[:, 2:]], axis=1)
    preset = rules.preset
    if check == similarity.OVERLAP:
        return similarity.overlaps(tokens, pairs, _OVERLAP_FOR_RECORDS if preset.by_character else preset.similarity)
    weights = statistics.weights()
    if check == similarity.RECORD:
        return record_scores(tokens, pairs, preset.similarity, weights)
    return similarity.scores(check, tokens, pairs, preset.similarity, preset.always_strict, weights)


def near_copy_checks(job: Job, present: Array) -> list[TokenCheck]:
    """Those of the job's layers, in their order."""
    layers = job.rules.layers
    by_character = job.rules.preset.by_character
    near = similarity.RECORD if by_character else similarity.NEAR
    checks = []
    if "url" in layers:
        checks.append(TokenCheck(job, Reason("url", "near-copy at the same URL"), near, [URLS], present))
    if "document" in layers:
        tables = [MINHASH] if by_character else [MINHASH, simhash_table(job.rules.preset.hamming)]
        tables += [word_vector_table(job)] if "word_vectors" in job.rules.methods else []
        checks.append(TokenCheck(job, Reason("document", "near-copy"), near, tables, present))
    if "paragraph" in layers and not by_character:
        may_have_answer = present & (job.shards.column("kinds", np.uint8) != TEXT)
        reason = Reason("paragraph", "same prompt, and the answer is part of the kept one")
        checks.append(TokenCheck(job, reason, similarity.CONTAINED, [ANSWER_PIECES], may_have_answer))
    return checks
