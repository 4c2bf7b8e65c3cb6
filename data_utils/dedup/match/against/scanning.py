"""Scans each input shard's tokens for the items, and reads the text only of the rows that may hold one."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.codes import BAD
from data_utils.dedup.kernels.containment import GramTable, scan
from data_utils.dedup.kernels.hashing import Array, bounds_of
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT
from data_utils.dedup.match.against.alignment import Text
from data_utils.dedup.match.against.evidence import Comparison, Leak, Page
from data_utils.dedup.match.against.items import (
    GRAM,
    Items,
    load_items,
    prompt_hashes,
    prompt_keys,
    write_items,
    write_piece,
)
from data_utils.dedup.match.against.texts import (
    CHOICES,
    Outline,
    Row,
    Words,
    place_in,
    read_rows,
    rows_with_escapes,
    words_in,
)
from data_utils.dedup.match.buckets import Reason
from data_utils.dedup.signature import Job, Shard

OVERLAP = Reason("against", "overlaps an evaluation row")
LONGEST_PASSAGE = 500  # characters, in the log
_MOST_CANDIDATES = 16  # items that one row is compared with
_FEWEST_HITS = 4
_WRITTEN_CHOICES = re.compile(
    r"(?is)(?<![^\s(])(?:a[.):].{1,500}?[\s(]b|1[.)]\s.{1,500}?[\s(]2)[.):]|\n[-*] .{1,500}?\n[-*] "
)


def find_leaks(job: Job) -> Iterator[tuple[Array, Array, Array]]:
    """By shard, the rows that hold an evaluation item, the items and the scores. The passages are left for the log."""
    url = f"{job.folder}/against/items"
    evaluation = [
        (shard, rows.start, job.rules, f"{url}-{number}")
        for number, (shard, rows) in enumerate(job.shards)
        if rows.start < job.first_indexed
    ]
    inputs = [
        (number, shard, rows.start)
        for number, (shard, rows) in enumerate(job.shards)
        if rows.start >= job.first_input and shard.rows
    ]
    tasks = [(shard, job.rules, url, f"{job.folder}/against/{number}.json") for number, shard, _ in inputs]
    pieces = list(job.runner.map(write_piece, evaluation, "reading the evaluation sets"))
    list(job.runner.map(write_items, [(pieces, url)], "indexing the evaluation sets"))
    results = job.runner.map(_scan_shard, tasks, "scanning for evaluation items")
    for (number, _, first_row), task, (rows, items, scores) in zip(inputs, tasks, results, strict=True):
        if len(rows):
            job.remarks.setdefault(number, []).append(task[-1])
            yield first_row + rows, items, scores


def _scan_shard(shard: Shard, rules: Rules, items_url: str, remarks_url: str) -> tuple[Array, Array, Array]:
    """The rows that go, with their items' rows and their scores."""
    items, tables = load_items(items_url)
    suspects = _suspects(shard, rules, items, tables)
    rows = read_rows(shard, rules, suspects)
    leaks = {int(suspects[number]): (leak, remark) for number, leak, remark in _leaks(rows, items, tables)}
    if leaks:
        store.write_bytes(remarks_url, json.dumps({row: remark for row, (_, remark) in leaks.items()}).encode())
    keepers = items.rows[[leak.item for leak, _ in leaks.values()]]
    scores = np.array([leak.score for leak, _ in leaks.values()], np.float32)
    return np.array(list(leaks), np.int64), keepers, scores


def _leaks(rows: list[Row], items: Items, tables: list[GramTable]) -> Iterator[tuple[int, Leak, dict[str, Any]]]:
    """Of each row that holds an item: its number, its best leak, and the keys for its line in the log."""
    texts = [text for row in rows for text in row.texts]
    found = words_in(texts)
    outline = Outline.of_unescaped(texts)
    everything = Text(found.words, found.marks, np.zeros(len(found.words), np.uint8))
    first_parts = bounds_of([len(row.texts) for row in rows])
    for number, candidates in enumerate(_candidates(found, outline, first_parts, items, tables)):
        row = rows[number]
        bounds = found.bounds[first_parts[number] : first_parts[number + 1] + 1]
        own = slice(bounds[0], bounds[-1])
        tokens = found.token_counts[first_parts[number] + PROMPT]
        page = Page(everything.where(own), bounds - bounds[0], row.kind, tokens, partial(_has_choices, row))
        leaks = [leak for item, places in candidates if (leak := Comparison(items, item, places, page).leak())]
        if leaks:
            best = max(leaks, key=lambda leak: (leak.evidence, -leak.item))
            yield number, best, _remark(best, row, page, found.byte_ranges[own])


