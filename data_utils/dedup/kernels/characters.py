"""Folds UTF-8 to code points with their class and script, so that texts equal under NFKC and case folding agree.

The folded form is the decomposed one. It parts texts as NFKC does, but needs no context, so every folded character
can be traced to its byte.
"""

import threading
import unicodedata
import zlib
from typing import Any

import numpy as np

from data_utils.dedup.kernels.hashing import Array, inner, kernel, signed

# A folded character holds its class in bits 28 to 31, its script in 21 to 27, and its code point below.
DIGIT, LETTER, MARK, UNSPACED, SYMBOL, OPERATOR, LOOSE_OPERATOR, BRACKET = range(8)
STOP, PUNCTUATION, NEWLINE, SPACE, _EXPANDS = range(8, 13)
CODE_POINT = 2**21 - 1
_SPACED_SCRIPTS = "LATIN CYRILLIC GREEK ARABIC HEBREW HANGUL DEVANAGARI BENGALI TAMIL TELUGU ARMENIAN GEORGIAN ETHIOPIC"
_UNSPACED_SCRIPTS = ["CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"]
SCRIPTS = ["NONE", *_SPACED_SCRIPTS.split(), *_UNSPACED_SCRIPTS, "OTHER"]
_LAST_CASED_SCRIPT = SCRIPTS.index("GREEK")
LOOKAHEAD = 5
_CLASSES = {
    **dict.fromkeys("-*/%|", LOOSE_OPERATOR),  # these also join words and mark up text
    **dict.fromkeys("()[]{}", BRACKET),
    **dict.fromkeys(".!?\u3002\u0964\u061f", STOP),
    **dict.fromkeys("\n\r\u2028\u2029", NEWLINE),
    **dict.fromkeys("`~", PUNCTUATION),
    "^": OPERATOR,
}
_SAME = {"\u2212": "-", "\u2010": "-", "\u2013": "-", "\ufe0f": "", "\ufe0e": ""}

# Filled as characters are met: all of Unicode would take seconds in every process.
_table = np.zeros(0x110000, np.uint32)
_expansions = np.zeros(2**18, np.uint32)
_letters = np.zeros(0x110000, np.uint32)
_lock = threading.Lock()
_expansions_used = 1


def tables_for(data: Array) -> tuple[Array, Array, Array]:
    """The table of folded characters, which covers `data`; the lists of those that fold to none or several; and what
    each adds to the sums of `fold`."""
    global _expansions_used
    unknown = np.flatnonzero(_unknown_code_points(data, _table)).tolist()
    with _lock:
        for code in [*([] if _table[127] else range(128)), *unknown]:
            if _table[code]:
                continue
            folded = [_entry(char) for char in _folded(chr(code))]
            _letters[code] = letter_code(folded[0] if folded else 0) | chr(code).isupper() << 24
            if len(folded) == 1:
                _table[code] = folded[0]
            else:
                _expansions[_expansions_used : _expansions_used + len(folded)] = folded
                _table[code] = _EXPANDS << 28 | (_expansions_used if folded else 0)
                _expansions_used += len(folded) + 1 if folded else 0
    return _table, _expansions, _letters


def letter_code(entry: int) -> int:
    """16 bits, whose sum over a word tells a slip of the fingers from another word."""
    return zlib.crc32(str(entry & CODE_POINT).encode()) & 0xFFFF


@inner
def has_case(entry: Any) -> bool:
    return (entry >> 21 & 127 <= _LAST_CASED_SCRIPT) & (entry >> 28 == LETTER)


def _folded(char: str) -> str:
    if unicodedata.category(char) == "Cf":
        return ""
    if unicodedata.category(char) == "No" and unicodedata.decomposition(char).startswith("<super>"):
        return "^" + unicodedata.normalize("NFKD", char)  # NFKC would make 102 of ten squared
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
    return "".join(_SAME.get(each, each) for each in decomposed)


def _entry(char: str) -> int:
    category = unicodedata.category(char)
    script = "NONE"
    if char in _CLASSES:
        kind = _CLASSES[char]
    elif category[0] == "L":
        script = unicodedata.name(char, "OTHER").replace("-", " ").split()[0]
        script = script if script in SCRIPTS else "OTHER"
        kind = UNSPACED if script in _UNSPACED_SCRIPTS else LETTER
    elif category in ("Sm", "Cc"):
        kind = OPERATOR if category == "Sm" else SPACE
    else:
        kind = {"N": DIGIT, "M": MARK, "P": PUNCTUATION, "Z": SPACE}.get(category[0], SYMBOL)
    return kind << 28 | SCRIPTS.index(script) << 21 | ord(char)


@inner
def _decode(data: Array, at: int) -> tuple[int, int]:
    """The code point of valid UTF-8 beyond ASCII, and its length."""
    lead = np.int64(data[at])
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    code = lead & (0xFF >> (size + 1))
    for offset in range(1, size):
        code = code << 6 | (data[at + offset] & 0x3F)
    return signed(code), size


@kernel
def _unknown_code_points(data: Array, table: Array) -> Array:
    unknown = np.zeros(len(table), np.bool_)
    for start in range(0, len(data), 64):
        stretch = data[start : start + 64]
        highest = np.uint8(0)
        for at in range(len(stretch)):
            highest = max(highest, stretch[at])
        if highest >= 0xC0:
            for at in range(len(stretch)):
                if stretch[at] >= 0xC0:
                    code, _ = _decode(data, start + at)
                    unknown[code] = table[code] == 0
    return unknown


@inner
def fold(data: Array, tables: tuple[Array, Array, Array], folded: Array, origins: Array, sums: Array) -> int:
    """Fills `folded`, and `origins` with each character's byte. Returns their count, or -1 if they lack room.

    `sums` runs over the characters before each: their letter codes, and from bit 24 their count of capitals.
    """
    table, expansions, letters = tables
    total = np.uint32(0)
    if len(data) + LOOKAHEAD > len(folded):
        return -1
    count = np.uint64(0)
    at = np.uint64(0)
    size = np.uint64(len(data))
    one = np.uint64(1)
    while at < size:
        if data[at] < 0x80:
            folded[count] = table[data[at]]
            origins[count] = at
            sums[count] = total
            total = np.uint32(total + letters[data[at]])
            count += one
            at += one
            continue
        code, length = _decode(data, signed(at))
        entry = table[code]
        sums[count] = total
        total = np.uint32(total + letters[code])
        if entry >> 28 != _EXPANDS:
            folded[count] = entry
            origins[count] = at
            count += one
        else:
            source = entry & CODE_POINT
            while expansions[source]:
                if signed(count) + signed(size - at) + LOOKAHEAD >= len(folded):
                    return -1
                folded[count] = expansions[source]
                origins[count] = at
                count += one
                sums[count] = total
                source += 1
        at += np.uint64(length)
    for after in range(signed(count), signed(count) + LOOKAHEAD):
        folded[after] = SPACE << 28
        origins[after] = len(data)
        sums[after] = total
    return signed(count)
