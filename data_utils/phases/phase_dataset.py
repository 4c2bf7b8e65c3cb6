"""One side of a phase cache, read from a memory-mapped Arrow file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from data_utils.common.key_sets import Keys
from data_utils.examples.conversation import Turn
from data_utils.phases import cache
from data_utils.phases.duplicates import read_columns
from data_utils.phases.splits import Phase, SplitPlan

IGNORED_LABEL = -100
TRAINED_PROMPTS, HELD_OUT_OPENINGS = "trained_prompts", "held_out_openings"
COLUMNS = {
    Phase.SFT: ("input_ids", "label_spans"),
    Phase.REWARD: ("shared", "chosen", "rejected"),
    Phase.PPO: ("prompt", "columns", "dialogue"),
}


def row_schema(phase: Phase, id_limit: int) -> pa.Schema:
    ids = pa.list_(pa.uint16() if id_limit <= 2**16 else pa.int32())
    other = {"label_spans": pa.list_(pa.int32()), "columns": pa.string(), "dialogue": pa.string()}
    return pa.schema([(name, other.get(name, ids)) for name in COLUMNS[phase]])


@dataclass(frozen=True)
class PhaseReport:
    """What became of the rows that were read. Train and eval share one report; docs/commands.md explains it."""

    folder: Path
    fingerprint: str  # of the rows, whatever the layout of their cache
    was_cached: bool
    split: SplitPlan
    max_length: int
    sources: list[dict[str, Any]]
    dropped: dict[str, int]
    cut: dict[str, int]
    cut_rows: int
    lengths: dict[str, int]
    uncut_lengths: dict[str, int]
    overlap: dict[str, int]
    answer_tokens: int  # 99% of the chosen answers have no more
    elsewhere: int  # rows that are left to other phases

    @property
    def rows_read(self) -> int:
        return sum(source["rows_read"] for source in self.sources)

    def hashes(self, name: str) -> Keys:
        """`TRAINED_PROMPTS` or `HELD_OUT_OPENINGS`."""
        return read_columns(cache.arrow_file(self.folder, name))["hash"]

    def bad_rows(self) -> Iterator[str]:
        with (self.folder / cache.BAD_ROWS).open() as file:
            yield from map(json.loads, file)


class PhaseDataset(Dataset[dict[str, Any]]):
    """Unpadded rows as dicts of tensors; docs/api.md lists each phase's keys. `order` may repeat stored rows."""

    def __init__(
        self,
        path: Path,
        phase: Phase,
        sizes: dict[str, int],
        pad_token_id: int,
        report: PhaseReport,
        order: NDArray[np.int64] | None = None,
    ) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._pad_token_id, self._order = pad_token_id, order
        self.phase = phase
        self.tokens = sizes["tokens"] if order is None else int(self.row_tokens().sum())
        self.longest = sizes["longest"]
        self.report = report

    def __len__(self) -> int:
        return self._table.num_rows if self._order is None else len(self._order)

    def __getitem__(self, index: int) -> dict[str, Any]:
        stored = int(index if self._order is None else self._order[index])
        cells = [column[stored] for column in self._table.columns]
        if self.phase is Phase.SFT:
            ids, label_spans = map(_tensor, cells)
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": _labels(ids, label_spans)}
        if self.phase is Phase.REWARD:
            shared, chosen, rejected = map(_tensor, cells)
            row: dict[str, Any] = {"chosen": torch.cat([shared, chosen]), "rejected": torch.cat([shared, rejected])}
        else:
            row = {"prompt": _tensor(cells[0]), "columns": json.loads(cells[1].as_py())}
            if cells[2].is_valid:
                turns, as_messages = json.loads(cells[2].as_py())
                row |= {"turns": tuple(map(Turn.from_stored, turns)), "as_messages": as_messages}
        return {**row, "pad_token_id": self._pad_token_id}

    def standings(self) -> dict[str, NDArray[Any]]:
        """What `DedupSchedule` needs of each row, if the cache has kept its duplicates."""
        columns = read_columns(cache.arrow_file(self.report.folder, cache.STANDINGS))
        return columns if self._order is None else {name: column[self._order] for name, column in columns.items()}

    def row_tokens(self) -> NDArray[np.int64]:
        stored = sum(
            (
                np.concatenate([np.diff(chunk.offsets) for chunk in self._table[name].chunks])
                for name in token_columns(self.phase)
            ),
            start=np.zeros(self._table.num_rows, np.int64),
        )
        return stored if self._order is None else stored[self._order]


def token_columns(phase: Phase) -> list[str]:
    return [name for name in COLUMNS[phase] if name not in ("label_spans", "columns", "dialogue")]


def _tensor(cell: pa.ListScalar) -> Tensor:
    return torch.from_numpy(cell.values.to_numpy().astype(np.int64))


def _labels(ids: Tensor, label_spans: Tensor) -> Tensor:
    labels = torch.full_like(ids, IGNORED_LABEL)
    for start, end in label_spans.view(-1, 2).tolist():
        labels[start:end] = ids[start:end]
    labels[0] = IGNORED_LABEL  # nothing comes before it to predict it from
    return labels
