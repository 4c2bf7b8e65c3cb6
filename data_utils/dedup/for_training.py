"""Judges the rows of a training run's sources, and writes none of them back."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.cluster import NOBODY, Decisions
from data_utils.dedup.config import PRESETS, REASONS, DedupRequest, Rules
from data_utils.dedup.filter.characters import character_ranges
from data_utils.dedup.filter.cuts import CUTTING_LAYERS, read_cuts
from data_utils.dedup.filter.diversity import Diversity, survey_shard
from data_utils.dedup.filter.finishing import Outcome
from data_utils.dedup.kernels.buckets import components
from data_utils.dedup.kernels.codes import BAD, DIALOGUE
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.kernels.similarity import ALIKE
from data_utils.dedup.match.lexical import near_copy_checks
from data_utils.dedup.match.shuffle import distinct, encode
from data_utils.dedup.pipeline import NOTHING_CUT, make_job, remove_copies, run_layers
from data_utils.dedup.rows.blocks import read_table
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.rows.inputs import Entry, example_entries, spooled
from data_utils.dedup.runners import Runner
from data_utils.dedup.signature import Job, Shard, make_shards
from data_utils.dedup.summary import cluster_figures, layer_figures
from data_utils.sources.base import Source

logger = logging.getLogger(__name__)


class Judgement(NamedTuple):
    """The verdicts on some rows, as the columns of two tables."""

    rows: dict[str, Array]  # layer, keeper, score, quality and group
    cuts: dict[str, Array]  # row, start and end, in characters
    figures: dict[str, Any]


def judge_splits(splits: Sequence[tuple[Source, bool]], request: DedupRequest, work: str) -> Judgement:
    """Each split is a source, and whether its held-out rows are meant. Rows are numbered through, bad ones too."""
    rules = Rules(PRESETS[request.preset], request.layers, (), request.encoder)
    runner = Runner()
    logger.info("Deduplicating (%s)", ", ".join(request.layers))
    blocks = [
        block for source, held_out in splits for block in spooled(example_entries(source, held_out), source.name, work)
    ]
    job = make_job(rules, runner, work, make_shards(blocks, rules, runner, work))
    outcome = run_layers(job)
    decisions = outcome.decisions
    layers = np.array([REASONS.index(reason.layer) if reason.layer in REASONS else 0 for reason in decisions.reasons])
    layers = np.where(decisions.kept, 0, layers[decisions.reason_codes]).astype(np.uint8)
    qualities = joined(runner.map(_qualities, [(shard,) for shard in job.shards.shards], "rating"), np.int32)
    qualities[np.isin(layers, [REASONS.index(layer) for layer in CUTTING_LAYERS])] = -1  # only a part of another row
    rows = {
        "layer": layers,
        "keeper": decisions.keepers,
        "score": decisions.scores,
        "quality": qualities,
        "group": _groups(job, decisions, work),
    }
    figures = {
        "rows": job.shards.rows,
        "layers": layer_figures(job, outcome),
        "conflicts": len(outcome.conflicts),
        "notes": [note for note in job.notes if note != NOTHING_CUT],
        **cluster_figures(job, decisions),
        "diversity": _diversity(job, outcome).figures(),
    }
    cuts = _cuts_in_characters(job, outcome)
    store.remove(work)
    return Judgement(rows, cuts, figures)


def _diversity(job: Job, outcome: Outcome) -> Diversity:
    diversity = Diversity()
    weights = job.statistics.weights()
    for number, (shard, rows) in enumerate(job.shards):
        cuts = read_cuts(outcome.cuts.files.get(number))
        diversity.add(survey_shard(shard.open(), outcome.decisions.kept[rows], cuts, weights))
    return diversity


def _groups(job: Job, decisions: Decisions, work: str) -> Array:
    """The earliest row that each is tied to: by a near-copy of its prompt, or by being its duplicate."""
    removed = np.flatnonzero(decisions.keepers != NOBODY)
    pairs = [np.stack([removed, decisions.keepers[removed]], axis=1)]
    if (job.shards.column("kinds", np.uint8) >= DIALOGUE).any():
        prompts = (
            Entry(Fields(prompt=prompt, kind=kind if kind == BAD else min(kind, DIALOGUE)))
            for table in (read_table(shard.content(job.rules)) for shard in job.shards.shards)
            for prompt, kind in zip(table["prompt"].to_pylist(), table["kind"].to_pylist(), strict=True)
        )
        rules = Rules(job.rules.preset, ("document",))
        shards = make_shards(list(spooled(prompts, "prompts", work)), rules, job.runner, work)
        job = make_job(rules, job.runner, work, shards)
        decisions = Decisions(np.ones(job.shards.rows, bool))
        remove_copies(job, decisions)
        decisions.settle(near_copy_checks(job, decisions.present, ALIKE), exhaustive=True)
        pairs += [decisions.copies, decisions.pairs]
    return components(np.concatenate(pairs), job.shards.rows)


def _qualities(shard: Shard) -> Array:
    """A row's distinct tokens: the fuller of two near-copies has more, and padding by repetition adds none."""
    file = shard.open()
    rows = np.repeat(np.arange(shard.rows, dtype=np.uint64), file.view("lengths"))
    owners = distinct(encode(rows, file.view("tokens"))) >> np.uint64(32)
    return np.bincount(owners.astype(np.int64), minlength=shard.rows).astype(np.int32)


def _cuts_in_characters(job: Job, outcome: Outcome) -> dict[str, Array]:
    found = [np.empty((0, 3), np.int64)]
    for number, url in sorted(outcome.cuts.files.items()):
        cuts = read_cuts(url)
        table = read_table(job.shards.shards[number].content(job.rules))
        ranges = character_ranges(table["prompt"].take(np.unique(cuts["row"])).to_pylist(), cuts)
        found.append(np.column_stack([cuts["row"] + job.shards.bounds[number], np.concatenate(ranges)]))
    return dict(zip(("row", "start", "end"), np.concatenate(found).T.copy(), strict=True))
