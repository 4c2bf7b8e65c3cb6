"""One side of a phase's cache as a data set, read from a memory-mapped Arrow file and blended by weight."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from data_utils.common.key_sets import Keys
from data_utils.errors import DataError
from data_utils.examples.conversation import Turn
from data_utils.phases import cache
from data_utils.phases.origins import RowOrigin, read_origins
from data_utils.phases.splits import Phase, SplitPlan

IGNORED_LABEL = -100
# The tables of a phase's cache, beside its two sides.
TRAINED_PROMPTS = "trained_prompts"
HELD_OUT_OPENINGS = "held_out_openings"
STANDINGS = "standings"  # of the training rows among their duplicates, for a schedule
TOKEN_COLUMNS = {Phase.SFT: ["input_ids"], Phase.REWARD: ["shared", "chosen", "rejected"], Phase.PPO: ["prompt"]}
_OTHER_COLUMNS = {
    Phase.SFT: [("label_spans", pa.list_(pa.int32())), ("branches", pa.list_(pa.list_(pa.int32())))],
    Phase.REWARD: [("prompt_length", pa.int32())],
    Phase.PPO: [("columns", pa.string()), ("dialogue", pa.string())],
}
_MOST_GROWTH = 100


def row_schema(phase: Phase, id_limit: int) -> pa.Schema:
    """A token takes 16 bits where the vocabulary allows."""
    ids = pa.list_(pa.uint16() if id_limit <= 2**16 else pa.int32())
    return pa.schema([*((name, ids) for name in TOKEN_COLUMNS[phase]), *_OTHER_COLUMNS[phase]])


class SourceFigures(TypedDict):
    """One source's rows in a phase."""

    name: str
    rows_read: int
    train: int
    eval: int
    notes: list[str]
    blended: NotRequired[int]  # its training rows in an epoch, with --data_weights


@dataclass(frozen=True)
class PhaseReport:
    """What became of the rows that were read. Train and eval share one report; docs/outputs.md explains it."""

    folder: Path
    fingerprint: str  # of the rows, whatever the layout of their cache
    was_cached: bool
    split: SplitPlan
    max_length: int
    sources: list[SourceFigures]
    tables: list[tuple[str, str | None, str]]  # the source, sheet and unit of each that rows were read from
    dropped: dict[str, int]
    cut: dict[str, int]
    cut_rows: int
    lengths: dict[str, int]
    uncut_lengths: dict[str, int]
    overlap: dict[str, int]
    answer_tokens: int  # 99% of the chosen answers have no more
    elsewhere: int  # rows that are left to other phases
    date: str | None  # that the chat template printed as today's

    @property
    def rows_read(self) -> int:
        return sum(source["rows_read"] for source in self.sources)

    def hashes(self, name: str) -> Keys:
        """`TRAINED_PROMPTS` or `HELD_OUT_OPENINGS`."""
        return cache.read_columns(self.folder, name)["hash"]

    def bad_rows(self) -> Iterator[str]:
        """The place and problem of each row that was skipped."""
        return cache.read_bad_rows(self.folder)


class PhaseDataset(Dataset[dict[str, Any]]):
    """Unpadded rows as dicts of tensors; docs/api.md lists each phase's keys. `order` picks the stored rows."""

    def __init__(
        self,
        side: str,
        phase: Phase,
        sizes: dict[str, int],
        pad_token_id: int,
        report: PhaseReport,
        order: NDArray[np.int64] | None = None,
    ) -> None:
        self._side = side
        self._table = cache.read_table(report.folder, side)
        self._pad_token_id = pad_token_id
        self._order = order
        self._branches: NDArray[np.int64] | None = None  # which sequence of its stored row each row is
        self.phase = phase
        self.tokens = sizes["tokens"] if order is None else int(self.row_tokens().sum())
        self.longest = sizes["longest"]
        self.report = report

    def __len__(self) -> int:
        return self._table.num_rows if self._order is None else len(self._order)

    def __getitem__(self, index: int) -> dict[str, Any]:
        stored = int(index if self._order is None else self._order[index])
        row = stored_row(self._table, stored, self.phase, self._pad_token_id)
        if self._branches is None:
            return row
        branches = row.pop("branches", ())
        sequence = (row, *branches)[self._branches[index]]
        return {name: sequence[name] for name in row}

    def origins(self, indexes: Sequence[int] | NDArray[np.int64]) -> list[RowOrigin]:
        """Where these rows were read."""
        wanted = np.asarray(indexes, np.int64)
        stored = wanted if self._order is None else self._order[wanted]
        columns = read_origins(self.report.folder, self._side)
        values = (columns[name][stored].tolist() for name in ("table", "row", "column", "position"))
        return [
            RowOrigin(*self.report.tables[int(table)], row, column or None, position)
            for table, row, column, position in zip(*values, strict=True)
        ]

    def records(self) -> NDArray[np.int64]:
        """[rows], a number that is the same for all the rows that one record has given, and for their repeats."""
        columns = read_origins(self.report.folder, self._side)
        is_first = (np.diff(columns["table"], prepend=-1) != 0) | (np.diff(columns["position"], prepend=-1) != 0)
        stored = np.cumsum(is_first, dtype=np.int64) - 1
        return stored if self._order is None else stored[self._order]

    def unbranched(self) -> "PhaseDataset":
        """For a loop that pads: each branch of an SFT row becomes a row of its own."""
        if self.phase is not Phase.SFT or not len(self):
            return self
        order = np.arange(len(self)) if self._order is None else self._order
        counts = 1 + _list_lengths(self._table["branches"])[order]
        if counts.max() == 1:
            return self
        flat = copy.copy(self)
        flat._order = np.repeat(order, counts)
        flat._branches = np.repeat(np.cumsum(counts), counts) - 1 - np.arange(counts.sum())  # in the dialogue's order
        return flat

    def standings(self) -> dict[str, NDArray[Any]]:
        """What `DedupSchedule` needs of each row, if the cache has kept its duplicates."""
        columns = cache.read_columns(self.report.folder, STANDINGS)
        return columns if self._order is None else {name: column[self._order] for name, column in columns.items()}

    def labels(self) -> NDArray[np.bool_]:
        """[rows] of labelled answers, whether each is desirable."""
        stored = _list_lengths(self._table["chosen"]) > 0
        return stored if self._order is None else stored[self._order]

    def row_tokens(self) -> NDArray[np.int64]:
        """[rows], the tokens of each. What a pair shares counts once."""
        stored = np.zeros(self._table.num_rows, np.int64)
        for name in TOKEN_COLUMNS[self.phase]:
            stored += _list_lengths(self._table[name])
        return stored if self._order is None else stored[self._order]


