"""Signature, match, cluster, filter. Whole rows go first, so that no passage is cut for a row that then goes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_utils.dedup import cluster
from data_utils.dedup.cluster import NOBODY, Decisions
from data_utils.dedup.config import Rules
from data_utils.dedup.filter import cuts
from data_utils.dedup.filter.finishing import Outcome
from data_utils.dedup.index import Index
from data_utils.dedup.kernels import similarity
from data_utils.dedup.kernels.codes import BAD, PAIR, TEXT
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.match import lexical
from data_utils.dedup.match.against.scanning import OVERLAP, find_leaks
from data_utils.dedup.match.buckets import Buckets, Check, Reason
from data_utils.dedup.match.sentence import SentenceCheck
from data_utils.dedup.match.shuffle import collect, decode, distinct
from data_utils.dedup.runners import Runner
from data_utils.dedup.signature import Job, Shard, ShardSet, Statistics
from data_utils.errors import DataError
from data_utils.sources.base import hash_of

BAD_ROW = Reason("bad_row", "cannot be read")
NOTHING_CUT = "nothing is cut: only plain text is, and these rows are removed whole or kept"
_MOST_ROWS = 2**32


def make_job(
    rules: Rules,
    runner: Runner,
    folder: str,
    inputs: Sequence[Shard],
    evaluation: Sequence[Shard] = (),
    index: Index | None = None,
) -> Job:
    """Numbers the rows through, and finds the token statistics: the index's, or else the inputs'."""
    indexed = index.shards() if index else []
    shards = ShardSet([*evaluation, *indexed, *inputs])
    if shards.rows >= _MOST_ROWS:
        raise DataError(f"One run takes fewer than {_MOST_ROWS:,} rows, its index included. Divide the data.")
    identity = rules, index is not None, [[shard.url for shard in group] for group in (evaluation, indexed, inputs)]
    folder = f"{folder}/{hash_of(identity)[:32]}"
    statistics = (index and index.statistics()) or Statistics.of(ShardSet(inputs), f"{folder}/statistics")
    first_indexed, first_input = shards.bounds[[len(evaluation), len(evaluation) + len(indexed)]].tolist()
    return Job(rules, runner, folder, shards, statistics, first_indexed, first_input, index is not None)


def run_layers(job: Job, index: Index | None = None, topic_floor: int | None = None) -> Outcome:
    """Decides on every row and passage. Nothing is written but work files."""
    layers = job.rules.layers
    kinds = job.shards.column("kinds", np.uint8)
    decisions = Decisions(np.ones(job.shards.rows, bool))
    decisions.remove(np.flatnonzero(kinds == BAD), NOBODY, 0.0, BAD_ROW)
    if index:
        indexed = slice(job.first_indexed, job.first_input)
        decisions.present[indexed] = decisions.kept[indexed] = index.kept()
    if job.first_indexed:  # before the copies, each of which has its own passage in the log
        with decisions.timing(OVERLAP.layer):
            for rows, items, scores in find_leaks(job):
                decisions.remove(rows, items, scores, OVERLAP)
    same_text = remove_copies(job, decisions)
    distinct_rows = decisions.present.copy()
    conflicts = _conflicts(job, distinct_rows) if (kinds == PAIR).any() else np.empty((0, 2), np.int64)

    checks: list[Check] = [replace(same_text)] if job.rules.domain_cap else []
    checks += lexical.near_copy_checks(job, distinct_rows)
    sentence = SentenceCheck(job, index.vector_files() if index else []) if "sentence" in layers else None
    checks += [sentence] if sentence else []
    decisions.settle(checks)
    while job.rules.domain_cap and cluster.apply_domain_cap(job, decisions, job.rules.domain_cap):
        decisions.settle(checks)  # among the rows that came back
    if sentence and sentence.unreadable:
        job.notes.append(
            f"the sentence layer passed over {sentence.unreadable:,} rows in a script that its encoder cannot read; "
            "the multilingual encoder can"
        )

    if (kinds[job.first_input :] == TEXT).any() and not job.rules.preset.by_character:
        found = cuts.find_cuts(job, decisions, distinct_rows if index else decisions.kept)
    else:
        found = cuts.Cuts()
        if set(layers) & set(cuts.CUTTING_LAYERS) and job.shards.rows > job.first_input:
            job.notes.append(NOTHING_CUT)
    decisions.send_copies_after_originals()
    if topic_floor:
        cluster.apply_topic_floor(job, decisions, topic_floor)
    return Outcome(decisions, found, conflicts, sentence)


def remove_copies(job: Job, decisions: Decisions) -> lexical.TokenCheck:
    """First, whatever the layers: the others then see one row of any number of copies."""
    reason = Reason(job.rules.layers[0], "same text")
    with decisions.timing(reason.layer):
        check = lexical.TokenCheck(job, reason, similarity.EXACT, [lexical.CONTENTS], decisions.present)
        pairs = check.matches(decisions.kept, True)[0]
        decisions.copies = pairs[np.diff(pairs[:, 0], prepend=NOBODY) > 0]  # each with the earliest of its originals
        if job.rules.domain_cap:
            decisions.copies = cluster.copies_within_domains(job, decisions.copies)
        decisions.remove(decisions.copies[:, 0], decisions.copies[:, 1], 1.0, reason)
    return check


def _conflicts(job: Job, distinct_rows: Array) -> Array:
    found = Buckets(job, lexical.UNLABELLED_PAIRS, distinct_rows).pairs(distinct_rows, 1)
    pairs = decode(distinct(collect([each.url for each in found], range(len(job.shards.shards)))))
    contents = job.shards.column("contents", np.uint64)
    return pairs[contents[pairs[:, 0]] != contents[pairs[:, 1]]]  # an index or an evaluation set may hold copies
