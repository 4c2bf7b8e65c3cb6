"""Describes the clusters of duplicates: each is a row that stays, with the rows that went for it."""

from typing import Any

import numpy as np

from data_utils.dedup.decisions import NOBODY, Decisions
from data_utils.dedup.job import Job
from data_utils.dedup.rows.blocks import read_table

_SIZES = {"2": 2, "3 to 4": 3, "5 to 9": 5, "10 to 99": 10, "100 or more": 100}  # with the least that each holds
_LARGEST, _CHARACTERS_PER_FIELD = 5, 160


def cluster_figures(job: Job, decisions: Decisions) -> dict[str, Any]:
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
