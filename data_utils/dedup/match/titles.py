"""Proposes citations whose titles open or end alike.

The keys of a whole record miss those whose authors are spelt out in only one, since rare names outweigh the title.
"""

import numpy as np

from data_utils.dedup.kernels.citations import title_keys
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.signatures import Keys
from data_utils.dedup.match.buckets import KeyTable
from data_utils.dedup.signature import row_tokens
from data_utils.dedup.store import ArrayFile


def _keys(file: ArrayFile, rows: Array, *_: object) -> Keys:
    keys = np.zeros((0, 2), np.uint64)
    if "forms" in file:
        keys = title_keys(row_tokens(file)._replace(forms=file["forms"]), rows)
    at, end = np.nonzero(keys)
    return Keys(keys[at, end], rows[at].astype(np.uint32), np.zeros(len(at), np.uint32))


TITLES = KeyTable("titles", _keys)
