"""SimHash over pretrained word vectors: a synonym pulls a fingerprint's bits much as its word does."""

import numpy as np

from data_utils.dedup.kernels.hashing import U64, Array, find_slot, kernel, mix
from data_utils.dedup.kernels.signatures import token_weight

BITS = 64
UNIT = 32  # a token's pull on a bit, as a root mean square


@kernel
def hyperplanes(width: int) -> Array:
    """Random signs from our own hash, as numpy's generators may change under a stored index: [width, BITS]."""
    signs = np.empty((width, BITS), np.float64)
    for row in range(width):
        for bit in range(BITS):
            signs[row, bit] = 1 if mix(U64(row + 1)) >> U64(bit) & U64(1) else -1
    return signs


@kernel
def word_table(tokens: Array) -> tuple[Array, Array]:
    """An open table of the tokens without their class, and the first place of each slot's token."""
    size = 8
    while size < 2 * len(tokens):
        size *= 2
    table = np.zeros(size, np.uint64)
    places = np.zeros(size, np.int32)
    for at in range(len(tokens) - 1, -1, -1):
        word = U64(tokens[at] >> 2)
        slot = find_slot(table, word)
        table[slot] = word
        places[slot] = at
    return table, places


@kernel
def vector_hashes(table: Array, places: Array, pulls: Array, tokens: Array, ranges: Array, weights: Array) -> Array:
    """A fingerprint for each range of tokens. One that is not in the table pulls by the bits of its hash."""
    fingerprints = np.zeros(len(ranges), np.uint64)
    sums = np.empty(BITS, np.int64)
    for number in range(len(ranges)):
        sums[:] = 0
        for token in tokens[ranges[number, 0] : ranges[number, 1]]:
            weight = token_weight(token, weights)
            slot = find_slot(table, U64(token >> 2))
            if table[slot]:
                place = places[slot]
                for bit in range(BITS):
                    sums[bit] += weight * pulls[place, bit]
            else:
                value = mix(U64(token))
                for bit in range(BITS):
                    sums[bit] += weight * (UNIT if value >> U64(bit) & U64(1) else -UNIT)
        for bit in range(BITS):
            fingerprints[number] |= U64(sums[bit] > 0) << U64(bit)
    return fingerprints
