"""The PPO experience pool."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class MiniDataset:
    """Collects batches of experience and hands them back in pieces of `small_batch_size` rows.

    A batch is a tensor, a list of records, or a dict, tuple or list of such columns with equal row counts.
    """

    def __init__(
        self, max_size: int | None = None, small_batch_size: int | None = None, *, batch_size: int | None = None
    ) -> None:
        if max_size is None and batch_size is not None:
            max_size = batch_size
        elif max_size is None or batch_size is not None:
            raise TypeError("MiniDataset takes either max_size or batch_size, which is its name in the short form.")
        if max_size < 1 or (small_batch_size is not None and small_batch_size < 1):
            raise ValueError("max_size and small_batch_size must be at least 1.")
        self.max_size = max_size
        self.small_batch_size = small_batch_size
        self._batches: list[Any] = []

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, batch: Any) -> list[Any] | None:
        """None until the pool holds `max_size` batches; then their pieces, and the pool is empty again."""
        self._batches.append(batch)
        return self.drain() if len(self) == self.max_size else None

    def add_experience(self, experience: Any) -> Any:
        """None until the pool holds `max_size` experiences; then one batch of them all, and it is empty again."""
        self._batches.append(experience)
        if len(self) < self.max_size:
            return None
        experiences = self._batches
        self.free()
        return _collate(experiences)

    def drain(self) -> list[Any]:
        """The pieces of whatever the pool holds, full or not. It is empty afterwards."""
        batches = self._batches
        self.free()
        return [piece for batch in batches for piece in self._pieces(batch, list(range(_row_count(batch))))]

    def reshuffle(self, pieces: Sequence[Any], seed: int | Sequence[int]) -> list[Any]:
        """The same rows, mixed across all the pieces and cut anew: one PPO epoch."""
        rows = _join(pieces)
        return self._pieces(rows, np.random.default_rng(seed).permutation(_row_count(rows)).tolist())

    def free(self) -> None:
        """Empties the pool."""
        self._batches = []

    def _pieces(self, batch: Any, order: list[int]) -> list[Any]:
        size = self.small_batch_size or max(len(order), 1)
        return [_take(batch, order[start : start + size]) for start in range(0, len(order), size)]


def _has_columns(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) > 0 and all(isinstance(item, Tensor) for item in batch)


def _row_count(batch: Any) -> int:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif not _has_columns(batch):
        return len(batch)
    counts = {len(column) for column in batch}
    if len(counts) != 1:
        raise ValueError(f"The columns of a batch must have equal row counts, not {sorted(counts)}.")
    return counts.pop()


def _take(batch: Any, rows: list[int]) -> Any:
    if isinstance(batch, Mapping):
        return {name: _take_column(column, rows) for name, column in batch.items()}
    return [column[rows] for column in batch] if _has_columns(batch) else _take_column(batch, rows)


def _take_column(column: Any, rows: list[int]) -> Any:
    return column[rows] if isinstance(column, Tensor) else [column[row] for row in rows]


def _join(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], Mapping):
        return {name: _join_column([batch[name] for batch in batches]) for name in batches[0]}
    if _has_columns(batches[0]):
        return [_join_column(columns) for columns in zip(*batches, strict=True)]
    return _join_column(batches)


def _join_column(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Tensor):
        return [row for part in parts for row in part]
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError("Batches of different widths cannot be mixed. Pad them to one width, or use lists of rows.")
    return torch.cat(list(parts))


def _collate(experiences: Sequence[Any]) -> Any:
    """An experience is one row or a batch of rows; it is a batch if it has a matrix and equal row counts."""
    first = experiences[0]
    if isinstance(first, Mapping):
        columns = _collate([tuple(experience[name] for name in first) for experience in experiences])
        return dict(zip(first, columns, strict=True))
    if isinstance(first, Tensor):
        return _collate([(experience,) for experience in experiences])[0]
    if not (isinstance(first, tuple) or _has_columns(first)):
        return list(experiences)
    counts = {len(column) if isinstance(column, list) or getattr(column, "ndim", 0) > 0 else None for column in first}
    is_batch = len(counts) == 1 and any(getattr(column, "ndim", 0) > 1 for column in first)
    joined: list[Any] = []
    for parts in zip(*experiences, strict=True):
        rows = [row for part in parts for row in part] if is_batch else list(parts)
        if all(isinstance(row, int | float) for row in rows):
            joined.append(torch.tensor(rows))
        else:
            # Rows of different lengths stay a list: no fill value would be right for every column.
            stackable = all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows)
            joined.append(torch.stack(rows) if stackable else rows)
    return first._make(joined) if hasattr(first, "_make") else joined
