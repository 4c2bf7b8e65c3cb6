"""The fields of a record, such as a citation's title and authors."""

import numpy as np

from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.tokens import Tokenised
from data_utils.dedup.rows.blocks import Parsed


def record_forms(parsed: Parsed, found: Tokenised) -> Array:
    """The forms of a block's tokens under the records preset."""
    return np.zeros_like(found.tokens)