def stored_row(table: pa.Table, index: int, phase: Phase, pad_token_id: int) -> dict[str, Any]:
    """A row of a table with the phase's `row_schema`, as a dict of tensors."""
    cells = [column[index] for column in table.columns]
    if phase is Phase.SFT:
        trunk, *branches = _sequences(as_tensor(cells[0]), cells[1].as_py(), cells[2].as_py())
        return trunk | ({"branches": branches} if branches else {})
    if phase is Phase.REWARD:
        shared, chosen, rejected = map(as_tensor, cells[:3])
        if not (len(chosen) and len(rejected)):  # a labelled answer is stored as a pair that lacks one side
            return {"prompt": shared, "answer": torch.cat([chosen, rejected]), "label": bool(len(chosen))}
        row: dict[str, Any] = {"chosen": torch.cat([shared, chosen]), "rejected": torch.cat([shared, rejected])}
        row["prompt_length"] = cells[3].as_py()
    else:
        row = {"prompt": as_tensor(cells[0]), "columns": json.loads(cells[1].as_py())}
        if cells[2].is_valid:
            turns, as_messages, tools, closed = json.loads(cells[2].as_py())
            row["turns"] = tuple(map(Turn.from_stored, turns))
            row |= {"as_messages": as_messages, "tools": tuple(tools), "closed": closed}
    return {**row, "pad_token_id": pad_token_id}


def _list_lengths(column: pa.ChunkedArray) -> NDArray[np.int64]:
    return np.concatenate([np.diff(chunk.offsets) for chunk in column.chunks])


def _sequences(ids: Tensor, label_spans: list[int], branches: list[list[int]]) -> list[dict[str, Any]]:
    """A stored SFT row's trunk and its branches, each as a whole sequence."""
    start = len(ids) - sum(branch[1] for branch in branches)
    sequences = [_labelled(ids[:start], label_spans)]
    for shared, own, *spans in branches:
        sequences.append(_labelled(torch.cat([ids[:shared], ids[start : start + own]]), spans) | {"shared": shared})
        start += own
    return sequences


def _labelled(ids: Tensor, bounds: list[int]) -> dict[str, Any]:
    labels = torch.full_like(ids, IGNORED_LABEL)
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        labels[start:end] = ids[start:end]
    labels[0] = IGNORED_LABEL  # nothing comes before it to predict it from
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def as_tensor(cell: pa.ListScalar) -> Tensor:
    """[length], a stored list of numbers as int64."""
    return torch.from_numpy(cell.values.to_numpy().astype(np.int64))


def blended_counts(rows: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Each source's rows in the shortest epoch that has the weights' proportions and leaves no row out."""
    scale = max(count / weight for count, weight in zip(rows, weights, strict=True))
    wanted = [scale * weight if count else 0 for count, weight in zip(rows, weights, strict=True)]
    if sum(wanted) > _MOST_GROWTH * sum(rows):
        raise DataError(
            f"With these --data_weights, an epoch that holds every row is over {_MOST_GROWTH} times the data. "
            "Give the largest source more weight, or use a part of it."
        )
    return [round(count) for count in wanted]


def blended_order(rows: Sequence[int], counts: Sequence[int], seed: int) -> NDArray[np.int64]:
    """Indexes into the sources laid end to end: whole passes, then a seeded sample for the rest."""
    pieces = []
    start = 0
    for source, (available, count) in enumerate(zip(rows, counts, strict=True)):
        if available:
            passes, rest = divmod(count, available)
            sample = np.random.default_rng([abs(seed), source]).permutation(available)[:rest]
            pieces += [start + np.tile(np.arange(available), passes), start + np.sort(sample)]
        start += available
    return np.concatenate(pieces)
