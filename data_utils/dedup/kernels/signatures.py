"""The keys by which rows find their candidates: MinHash bands, SimHash blocks and winnowed windows.

Each function gives, for every key, its row and a detail that only its own check reads.
"""

from collections.abc import Callable
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup.kernels.codes import DIALOGUE
from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, inner, kernel, mix, shingles, signed
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT, RowTokens, body, field
from data_utils.dedup.kernels.statistics import CHARACTER_GRAM, slot_of
from data_utils.dedup.kernels.tokens import TERM, WORD

PERMUTATIONS = 128
WIDTH = 5
SHORT_WIDTH = 3
SHORT = 10  # with fewer tokens, a text has short shingles
LONG = 1000  # with more, it is also compared by chunks
_CHUNK = 128
_TERM_WEIGHT = 4
_STEADY_SIMHASH = 100
_PIECE_BANDS = 5
_PIECE_ROWS = 3
_LANES = 32


def _odd_numbers(count: int) -> Array:
    value = 1
    numbers = []
    for _ in range(count):
        value = (value * 6364136223846793005 + 1442695040888963407) % 2**64
        numbers.append(value >> 32 | 1)
    return np.array(numbers, np.uint32)


# Shingle hashes are well mixed already, so multiplying by an odd number is permutation enough.
_MULTIPLIERS = _odd_numbers(PERMUTATIONS)


class Keys(NamedTuple):
    keys: Array
    rows: Array
    details: Array


@kernel
def _room_for(count: int) -> Keys:
    return Keys(np.empty(count, np.uint64), np.empty(count, np.uint32), np.zeros(count, np.uint32))


@kernel
def _first(found: Keys, count: int) -> Keys:
    return Keys(found.keys[:count], found.rows[:count], found.details[:count])


@inner
def _padded(count: int) -> int:
    """A length for which a vectorised loop has no scalar rest."""
    return (count + _LANES - 1) // _LANES * _LANES


@kernel
def min_hash(hashes: Array, signature: Array) -> None:
    _min_hash(hashes, np.empty(_padded(len(hashes)), np.uint32), signature)


@inner
def _min_hash(hashes: Array, room: Array, signature: Array) -> None:
    """Four permutations a pass, in a loop that LLVM vectorises."""
    low = room[: _padded(len(hashes))]
    for at in range(len(hashes)):
        low[at] = hashes[at]
    for at in range(len(hashes), len(low)):
        low[at] = low[0]
    for first in range(0, len(signature), 4):
        a = _MULTIPLIERS[first]
        b = _MULTIPLIERS[first + 1]
        c = _MULTIPLIERS[first + 2]
        d = _MULTIPLIERS[first + 3]
        least_a = least_b = least_c = least_d = np.uint32(2**32 - 1)
        for at in range(len(low)):
            least_a = min(least_a, np.uint32(low[at] * a))
            least_b = min(least_b, np.uint32(low[at] * b))
            least_c = min(least_c, np.uint32(low[at] * c))
            least_d = min(least_d, np.uint32(low[at] * d))
        signature[first] = least_a
        signature[first + 1] = least_b
        signature[first + 2] = least_c
        signature[first + 3] = least_d


@inner
def _add_bands(signature: Array, bands: int, salt: Any, row: int, found: Keys, count: int) -> int:
    size = len(signature) // bands
    for band in range(bands):
        key = salt + U64(band)
        for at in range(band * size, (band + 1) * size):
            key = key * GOLDEN + U64(signature[at])
        found.keys[count + band] = mix(key)
        found.rows[count + band] = row
    return count + bands


