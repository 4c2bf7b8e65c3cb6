"""Runs the layers over a job's shards. Whole rows go first, so that no passage is cut for a row that then goes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from data_utils.dedup import quotas
from data_utils.dedup.decisions import NOBODY, Check, Decisions, Reason
from data_utils.dedup.job import Job, Statistics
from data_utils.dedup.kernels import similarity
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import BAD, PAIR, TEXT
from data_utils.dedup.key_tables import Buckets, decode, distinct
from data_utils.dedup.layers import cuts, lexical
from data_utils.dedup.layers.against import OverlapCheck
from data_utils.dedup.rows.blocks import Block
from data_utils.dedup.runners import Runner
from data_utils.dedup.shards import Rules, Shard, ShardSet, hash_block
from data_utils.errors import DataError
from data_utils.sources.base import hash_of

if TYPE_CHECKING:
    from data_utils.dedup.index import Index
    from data_utils.dedup.layers.sentence import SentenceCheck

logger = logging.getLogger(__name__)

BAD_ROW = Reason("bad_row", "cannot be read")
NOTHING_CUT = "nothing is cut: only plain text is, and these rows are removed whole or kept"
_MOST_ROWS = 2**32


@dataclass
class Outcome:
    decisions: Decisions
    cuts: Array
    emptied: dict[int, list[int]]  # the sources of each row that had nothing left
    conflicts: Array  # pairs of rows that are one preference pair with opposite labels
    sentence: "SentenceCheck | None"


def make_shards(blocks: Sequence[Block], rules: Rules, runner: Runner, folder: str) -> list[Shard]:
    results = list(runner.map(hash_block, [(block, rules, folder) for block in blocks], "reading"))
    if reused := sum(was_there for _, was_there in results):
        logger.info("Resuming: %d of %d shards were finished already.", reused, len(blocks))
    return [shard for shard, _ in results]


def make_job(
    rules: Rules,
    runner: Runner,
    folder: str,
    inputs: Sequence[Shard],
    evaluation: Sequence[Shard] = (),
    index: "Index | None" = None,
) -> Job:
    indexed = index.shards() if index else []
    shards = ShardSet([*evaluation, *indexed, *inputs])
    if shards.rows >= _MOST_ROWS:
        raise DataError(f"One run takes fewer than {_MOST_ROWS:,} rows, its index included. Divide the data.")
    identity = rules, [[shard.url for shard in group] for group in (evaluation, indexed, inputs)]
    folder = f"{folder}/{hash_of(identity)[:32]}"
    statistics = (index and index.statistics()) or Statistics.of(ShardSet(inputs), f"{folder}/statistics")
    first_indexed, first_input = shards.bounds[[len(evaluation), len(evaluation) + len(indexed)]].tolist()
    return Job(rules, runner, folder, shards, statistics, first_indexed, first_input)


def run_layers(job: Job, index: "Index | None" = None, topic_floor: int | None = None) -> Outcome:
    layers, kinds = job.rules.layers, job.shards.column("kinds", np.uint8)
    decisions = Decisions(np.ones(job.shards.rows, bool))
    decisions.remove(np.flatnonzero(kinds == BAD), NOBODY, 0.0, BAD_ROW)
    if index:
        indexed = slice(job.first_indexed, job.first_input)
        decisions.present[indexed] = decisions.kept[indexed] = index.kept()
    same_text = remove_copies(job, decisions)
    distinct_rows = decisions.present.copy()
    conflicts = _conflicts(job, distinct_rows) if (kinds == PAIR).any() else np.empty((0, 2), np.int64)

    checks: list[Check] = [OverlapCheck(job, distinct_rows)] if job.first_indexed else []
    checks += [same_text] if job.rules.domain_cap else []
    checks += lexical.near_copy_checks(job, distinct_rows)
    sentence = None
    if "sentence" in layers:
        from data_utils.dedup.layers.sentence import SentenceCheck  # needs the semantic extra

        checks.append(sentence := SentenceCheck(job, index.vector_files() if index else []))
    decisions.settle(checks)
    while job.rules.domain_cap and quotas.apply_domain_cap(job, decisions, job.rules.domain_cap):
        decisions.settle(checks)  # among the rows that came back
    if sentence and sentence.unreadable:
        job.notes.append(
            f"the sentence layer passed over {sentence.unreadable:,} rows in a script that its encoder cannot read; "
            "the multilingual encoder can"
        )

    if (kinds[job.first_input :] == TEXT).any() and not job.rules.preset.by_character:
        found, emptied = cuts.find_cuts(job, decisions, distinct_rows)
    else:
        found, emptied = np.empty(0, cuts.CUT), {}
        if set(layers) & set(cuts.CUTTING_LAYERS) and job.shards.rows > job.first_input:
            job.notes.append(NOTHING_CUT)
    decisions.send_copies_after_originals()
    if topic_floor:
        quotas.apply_topic_floor(job, decisions, topic_floor)
    return Outcome(decisions, found, emptied, conflicts, sentence)


def remove_copies(job: Job, decisions: Decisions) -> Check:
    """First, whatever the layers: the others then see one row of any number of copies."""
    reason = Reason(job.rules.layers[0], "same text")
    with decisions.timing(reason.layer):
        check = lexical.TokenCheck(job, reason, similarity.EXACT, [lexical.CONTENTS], decisions.present)
        pairs = decode(np.sort(np.concatenate([np.empty(0, np.uint64), *check.candidates(decisions.kept, True)])))
        decisions.copies = pairs[check.verify(pairs) > 0]
        if job.rules.domain_cap:
            decisions.copies = quotas.copies_within_domains(job, decisions.copies)
        decisions.remove(decisions.copies[:, 0], decisions.copies[:, 1], 1.0, reason)
    return check


def _conflicts(job: Job, distinct_rows: Array) -> Array:
    found = Buckets(job, lexical.UNLABELLED_PAIRS, distinct_rows).pairs(distinct_rows, 1)
    pairs = decode(distinct(np.concatenate([np.empty(0, np.uint64), *found])))
    contents = job.shards.column("contents", np.uint64)
    return pairs[contents[pairs[:, 0]] != contents[pairs[:, 1]]]  # an index or an evaluation set may hold copies
