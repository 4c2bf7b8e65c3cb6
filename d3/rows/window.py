"""The rows that were trained last, and the conflict that their graph gives each row of the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from d3.rows.forecast import Forecast
from d3.rows.graph import Direction

_FEWEST_FOR_A_FORECAST = 16


class Window(NamedTuple):
    """Each is [rows, ...], the oldest first."""

    indexes: Tensor  # in the data set
    sketches: Tensor
    features: Tensor  # for a forecast; where none is made, empty for each row
    kinds: Tensor  # such as which answer of a pair is longer
    conflict: Tensor  # NaN until the next review
    is_new: Tensor  # whether it is the row's first epoch

    def extended(self, new: "Window", capacity: int) -> "Window":
        """Less the oldest rows beyond `capacity`, and any earlier copy of a new row, which would vote for it."""
        kept = (~torch.isin(self.indexes, new.indexes)).nonzero().flatten()
        kept = kept[max(0, len(kept) + len(new.indexes) - capacity) :]
        return Window(*(torch.cat([old[kept], added]) for old, added in zip(self, new, strict=True)))


class RowScores:
    """Only its first epoch scores a row: a wrong label that has been learnt no longer conflicts."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.scores = torch.full((rows,), torch.nan)
        self.window: Window | None = None
        self.target: Tensor | None = None  # the sketches of its rows
        self.direction: Direction | None = None  # as of the last review
        self._capacity = capacity

    def add(self, indexes: Tensor, sketches: Tensor, features: Tensor, kinds: Tensor) -> None:
        """Rows that the next review will score."""
        unknown = torch.full((len(indexes),), torch.nan)
        new = Window(indexes, sketches, features, kinds, unknown, self.scores[indexes].isnan())
        self.window = self.window.extended(new, self._capacity) if self.window else new

    def record(self, indexes: Tensor, scores: Tensor) -> None:
        """For rows that do not join the window."""
        is_new = self.scores[indexes].isnan()
        self.scores[indexes[is_new]] = scores[is_new]

    def review(self) -> Tensor:
        """Returns the window's conflict as of now. What is kept of a row is of its own time, as gradients drift."""
        window = self.window
        assert window
        self.direction = Direction.of(window.sketches, self.target)
        conflict = self.direction.conflict(window.sketches, are_included=self.target is None)
        is_open = window.conflict.isnan()
        if self.target is None:  # until it is past the middle, so that later rows get a vote too
            is_open[-self._capacity // 2 :] = True
        window.conflict[is_open] = conflict[is_open]
        self.scores[window.indexes[is_open & window.is_new]] = conflict[is_open & window.is_new]
        return conflict

    def reliability(self) -> float:
        """The target's; 0 until it has been sketched."""
        if not (self.window and self.direction) or self.target is None:
            return 0.0
        return self.direction.reliability(self.window.sketches, self.target)

    def forecast(self) -> Forecast | None:
        """Of a row's conflict, once enough rows have one."""
        window = self.window
        if not window or (is_scored := window.conflict.isfinite()).sum() < _FEWEST_FOR_A_FORECAST:
            return None
        return Forecast.of(window.features[is_scored], window.conflict[is_scored])

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {"scores": self.scores} | ({} if self.target is None else {"target": self.target})
        tensors |= self.window._asdict() if self.window else {}
        return tensors | (vars(self.direction) if self.direction else {})

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.scores = tensors["scores"]
        self.target = tensors.get("target")
        self.window = Window(*(tensors[name] for name in Window._fields)) if "indexes" in tensors else None
        self.direction = Direction(tensors["scales"], tensors["total"]) if "total" in tensors else None