@kernel
def document_keys(rows: RowTokens, wanted: Array, bands: int) -> Keys:
    """The MinHash bands of the `wanted` rows."""
    found = _room_for(2 * bands * len(wanted))
    count = 0
    signature = np.empty(PERMUTATIONS, np.uint32)
    for row in wanted:
        tokens = body(rows, row)
        salt = rows.tasks[row]
        if rows.kinds[row] >= DIALOGUE:  # problems from one template then share no bucket
            for token in tokens:
                salt = mix(salt + U64(token)) if token & 3 != WORD else salt
        if len(tokens) >= SHORT:
            min_hash(shingles(tokens, WIDTH), signature)
            count = _add_bands(signature, bands, salt, row, found, count)
        if SHORT_WIDTH <= len(tokens) < SHORT + 3:  # with some overlap, for pairs across the limit
            min_hash(shingles(tokens, SHORT_WIDTH), signature)
            count = _add_bands(signature, bands, salt, row, found, count)
    return _first(found, count)


@kernel
def record_keys(rows: RowTokens, wanted: Array, bands: int, weights: Array, lowest_weight: float) -> Keys:
    """Without the common character grams, which would put every record into the same few buckets."""
    found = _room_for(bands * len(wanted))
    count = 0
    signature = np.empty(PERMUTATIONS, np.uint32)
    for row in wanted:
        grams = shingles(body(rows, row), CHARACTER_GRAM)
        rare = 0
        for gram in grams.copy():
            if weights[slot_of(gram)] >= lowest_weight:
                grams[rare] = gram
                rare += 1
        if len(grams):
            min_hash(grams[:rare] if 4 * rare >= len(grams) else shingles(body(rows, row), CHARACTER_GRAM), signature)
            count = _add_bands(signature, bands, U64(0), row, found, count)
    return _first(found, count)


@inner
def token_weight(token: Any, weights: Array) -> int:
    """Its IDF as a whole number, so that sums are exact."""
    return signed(np.uint32(16 * weights[slot_of(token)] - 15) * (_TERM_WEIGHT if token & 3 == TERM else 1))


@kernel
def sim_hash(tokens: Array, weights: Array) -> Any:
    """A pass for each bit, which LLVM vectorises."""
    halves = np.zeros((2, _padded(len(tokens))), np.uint32)
    sizes = np.zeros(_padded(len(tokens)), np.uint32)
    total = 0
    for at in range(len(tokens)):
        value = mix(U64(tokens[at]))
        halves[0, at] = value
        halves[1, at] = value >> U64(32)
    for at in range(len(tokens)):  # apart, as its look-ups would keep that loop from being vectorised
        sizes[at] = token_weight(tokens[at], weights)
        total += sizes[at]
    low = halves[0]
    high = halves[1]
    fingerprint = U64(0)
    for bit in range(32):
        mask = np.uint32(1 << bit)
        low_sum = np.uint32(0)
        high_sum = np.uint32(0)
        for at in range(len(sizes)):
            size = sizes[at]
            low_sum = np.uint32(low_sum + (size if low[at] & mask else np.uint32(0)))
            high_sum = np.uint32(high_sum + (size if high[at] & mask else np.uint32(0)))
        fingerprint |= U64(2 * low_sum > total) << U64(bit) | U64(2 * high_sum > total) << U64(bit + 32)
    return fingerprint


@kernel
def _sim_hashes(tokens: Array, ranges: Array, weights: Array) -> Array:
    fingerprints = np.empty(len(ranges), np.uint64)
    for at in range(len(ranges)):
        fingerprints[at] = sim_hash(tokens[ranges[at, 0] : ranges[at, 1]], weights)
    return fingerprints


