"""One side of a phase cache, written and read as a memory-mapped Arrow file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset

from data_utils.encoding import COLUMNS, Row
from data_utils.splits import Phase

IGNORED_LABEL = -100


@dataclass(frozen=True)
class PhaseReport:
    """What became of the rows that were read. Train and eval share one report."""

    rows_read: int
    dropped: dict[str, int]
    cut: dict[str, int]
    was_cached: bool


def write_rows(path: Path, phase: Phase, batches: Iterable[Sequence[Row]]) -> dict[str, int]:
    """Write the rows; return their count, their tokens and the length of the longest sequence."""
    schema = pa.schema([(column, pa.list_(pa.int32())) for column in COLUMNS[phase]])
    rows = tokens = longest = 0
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
            for row in batch:
                first, *tails = (len(ids) for column, ids in row.items() if column != "label_spans")
                rows, tokens = rows + 1, tokens + first + sum(tails)
                longest = max(longest, first + max(tails, default=0))
    return {"rows": rows, "tokens": tokens, "longest": longest}


class PhaseDataset(Dataset[dict[str, Any]]):
    """Unpadded rows as dicts of tensors; docs/api.md lists each phase's keys."""

    def __init__(self, path: Path, phase: Phase, sizes: dict[str, int], pad_token_id: int, report: PhaseReport) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._pad_token_id = pad_token_id
        self.phase = phase
        self.tokens = sizes["tokens"]
        self.longest = sizes["longest"]
        self.report = report

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        columns = [torch.tensor(column[index].values.to_numpy(), dtype=torch.long) for column in self._table.columns]
        if self.phase is Phase.SFT:
            ids, label_spans = columns
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": _labels(ids, label_spans)}
        if self.phase is Phase.REWARD:
            shared, chosen, rejected = columns
            row = {"chosen": torch.cat([shared, chosen]), "rejected": torch.cat([shared, rejected])}
        else:
            row = {"prompt": columns[0]}
        return {**row, "pad_token_id": self._pad_token_id}


def _labels(ids: Tensor, label_spans: Tensor) -> Tensor:
    labels = torch.full_like(ids, IGNORED_LABEL)
    for start, end in label_spans.view(-1, 2).tolist():
        labels[start:end] = ids[start:end]
    labels[0] = IGNORED_LABEL  # nothing comes before it to predict it from
    return labels
