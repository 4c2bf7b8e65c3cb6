"""The rows that were trained last, with what is known of each."""

from typing import NamedTuple

import torch
from torch import Tensor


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
