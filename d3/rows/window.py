"""The rows that were trained last, with what is known of each."""

from typing import NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """Each is [rows, ...], the oldest first."""

    indexes: Tensor  # in the data set
    sketches: Tensor
    features: Tensor  # for a forecast; where none is made, empty for each row
    longer: Tensor  # of a pair: 1 if the chosen answer is, -1 if the rejected one is

    def extended(self, new: "Window", capacity: int) -> "Window":
        """Without the oldest rows beyond `capacity`."""
        dropped = max(0, len(self.indexes) + len(new.indexes) - capacity)
        return Window(*(torch.cat([old[dropped:], added]) for old, added in zip(self, new, strict=True)))