@kernel
def _chunks(rows: RowTokens, wanted: Array, hamming: int) -> tuple[Keys, Array]:
    """What gets a fingerprint: all but its key, and the range of its tokens."""
    found = _room_for(len(wanted) + len(rows.tokens) // _CHUNK)
    ranges = np.empty((len(found.keys), 2), np.int64)
    count = 0
    for row in wanted:
        tokens = body(rows, row)
        start = 0
        for end in range(_CHUNK if len(tokens) > LONG else len(tokens), len(tokens) + 1):
            # The content sets a chunk's end, so that a partial copy has the same chunks.
            if len(tokens) >= SHORT and (
                end == len(tokens) or (end - start >= _CHUNK and not (tokens[end - 1] * 3 + tokens[end]) >> 2 & 255)
            ):
                ranges[count, 0] = rows.bounds[row * FIELDS + PROMPT] + start
                ranges[count, 1] = ranges[count, 0] + end - start
                found.rows[count] = row
                found.details[count] = hamming + (end - start < _STEADY_SIMHASH)  # an edit moves a short text further
                count += 1
                start = end
    return _first(found, count), ranges[:count]


def simhash_shift(hamming: int) -> int:
    """The bits below this may differ within a bucket. Those above must lie within the two blocks in front."""
    return 64 - 2 * min(64 // (hamming + 2), 12)


def simhash_keys(
    rows: RowTokens, wanted: Array, weights: Array, hamming: int, fingerprints: Callable[..., Array] = _sim_hashes
) -> Keys:
    """Two of `hamming + 2` blocks agree in any close pair. Each key is a fingerprint with two of them in front."""
    found, ranges = _chunks(rows, wanted, hamming)
    found.keys[:] = fingerprints(rows.tokens, ranges, weights) ^ rows.tasks[found.rows]
    edges = np.linspace(0, 64, hamming + 3).astype(int).tolist()
    blocks = [(found.keys >> U64(low) & U64(2 ** (high - low) - 1), high - low) for low, high in pairwise(edges)]
    tables = []
    for number, front in enumerate(combinations(range(len(blocks)), 2)):
        key = np.zeros_like(found.keys)
        for index in (*front, *(other for other in range(len(blocks)) if other not in front)):
            key = key << U64(blocks[index][1]) | blocks[index][0]
        tables.append(key ^ U64(mix(U64(number))))
    return Keys(np.stack(tables, axis=1).ravel(), found.rows.repeat(len(tables)), found.details.repeat(len(tables)))


@kernel
def piece_keys(rows: RowTokens, pieces: Array, piece_fields: Array) -> Keys:
    """A detail is the piece's place in its field << 8 | its count of tokens."""
    found = _room_for(_PIECE_BANDS * len(pieces))
    count = 0
    signature = np.empty(_PIECE_BANDS * _PIECE_ROWS + 1, np.uint32)
    hashes = np.empty(0, np.uint64)
    room = np.empty(_padded(255), np.uint32)
    hashed = -1
    for number in range(len(pieces)):
        row, slot = divmod(piece_fields[number], FIELDS)
        if piece_fields[number] != hashed:
            hashes = shingles(field(rows, row, slot), SHORT_WIDTH)
            hashed = piece_fields[number]
        start = (pieces[number] >> 8) - rows.bounds[hashed]
        length = pieces[number] & 255
        if length >= SHORT and start < 2**24:
            _min_hash(hashes[start : start + length - SHORT_WIDTH + 1], room, signature)
            found.details[count : count + _PIECE_BANDS] = start << 8 | length
            count = _add_bands(signature, _PIECE_BANDS, rows.tasks[row], row, found, count)
    return _first(found, count)


@kernel
def window_keys(rows: RowTokens, wanted: Array, width: int, shortest_match: int) -> Keys:
    """Winnowing: any two fields that share `shortest_match` tokens share a key. Details are as for pieces."""
    found = _room_for(len(rows.tokens))
    count = 0
    reach = shortest_match - width + 1
    for row in wanted:
        for slot in range(FIELDS):
            hashes = shingles(field(rows, row, slot), width)[: 2**24]
            chosen = -1
            lowest = U64(0)
            for last in range(min(reach, len(hashes)) - 1 if len(hashes) else 0, len(hashes)):
                if chosen <= last - reach or chosen < 0:
                    chosen = last
                    lowest = hashes[U64(last)]
                    for at in range(last - 1, max(last - reach, -1), -1):
                        chosen = at if hashes[U64(at)] < lowest else chosen
                        lowest = min(lowest, hashes[U64(at)])
                elif hashes[U64(last)] < lowest:
                    chosen = last
                    lowest = hashes[U64(last)]
                else:
                    continue
                # Mixed again: the lowest hashes would crowd into the first partitions.
                found.keys[count] = mix(lowest + rows.tasks[row])
                found.rows[count] = row
                found.details[count] = chosen << 8
                count += 1
    return _first(found, count)
