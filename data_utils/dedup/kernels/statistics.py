"""Counts over a corpus: in how many rows each token stands, and how varied the rows are."""

from typing import Any

import numpy as np

from data_utils.dedup.kernels.hashing import U64, Array, kernel, shingles
from data_utils.dedup.kernels.row_tokens import RowTokens, body

TABLE_SIZE = 2**18
CHARACTER_GRAM = 4
_REGISTER_BITS = 14


@kernel
def slot_of(feature: Any) -> Any:
    return U64(feature) >> U64(2) & U64(TABLE_SIZE - 1)


@kernel
def count_rows(rows: RowTokens, by_character: bool) -> Array:
    """In how many rows each slot's tokens, or character grams, stand: [TABLE_SIZE]."""
    counts = np.zeros((TABLE_SIZE, 2), np.int32)  # beside each count, the last row that raised it
    for row in range(len(rows.kinds)):
        tokens = body(rows, row)
        features = shingles(tokens, CHARACTER_GRAM) if by_character else tokens.astype(np.uint64)
        for feature in features:
            slot = slot_of(feature)
            counts[slot, 0] += counts[slot, 1] != row + 1
            counts[slot, 1] = row + 1
    return counts[:, 0].copy()


def inverse_frequencies(counts: Array, rows: int) -> Array:
    """Smoothed IDF: 1 for what every row has."""
    return (1 + np.log((1 + rows) / (1 + counts))).astype(np.float32)


@kernel
def count_trigrams(tokens: Array, registers: Array) -> None:
    """Adds to a HyperLogLog. A register holds the lowest hash that it has seen, which tells its leading zeros."""
    for value in shingles(tokens, 3):
        slot = value & U64(2**_REGISTER_BITS - 1)
        registers[slot] = min(registers[slot], value)


def new_registers() -> Array:
    return np.full(2**_REGISTER_BITS, 2**64 - 1, np.uint64)


def distinct_count(registers: Array) -> float:
    """Within about 1%."""
    size = len(registers)
    empty = registers == 2**64 - 1
    ranks = np.where(empty, 0, 64 - np.floor(np.log2(np.maximum(registers, 1).astype(np.float64))))
    estimate = 0.7213 * size**2 / np.sum(2.0**-ranks)
    return float(size * np.log(size / empty.sum()) if empty.any() and estimate < 3 * size else estimate)


@kernel
def survey(rows: RowTokens, kept: Array, weights: Array, before: Array, after: Array) -> Array:
    """Counts the trigrams of all rows and of the `kept` tokens. Returns each row's token of the highest TF-IDF."""
    key_terms = np.zeros(len(rows.kinds), np.uint64)
    sums = np.zeros(TABLE_SIZE, np.float32)
    for row in range(len(rows.kinds)):
        tokens = body(rows, row)
        best = np.float32(0)
        key_term = np.uint32(0)
        for token in tokens:
            slot = slot_of(token)
            total = sums[slot] + (weights[slot] - np.float32(1))
            sums[slot] = total
            key_term = token if total > best else key_term
            best = max(best, total)
        key_terms[row] = key_term
        flags = body(RowTokens(kept, rows.bounds, rows.kinds, rows.forms, rows.traits, rows.tasks), row)
        run = 0
        for at in range(len(tokens)):
            sums[slot_of(tokens[at])] = 0
            if not flags[at]:
                if at > run:
                    count_trigrams(tokens[run:at], after)
                run = at + 1
        count_trigrams(tokens[run:], after)
        if run:
            count_trigrams(tokens, before)
    for slot in range(len(before)):
        before[slot] = min(before[slot], after[slot])
    return key_terms
