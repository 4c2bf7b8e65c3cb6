"""Finds the keys and values of JSON objects without decoding them."""

from typing import Any

import numpy as np

from data_utils.dedup.kernels.hashing import U64, Array, inner

_QUOTE, _BACKSLASH, _COLON, _COMMA = b'"\\:,'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_USUAL_MEMBERS = 12
_ONES = U64(0x0101010101010101)


def members(data: Array, spans: Array) -> Array:
    """Of sound objects at `spans`: each member's object, key's start, colon and value's end, as [members, 4]."""
    words = data[: len(data) // 8 * 8].view(np.uint64)
    found = np.empty((_USUAL_MEMBERS * len(spans), 4), np.int64)
    while (count := _find_members(data, words, spans, found)) > len(found):
        found = np.empty((count, 4), np.int64)
    return found[:count]


@inner
def _find_members(data: Array, words: Array, spans: Array, found: Array) -> int:
    """Also counts those that `found` has no room for."""
    count = 0
    for number in range(len(spans)):
        at = start = spans[number, 0]
        depth = colon = 0
        while at < spans[number, 1]:
            byte = data[at]
            if byte == _QUOTE:
                at = _end_of_string(data, words, at + 1)
            elif byte in (_OPEN_OBJECT, _OPEN_LIST):
                depth += 1
                start = at + 1 if depth == 1 else start
            elif depth == 1 and byte == _COLON:
                colon = at
            elif depth == 1 and byte in (_COMMA, _CLOSE_OBJECT) and colon > start:
                if count < len(found):
                    found[count, 0] = number
                    found[count, 1] = start
                    found[count, 2] = colon
                    found[count, 3] = at
                count += 1
                start = at + 1
            depth -= byte in (_CLOSE_OBJECT, _CLOSE_LIST)
            at += 1
    return count


@inner
def _end_of_string(data: Array, words: Array, at: int) -> int:
    """Passes over eight bytes at a time, since nearly all of a corpus is inside strings."""
    while at < len(data) and data[at] != _QUOTE:
        at += 2 if data[at] == _BACKSLASH else 1
        if not at & 7:
            while at >> 3 < len(words) and not _has(words[at >> 3], _QUOTE) | _has(words[at >> 3], _BACKSLASH):
                at += 8
    return at


@inner
def _has(word: Any, byte: int) -> Any:
    differing = word ^ (_ONES * U64(byte))
    return (differing - _ONES) & ~differing & (_ONES << U64(7))
