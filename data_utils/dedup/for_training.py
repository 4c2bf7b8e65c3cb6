"""Deduplicates a training run's sources before their split. The verdicts are cached beside the phases."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.clusters import cluster_figures
from data_utils.dedup.config import PRESETS, DedupRequest
from data_utils.dedup.decisions import NOBODY, Decisions
from data_utils.dedup.diversity import Diversity, survey_shard
from data_utils.dedup.engine import NOTHING_CUT, Outcome, make_job, make_shards, remove_copies, run_layers
from data_utils.dedup.job import Job
from data_utils.dedup.kernels.buckets import components
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import BAD, DIALOGUE
from data_utils.dedup.key_tables import distinct, encode
from data_utils.dedup.layers.cuts import CUTTING_LAYERS, character_ranges
from data_utils.dedup.layers.lexical import near_copy_checks
from data_utils.dedup.rows.blocks import read_table
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.rows.inputs import example_entries, spooled
from data_utils.dedup.runners import Runner
from data_utils.dedup.shards import Rules, Shard
from data_utils.dedup.summary import layer_figures
from data_utils.phases import cache
from data_utils.phases.duplicates import REASONS, in_order, write_columns

if TYPE_CHECKING:
    from data_utils.phases.corpus import Member

logger = logging.getLogger(__name__)


def build_verdicts(folder: Path, members: Sequence["Member"], request: DedupRequest) -> cache.Manifest:
    """Rows are numbered as `in_order` gives the splits. Bad rows keep their numbers."""
    rules, runner, work = (
        Rules(PRESETS[request.preset], request.layers, (), request.encoder),
        Runner(),
        f"{folder}/work",
    )
    logger.info("Deduplicating (%s)", ", ".join(request.layers))
    blocks = [
        block
        for member, held_out in in_order(members)
        for block in spooled(example_entries(member.source, held_out), member.source.name, work)
    ]
    job = make_job(rules, runner, work, make_shards(blocks, rules, runner, work))
    outcome = run_layers(job)
    decisions = outcome.decisions
    layers = np.array([REASONS.index(reason.layer) if reason.layer in REASONS else 0 for reason in decisions.reasons])
    columns: dict[str, Array] = {
        "layer": np.where(decisions.kept, 0, layers[decisions.reason_codes]).astype(np.uint8),
        "keeper": decisions.keepers,
        "score": decisions.scores,
        "quality": np.concatenate(
            [np.empty(0, np.int32), *runner.map(_qualities, [(shard,) for shard in job.shards.shards], "rating")]
        ),
        "group": _groups(job, decisions, work),
    }
    columns["quality"][
        np.isin(columns["layer"], [REASONS.index(layer) for layer in CUTTING_LAYERS])
    ] = -1  # only a part
    write_columns(cache.arrow_file(folder, "rows"), columns)
    write_columns(cache.arrow_file(folder, "cuts"), _cuts_in_characters(job, outcome))
    figures = cluster_figures(job, decisions) | {"diversity": _diversity(job, outcome)}
    store.remove(work)
    return {
        "sources": [{"name": member.source.name} for member in members],
        "rows": job.shards.rows,
        "layers": layer_figures(job, outcome),
        "conflicts": len(outcome.conflicts),
        "notes": [note for note in job.notes if note != NOTHING_CUT],
        **figures,
    }


def _diversity(job: Job, outcome: Outcome) -> dict[str, dict[str, float]]:
    before, after, weights = Diversity(), Diversity(), job.statistics.weights()
    for shard, rows in job.shards:
        cuts = outcome.cuts[slice(*outcome.cuts["row"].searchsorted([rows.start, rows.stop]))].copy()
        cuts["row"] -= rows.start
        own_before, own_after = survey_shard(shard.open(), outcome.decisions.kept[rows], cuts, weights)
        before.add(own_before)
        after.add(own_after)
    return {"before": before.figures(before), "after": after.figures(before)}


def _groups(job: Job, decisions: Decisions, work: str) -> Array:
    """The earliest row that each is tied to: by a near-copy of its prompt, or by being its duplicate."""
    removed = np.flatnonzero(decisions.keepers != NOBODY)
    pairs = [np.stack([removed, decisions.keepers[removed]], axis=1)]
    if (job.shards.column("kinds", np.uint8) >= DIALOGUE).any():
        prompts = (
            (Fields(prompt=prompt, kind=kind if kind == BAD else min(kind, DIALOGUE)), None, None)
            for table in (read_table(shard.content(job.rules)) for shard in job.shards.shards)
            for prompt, kind in zip(table["prompt"].to_pylist(), table["kind"].to_pylist(), strict=True)
        )
        rules = Rules(job.rules.preset, ("document",))
        job = make_job(
            rules, job.runner, work, make_shards(list(spooled(prompts, "prompts", work)), rules, job.runner, work)
        )
        decisions = Decisions(np.ones(job.shards.rows, bool))
        remove_copies(job, decisions)
        decisions.settle(near_copy_checks(job, decisions.present), exhaustive=True)
        pairs += [decisions.copies, decisions.pairs]
    return components(np.concatenate(pairs), job.shards.rows)


def _qualities(shard: Shard) -> Array:
    """A row's distinct tokens: the fuller of two near-copies has more, and padding by repetition adds none."""
    file = shard.open()
    rows = np.repeat(np.arange(shard.rows, dtype=np.uint64), file.view("lengths"))
    owners = distinct(encode(rows, file.view("tokens"))) >> np.uint64(32)
    return np.bincount(owners.astype(np.int64), minlength=shard.rows).astype(np.int32)


def _cuts_in_characters(job: Job, outcome: Outcome) -> dict[str, Array]:
    found = []
    for shard, rows in job.shards:
        cuts = outcome.cuts[slice(*outcome.cuts["row"].searchsorted([rows.start, rows.stop]))]
        if len(cuts):
            own = np.unique(cuts["row"])
            texts = read_table(shard.content(job.rules))["prompt"].take(own - rows.start).to_pylist()
            found += [
                (row, *each) for row, ranges in zip(own, character_ranges(texts, cuts), strict=True) for each in ranges
            ]
    return dict(zip(("row", "start", "end"), np.array(found, np.int64).reshape(-1, 3).T.copy(), strict=True))
