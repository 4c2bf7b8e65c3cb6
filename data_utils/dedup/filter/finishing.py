"""Applies the decisions to each block: its kept rows, its lines of the removal log, and its diversity."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.cluster import NOBODY, Decisions
from data_utils.dedup.config import Rules, without
from data_utils.dedup.filter.characters import Range, character_ranges
from data_utils.dedup.filter.cuts import CUTTING_LAYERS, Cuts, read_cuts
from data_utils.dedup.filter.diversity import Survey, survey_shard
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.match.buckets import Reason
from data_utils.dedup.match.sentence import SentenceCheck
from data_utils.dedup.signature import Job, Shard, Statistics

REPORT_VERSION = 1  # of the log and the summary


class Outcome(NamedTuple):
    """All that was decided about a job's rows."""

    decisions: Decisions
    cuts: Cuts
    conflicts: Array  # pairs of rows that are one preference pair with opposite labels
    sentence: SentenceCheck | None


class Earlier(NamedTuple):
    """Rows that come before the inputs."""

    kind: str  # "against" or "index"
    name: str
    rows: int


class Origins(NamedTuple):
    """Tells a row of the inputs from one of an evaluation set or of an earlier run."""

    first_input: int
    earlier: list[Earlier]

    def describe(self, row: int) -> dict[str, Any]:
        """The keys that name it in the log."""
        if row == NOBODY or row >= self.first_input:
            return {"kept_row": None if row == NOBODY else row - self.first_input}
        for source in self.earlier:
            if row < source.rows:
                break
            row -= source.rows
        return {"kept_row": None, source.kind: source.name, f"{source.kind}_row": row}


class _Share(NamedTuple):
    """The decisions on one shard's rows."""

    first_row: int
    kept: Array
    keepers: Array
    scores: Array
    reason_codes: Array
    reasons: list[Reason]
    cuts: str | None
    problems: dict[int, str]
    remarks: list[str]


class Finished(NamedTuple):
    part: str
    log: str
    survey: tuple[Survey, Survey]


def finish_shards(
    job: Job, outcome: Outcome, origins: Origins, problems: dict[int, str], with_log: bool
) -> Iterator[Finished]:
    """Writes each input shard's part of the output, and of the log. `problems` are the bad rows' messages."""
    decisions = outcome.decisions
    bad_rows = sorted(problems)
    tasks = []
    for number, (shard, rows) in enumerate(job.shards):
        if rows.start >= job.first_input and shard.block and shard.rows:
            own = bad_rows[bisect_left(bad_rows, rows.start) : bisect_left(bad_rows, rows.stop)]
            share = _Share(
                rows.start,
                decisions.kept[rows],
                decisions.keepers[rows],
                decisions.scores[rows],
                decisions.reason_codes[rows],
                decisions.reasons,
                outcome.cuts.files.get(number),
                {row - rows.start: problems[row] for row in own},
                job.remarks.get(number, []),
            )
            url = f"{job.folder}/parts/{number}"
            tasks.append((shard, share, origins if with_log else None, job.rules, job.statistics, url))
    return job.runner.map(_finish, tasks, "writing")


def _finish(
    shard: Shard, share: _Share, origins: Origins | None, rules: Rules, statistics: Statistics, url: str
) -> Finished:
    assert shard.block is not None
    file = shard.open()
    content = shard.content(rules)
    spans = file["spans"]
    cuts = read_cuts(share.cuts)
    cut_rows = np.unique(cuts["row"]).tolist()
    texts = shard.block.texts(content, spans, cut_rows)
    ranges = character_ranges(texts, cuts)
    content = shard.block.rewrite(content, spans, share.kept, cut_rows, list(map(without, texts, ranges)))
    store.write_bytes(url + shard.block.suffix, content)
    if origins:
        lines = sorted(_log_lines(share, origins, cuts, chain.from_iterable(ranges)), key=lambda line: line["row"])
        log = "".join(json.dumps({"format_version": REPORT_VERSION, **line}) + "\n" for line in lines)
        store.write_bytes(f"{url}.log", log.encode())
    survey = survey_shard(file, share.kept, cuts, statistics.weights())
    return Finished(url + shard.block.suffix, f"{url}.log", survey)


def _log_lines(share: _Share, origins: Origins, cuts: Array, ranges: Iterable[Range]) -> Iterator[dict[str, Any]]:
    def line(row: int, keeper: int, layer: str, score: float, action: str, reason: str) -> dict[str, Any]:
        kept = origins.describe(keeper)
        layer = "against" if "against" in kept else layer
        number = share.first_row + row - origins.first_input
        return {"row": number, **kept, "layer": layer, "score": round(score, 4), "action": action, "reason": reason}

    remarks: dict[int, dict[str, Any]] = {row: {"reason": text} for row, text in share.problems.items()}
    for url in share.remarks:
        for row, keys in json.loads(store.read_bytes(url)).items():
            sources = {"also_in": list(map(origins.describe, keys["also_in"]))} if "also_in" in keys else {}
            remarks[int(row)] = keys | sources
    removed = np.flatnonzero(~share.kept)
    columns = (column[removed].tolist() for column in (share.keepers, share.scores, share.reason_codes))
    for row, keeper, score, code in zip(removed.tolist(), *columns, strict=True):
        layer, reason = share.reasons[code]
        yield line(row, keeper, layer, score, "removed", reason) | remarks.get(row, {})
    for (row, _, _, source, score, code), (start, end) in zip(cuts.tolist(), ranges, strict=True):
        yield line(row, source, CUTTING_LAYERS[code], score, "cut", "repeated passage") | {"start": start, "end": end}