def _has_choices(row: Row) -> bool:
    return bool(row.texts[CHOICES] or _WRITTEN_CHOICES.search(row.texts[PROMPT]))


def _suspects(shard: Shard, rules: Rules, items: Items, tables: list[GramTable]) -> Array:
    """The rows that have an item's prompt, or enough of its n-grams, or whose tokens cannot tell."""
    outline = Outline.of_shard(shard, rules)
    first_parts = np.arange(shard.rows + 1) * FIELDS
    hashes = prompt_hashes(outline, first_parts[:-1])
    is_suspect = items.prompt_hashes.searchsorted(hashes, "right") > items.prompt_hashes.searchsorted(hashes)
    is_suspect[_hits(outline, first_parts, items, tables, True)[:, 0]] = True
    if items.escapable.any():
        is_suspect[rows_with_escapes(shard, rules)] = True
    return np.flatnonzero(is_suspect & (shard.open()["kinds"] != BAD))


def _hits(outline: Outline, first_parts: Array, items: Items, tables: list[GramTable], one_a_row: bool) -> Array:
    words, bounds = outline
    # A row's prompt may also be a small piece of a long item.
    enough = np.maximum((np.diff(bounds)[first_parts[:-1] + PROMPT] - GRAM) // 3, _FEWEST_HITS)
    return np.concatenate(
        [scan(table, items.needed, words, bounds[first_parts], enough, one_a_row) for table in tables]
    )


def _candidates(
    found: Words, outline: Outline, first_parts: Array, items: Items, tables: list[GramTable]
) -> list[list[tuple[int, dict[int, int]]]]:
    """For each row its likeliest items, each with the place of a hit in those of its parts that had enough."""
    candidates: list[dict[int, dict[int, int]]] = [{} for _ in first_parts[1:]]
    keys = prompt_keys(found, first_parts[:-1])
    starts = items.keys.searchsorted(keys)
    ends = np.minimum(items.keys.searchsorted(keys, "right"), starts + _MOST_CANDIDATES // 4)
    for row, column in np.argwhere(ends > starts).tolist():
        candidates[row] |= {item: {} for item in items.key_items[starts[row, column] : ends[row, column]].tolist()}
    hits = _hits(outline, first_parts, items, tables, False)
    hits = hits[np.lexsort((hits[:, 1], -(hits[:, 2] ** 2) / items.needed[hits[:, 1]]))]
    owners = items.first_parts.searchsorted(hits[:, 1], "right") - 1
    for (row, part, _, place), item in zip(hits.tolist(), owners.tolist(), strict=True):
        if item in candidates[row] or len(candidates[row]) < _MOST_CANDIDATES:
            candidates[row].setdefault(item, {})[part] = place
    return [list(each.items()) for each in candidates]


def _remark(leak: Leak, row: Row, page: Page, byte_ranges: Array) -> dict[str, Any]:
    """The passage is in the text that has the most of the match."""
    slots = page.bounds.searchsorted(leak.places, "right") - 1
    slot = int(np.bincount(slots).argmax())
    places = leak.places[slots == slot]
    text = row.texts[slot]
    start = place_in(text, int(byte_ranges[places.min(), 0]))
    end = place_in(text, int(byte_ranges[places.max(), 1]))
    return {
        "against_part": leak.part,
        "passage": text[start : min(end, start + LONGEST_PASSAGE)],
        "passage_field": row.names[slot],
        "passage_start": start,
        "passage_end": end,
    }
