"""Sets of hashes, as sorted arrays. NumPy's own set functions take fifty times as long on these."""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
NO_KEYS: Keys = np.empty(0, np.uint64)


def union(*arrays: Keys) -> Keys:
    """They need not be sorted or distinct."""
    keys = np.sort(np.concatenate([NO_KEYS, *arrays]))
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def among(keys: Keys, key_set: Keys) -> NDArray[np.bool_]:
    if not len(key_set):
        return np.zeros(len(keys), np.bool_)
    return key_set.take(key_set.searchsorted(keys), mode="clip") == keys


def within(keys: Keys, key_set: Keys) -> Keys:
    """In the order of `keys`."""
    return keys[among(keys, key_set)]


def outside(keys: Keys, key_set: Keys) -> Keys:
    """In the order of `keys`."""
    return keys[~among(keys, key_set)]
