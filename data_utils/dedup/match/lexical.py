"""The checks that remove whole rows by their tokens, each with the keys that propose its pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from string import ascii_lowercase

import numpy as np

from data_utils.dedup.config import Rules
from data_utils.dedup.kernels import forms, signatures, similarity
from data_utils.dedup.kernels.characters import letter_code
from data_utils.dedup.kernels.codes import TEXT
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.kernels.records import record_scores
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PROMPT
from data_utils.dedup.kernels.sides import Judge
from data_utils.dedup.kernels.signatures import Keys
from data_utils.dedup.kernels.tokens import lexicon
from data_utils.dedup.match import shuffle
from data_utils.dedup.match.buckets import Buckets, KeyTable, Reason
from data_utils.dedup.match.shuffle import Spill, decode, distinct
from data_utils.dedup.match.titles import TITLES
from data_utils.dedup.match.word_vectors import word_vector_table
from data_utils.dedup.signature import Job, ShardSet, Statistics, row_tokens, tasks_in
from data_utils.dedup.store import ArrayFile

_COMMON_SHARE = 0.01
_COMMON_AT_LEAST = 30
_ATTESTED = 3  # rows that have a word


def _stored_keys(names: tuple[str, ...], file: ArrayFile, rows: Array, *_: object) -> Keys:
    """Rows with other tasks share no key."""
    keys = np.stack([file.view(name)[rows] for name in names if name in file], axis=1)
    at, column = np.nonzero(keys)
    return Keys(keys[at, column] + tasks_in(file)[rows[at]], rows[at].astype(np.uint32), np.zeros(len(at), np.uint32))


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


CONTENTS = KeyTable("contents", partial(_stored_keys, ("contents", "writings")))
UNLABELLED_PAIRS = KeyTable("unlabelled", partial(_stored_keys, ("unlabelled",)))
URLS = KeyTable("urls", partial(_stored_keys, ("urls",)))
MINHASH = KeyTable("minhash", _minhash_keys)
ANSWER_PIECES = KeyTable("answers", partial(piece_keys, False))


@dataclass
class TokenCheck:
    """A `Check` whose pairs share a key in one of `tables`, and pass one of the checks of `similarity`."""

    job: Job
    reason: Reason
    check: int
    tables: Sequence[KeyTable]
    present: Array  # read when the first matches are asked for
    _tested: list[Spill] = field(default_factory=list, init=False)

    @cached_property
    def _buckets(self) -> list[Buckets]:
        return [Buckets(self.job, table, self.present) for table in self.tables]

    def matches(self, kept: Array, first_round: bool) -> tuple[Array, Array]:
        job = self.job
        spills = [each for buckets in self._buckets for each in buckets.pairs(kept, int(first_round))]
        common = self.check, job.shards, job.rules, job.statistics
        tasks = [
            (shuffle.files_for(spills, shards), shuffle.files_for(self._tested, shards), shards, *common)
            for shards in shuffle.divide(spills)
        ]
        self._tested += spills
        found = list(job.runner.map(_matches, tasks, "verifying"))
        return decode(joined((each[0] for each in found), np.uint64)), joined((each[1] for each in found), np.float32)

    def verify(self, pairs: Array) -> Array:
        return token_scores(self.job, self.check, pairs)


def _matches(
    new: list[str], tested: list[str], own: range, check: int, shards: ShardSet, rules: Rules, statistics: Statistics
) -> tuple[Array, Array]:
    codes = distinct(shuffle.collect(new, own))
    codes = np.setdiff1d(codes, distinct(shuffle.collect(tested, own)), assume_unique=True)
    found = joined(
        (_scores(check, shards, some, rules, statistics) for some in shards.batches(decode(codes))), np.float32
    )
    return codes[found > 0], found[found > 0]


def token_scores(job: Job, check: int, pairs: Array) -> Array:
    """A score for each of the sorted pairs; 0 for no duplicate."""
    tasks = [(check, job.shards, some, job.rules, job.statistics) for some in job.shards.batches(pairs)]
    return joined(job.runner.map(_scores, tasks, "verifying"), np.float32)


def _scores(check: int, shards: ShardSet, pairs: Array, rules: Rules, statistics: Statistics) -> Array:
    rows = distinct(pairs)
    tokens = shards.gather(rows)
    pairs = rows.searchsorted(pairs)
    if check == similarity.RECORD:
        return record_scores(tokens, pairs, rules.preset.similarity, statistics.weights())
    if rules.preset.by_character:  # its forms say other things
        tokens = tokens._replace(forms=np.zeros_like(tokens.forms), traits=np.full_like(tokens.traits, forms.KNOWN))
    return similarity.scores(check, tokens, pairs, judge_of(rules, statistics))


def judge_of(rules: Rules, statistics: Statistics) -> Judge:
    return Judge(
        threshold=rules.preset.similarity,
        always_strict=rules.preset.always_strict,
        weights=statistics.weights(),
        unique_weight=statistics.weight_of(1),
        attested_weight=statistics.weight_of(_ATTESTED),
        top_weight=max(statistics.weight_of(0) - 1, 1e-6),
        lexicon=lexicon(),
        letters=np.array([letter_code(ord(letter)) for letter in ascii_lowercase]),
    )


def near_copy_checks(job: Job, present: Array, near: int = similarity.NEAR) -> list[TokenCheck]:
    """Those of the job's layers, in their order."""
    layers = job.rules.layers
    by_character = job.rules.preset.by_character
    near = similarity.RECORD if by_character else near
    checks = []
    if "url" in layers:
        checks.append(TokenCheck(job, Reason("url", "near-copy at the same URL"), near, [URLS], present))
    if "document" in layers:
        tables = [MINHASH, TITLES] if by_character else [MINHASH, simhash_table(job.rules.preset.hamming)]
        tables += [word_vector_table(job)] if "word_vectors" in job.rules.methods else []
        checks.append(TokenCheck(job, Reason("document", "near-copy"), near, tables, present))
    if "paragraph" in layers and not by_character:
        may_have_answer = present & (job.shards.column("kinds", np.uint8) != TEXT)
        reason = Reason("paragraph", "same prompt, and the answer is part of the kept one")
        checks.append(TokenCheck(job, reason, similarity.CONTAINED, [ANSWER_PIECES], may_have_answer))
    return checks
