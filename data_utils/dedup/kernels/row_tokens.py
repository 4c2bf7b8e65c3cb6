"""A set of rows as tokens. Every row has four fields, of which plain text fills one."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels.hashing import U64, Array, kernel, mix

SYSTEM, PROMPT, CHOSEN, REJECTED = range(4)
FIELDS = 4


class RowTokens(NamedTuple):
    tokens: Array
    bounds: Array  # of every field of every row
    kinds: Array
    forms: Array  # how each token is written; 0 in an index of release 0.1.0
    traits: Array  # of every field of every row; 0 there too
    tasks: Array  # a hash of each row's other columns that change its task; 0 without any

    def lengths(self) -> Array:
        return np.diff(self.bounds[::FIELDS])


@kernel
def field(rows: RowTokens, row: int, slot: int) -> Array:
    return rows.tokens[rows.bounds[row * FIELDS + slot] : rows.bounds[row * FIELDS + slot + 1]]


@kernel
def field_forms(rows: RowTokens, row: int, slot: int) -> Array:
    return rows.forms[rows.bounds[row * FIELDS + slot] : rows.bounds[row * FIELDS + slot + 1]]


@kernel
def hash_forms(rows: RowTokens) -> Array:
    """A hash of each row's forms and traits."""
    hashes = np.empty(len(rows.kinds), np.uint64)
    for row in range(len(hashes)):
        value = U64(1)
        for traits in rows.traits[row * FIELDS : (row + 1) * FIELDS]:
            value = mix(value + U64(traits))
        forms = rows.forms[rows.bounds[row * FIELDS] : rows.bounds[(row + 1) * FIELDS]]
        for at in range(len(forms)):
            value += mix(U64(at) << U64(32) | U64(forms[at]))
        hashes[row] = mix(value)
    return hashes


@kernel
def body(rows: RowTokens, row: int) -> Array:
    """All but the system prompt, which many rows may share."""
    return rows.tokens[rows.bounds[row * FIELDS + PROMPT] : rows.bounds[(row + 1) * FIELDS]]
