"""Applies the decisions to each block: its kept rows, its lines of the removal log, and its diversity."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import without
from data_utils.dedup.decisions import NOBODY, Reason
from data_utils.dedup.diversity import Diversity, survey_shard
from data_utils.dedup.engine import Outcome
from data_utils.dedup.job import Job, Statistics
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.layers.cuts import CUTTING_LAYERS, character_ranges
from data_utils.dedup.shards import Rules, Shard

REPORT_VERSION = 1  # of the log and the summary


class Origins(NamedTuple):
    """Tells a row of the inputs from one of an evaluation set or of an earlier run."""

    first_input: int
    starts: list[int]
    names: list[tuple[str, str]]  # "against" or "index", and the files

    def describe(self, row: int) -> dict[str, Any]:
        if row == NOBODY or row >= self.first_input:
            return {"kept_row": None if row == NOBODY else row - self.first_input}
        number = bisect_right(self.starts, row) - 1
        kind, name = self.names[number]
        return {"kept_row": None, kind: name, f"{kind}_row": row - self.starts[number]}

    def layer(self, row: int, layer: str) -> str:
        return "against" if "against" in self.describe(row) else layer


class _Share(NamedTuple):
    """The decisions on one shard's rows."""

    first_row: int
    kept: Array
    keepers: Array
    scores: Array
    reason_codes: Array
    reasons: list[Reason]
    cuts: Array
    emptied: dict[int, list[int]]
    problems: dict[int, str]


class Finished(NamedTuple):
    part: str
    log: str
    before: Diversity
    after: Diversity


def finish_shards(
    job: Job, outcome: Outcome, origins: Origins, problems: dict[int, str], with_log: bool
) -> Iterator[Finished]:
    decisions, tasks = outcome.decisions, []
    emptied, bad = (np.array(sorted(rows), np.int64) for rows in (outcome.emptied, problems))
    cut_rows = np.ascontiguousarray(outcome.cuts["row"])
    for number, (shard, rows) in enumerate(job.shards):
        if rows.start >= job.first_input and shard.block and shard.rows:
            cuts = outcome.cuts[slice(*cut_rows.searchsorted([rows.start, rows.stop]))].copy()
            cuts["row"] -= rows.start
            own = (
                {
                    row - rows.start: values[row]
                    for row in keys[slice(*keys.searchsorted([rows.start, rows.stop]))].tolist()
                }
                for keys, values in ((emptied, outcome.emptied), (bad, problems))
            )
            columns = decisions.kept, decisions.keepers, decisions.scores, decisions.reason_codes
            share = _Share(rows.start, *(column[rows] for column in columns), decisions.reasons, cuts, *own)  # type: ignore[call-arg, arg-type]
            tasks.append(
                (shard, share, origins if with_log else None, job.rules, job.statistics, f"{job.folder}/parts/{number}")
            )
    return job.runner.map(_finish, tasks, "writing")


def _finish(
    shard: Shard, share: _Share, origins: Origins | None, rules: Rules, statistics: Statistics, url: str
) -> Finished:
    assert shard.block is not None
    file, ranges = shard.open(), []

    def edit(texts: list[str]) -> list[str]:
        ranges.extend(character_ranges(texts, share.cuts))
        return list(map(without, texts, ranges))

    cut_rows = np.unique(share.cuts["row"]).tolist()
    content = shard.block.rewrite(shard.content(rules), file["spans"], share.kept, cut_rows, edit)
    store.write_bytes(url + shard.block.suffix, content)
    if origins:
        lines = sorted(
            _log_lines(share, origins, [each for own in ranges for each in own]), key=lambda line: line["row"]
        )
        log = "".join(json.dumps({"format_version": REPORT_VERSION, **line}) + "\n" for line in lines)
        store.write_bytes(f"{url}.log", log.encode())
    diversity = survey_shard(file, share.kept, share.cuts, statistics.weights())
    return Finished(url + shard.block.suffix, f"{url}.log", *diversity)


def _log_lines(share: _Share, origins: Origins, ranges: list[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    def line(row: int, keeper: int, layer: str, score: float, action: str, reason: str) -> dict[str, Any]:
        found = {"row": share.first_row + row - origins.first_input, **origins.describe(keeper)}
        return found | {
            "layer": origins.layer(keeper, layer),
            "score": round(score, 4),
            "action": action,
            "reason": reason,
        }

    removed = np.flatnonzero(~share.kept)
    columns = (column[removed].tolist() for column in (share.keepers, share.scores, share.reason_codes))
    for row, keeper, score, code in zip(removed.tolist(), *columns, strict=True):
        layer, reason = share.reasons[code]
        others = [origins.describe(source) for source in share.emptied.get(row, ())[1:]]
        yield line(row, keeper, layer, score, "removed", share.problems.get(row, reason)) | (
            {"also_in": others} if others else {}
        )
    for (row, _, _, source, score, code), (start, end) in zip(share.cuts.tolist(), ranges, strict=True):
        yield line(row, source, CUTTING_LAYERS[code], score, "cut", "repeated passage") | {"start": start, "end": end}
