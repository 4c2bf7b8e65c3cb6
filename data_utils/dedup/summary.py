"""What a run did, as figures and as the tables on the terminal."""

import logging
from typing import Any

import numpy as np

from data_utils.dedup.cluster import NOBODY, Decisions
from data_utils.dedup.config import DedupConfig
from data_utils.dedup.filter.diversity import Diversity
from data_utils.dedup.filter.finishing import REPORT_VERSION, Origins, Outcome
from data_utils.dedup.pipeline import BAD_ROW
from data_utils.dedup.rows.blocks import read_table
from data_utils.dedup.signature import Job
from data_utils.errors import printable

logger = logging.getLogger(__name__)

_LISTED = 5
_DIVERSITY = {
    "tokens": ("tokens", ",d"),
    "ngram_coverage": ("trigram coverage", ".1%"),
    "distinct_ngram_share": ("distinct trigrams", ".1%"),
    "topic_entropy": ("topic entropy, bits", ".2f"),
    "language_entropy": ("language entropy, bits", ".2f"),
    "domain_entropy": ("domain entropy, bits", ".2f"),
}
_SIZES = {"2": 2, "3 to 4": 3, "5 to 9": 5, "10 to 99": 10, "100 or more": 100}  # with the least that each holds
_LARGEST = 5
_CHARACTERS_PER_FIELD = 160


def layer_figures(job: Job, outcome: Outcome) -> dict[str, dict[str, Any]]:
    """What each layer removed and cut, and how long it took."""
    decisions = outcome.decisions
    cuts = outcome.cuts
    removed = job.first_input + np.flatnonzero(~decisions.kept[job.first_input :])
    keepers = decisions.keepers[removed]
    by_row = np.array([reason.layer for reason in decisions.reasons], object)[decisions.reason_codes[removed]]
    by_row[(keepers != NOBODY) & (keepers < job.first_indexed)] = "against"
    return {
        layer: {
            "removed": int((by_row == layer).sum()),
            "cut_passages": cuts.passages[layer],
            "cut_tokens": cuts.tokens[layer],
            "seconds": float(decisions.seconds[layer]),
        }
        for layer in (*(["against"] if job.first_indexed else []), *job.rules.layers)
    }


def summarise(
    job: Job, outcome: Outcome, origins: Origins, bad_rows: list[str], diversity: Diversity
) -> dict[str, Any]:
    """What `deduplicate` returns."""
    keepers = outcome.decisions.keepers[job.first_input :]
    indexed = int(((job.first_indexed <= keepers) & (keepers < job.first_input)).sum())
    notes = [f"{indexed:,} rows went for rows of earlier runs, which the index stands for"] if indexed else []
    return {
        "format_version": REPORT_VERSION,
        "rows_read": job.shards.rows - job.first_input,
        "rows_kept": int(outcome.decisions.kept[job.first_input :].sum()),
        "layers": layer_figures(job, outcome),
        "bad_rows": bad_rows,
        "conflicts": [
            {"row": row - job.first_input, **origins.describe(other)} for row, other in outcome.conflicts.tolist()
        ],
        "diversity": diversity.figures(),
        "notes": job.notes + notes,
    }


def log_summary(summary: dict[str, Any], config: DedupConfig) -> None:
    """The tables and warnings that end a run."""
    logger.info(f"{'layer':<12}{'rows removed':>14}{'passages cut':>14}{'tokens cut':>14}{'seconds':>10}")
    for layer, own in summary["layers"].items():
        counts = "".join(f"{own[name]:>14,}" for name in ("removed", "cut_passages", "cut_tokens"))
        logger.info(f"{layer:<12}{counts}{own['seconds']:>10.1f}")
    logger.info(f"\n{'diversity':<26}{'before':>14}{'after':>14}")
    for key, (label, style) in _DIVERSITY.items():
        before, after = (format(summary["diversity"][when][key], style) for when in ("before", "after"))
        logger.info("%-26s%14s%14s", label, before, after)
    logger.info("")
    for note in summary["notes"]:
        logger.info("note: %s", note)
    if bad := summary["bad_rows"]:
        logger.warning("%s bad rows are left out. --removed lists them all, as %s.", f"{len(bad):,}", BAD_ROW.layer)
        for text in bad[:_LISTED]:
            logger.info("  %s", printable(text))
    if conflicts := summary["conflicts"]:
        logger.warning(
            "%s label conflicts: a pair comes again with its sides flipped. --json lists them all.",
            f"{len(conflicts):,}",
        )
        for conflict in conflicts[:_LISTED]:
            other = next(
                (f"{conflict[f'{kind}_row']} of {conflict[kind]}" for kind in ("against", "index") if kind in conflict),
                conflict["kept_row"],
            )
            logger.info("  row %s contradicts row %s", conflict["row"], printable(str(other)))
    counts = f"{summary['rows_kept']:,} of {summary['rows_read']:,}"
    logger.info("Kept %s rows in %s (%.1f s).", counts, printable(config.output), summary["seconds"])


def cluster_figures(job: Job, decisions: Decisions) -> dict[str, Any]:
    """A cluster is a row that stays, with the rows that went for it."""
    removed = np.flatnonzero(~decisions.kept & (decisions.keepers != NOBODY))
    keepers, duplicates = np.unique(decisions.keepers[removed], return_counts=True)
    sizes = duplicates + 1
    counts = np.bincount(np.digitize(sizes, list(_SIZES.values())) - 1, minlength=len(_SIZES))
    largest = []
    for cluster in np.argsort(-sizes, kind="stable")[:_LARGEST]:
        members = removed[decisions.keepers[removed] == keepers[cluster]]
        furthest = members[decisions.scores[members].argmin()]  # the likeliest to have gone by mistake
        largest.append(
            {
                "rows": int(sizes[cluster]),
                "kept": _excerpt(job, keepers[cluster]),
                "removed": _excerpt(job, furthest),
                "layer": decisions.reasons[decisions.reason_codes[furthest]].layer,
            }
        )
    return {
        "clusters": len(keepers),
        "cluster_sizes": dict(zip(_SIZES, counts.tolist(), strict=True)),
        "largest_clusters": largest,
    }


def _excerpt(job: Job, row: int) -> str:
    [(number, own)] = job.shards.by_shard(np.array([row]))
    [cells] = read_table(job.shards.shards[number].content(job.rules)).take(own).to_pylist()
    texts = filter(None, (cells[name].strip() for name in ("system", "prompt", "chosen", "rejected")))
    return "\n".join(text[:_CHARACTERS_PER_FIELD] + "..." * (len(text) > _CHARACTERS_PER_FIELD) for text in texts)
