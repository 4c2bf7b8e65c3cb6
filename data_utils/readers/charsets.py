"""Works out a text file's encoding. Only what is clear is guessed: a wrong guess would train on garbled text."""

import codecs
import re
from array import array
from pathlib import Path

import pyarrow as pa

from data_utils.errors import DataError
from data_utils.readers.streams import open_bytes

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CHUNK, _SAMPLE = 2**20, 2**18
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# What other code pages look like when read as Windows-1252: long runs, and symbols or capitals inside words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{5}|[¡-ÿ]{4}|[¤¦¨¬¯\xb8\u201aƒ†‡\u02c6‰][^\x00-\x7f]|[^\x00-\x7f][¤¦¨¬¯\xb8ƒ\u02c6]"
    r"|[a-z][ŠŒŽŸÀ-ÖØ-Þ]|[a-z][¡-¬¯-³¶\xb8-¿ƒ†‡\u02c6‰\u02dc][^\x00-\x7f]?[a-z]|[a-z]¡[¢-¿]"
)


def detect_encoding(path: Path, fallback: str | None) -> str:
    """`fallback` is the user's word on files that are not Unicode."""
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 50, 1) and max(even, odd) > 3 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    if _is_all_utf8(path):
        return "utf-8"
    if fallback:
        return fallback
    sample = _lines_beyond_ascii(path)
    as_utf8 = "".join(_NOT_ASCII.findall(sample.decode("utf-8", "surrogateescape")))
    # Damaged UTF-8, or two files joined. Its bad rows are reported one by one.
    if len(_ESCAPED_BYTE.findall(as_utf8)) <= len(as_utf8) / 2:
        return "utf-8"
    fitting = [name for name, fits in (("cp1252", _is_western), ("gb18030", _is_chinese)) if fits(sample)]
    if len(fitting) != 1:
        candidates = "could be Windows-1252 or GB18030" if fitting else "does not look like Windows-1252 or GB18030"
        raise DataError(
            f"{path} is not UTF-8, and {candidates}. Save it as UTF-8, "
            "or name its encoding with --data_encoding, such as cp1252, gb18030 or shift_jis."
        )
    return fitting[0]


def is_utf8(content: bytes) -> bool:
    """By Arrow, which is several times as fast as decoding."""
    bounds = pa.py_buffer(array("q", [0, len(content)]))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, pa.py_buffer(content)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _is_all_utf8(path: Path) -> bool:
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            while file.peek(1)[:1] and file.peek(1)[0] & 0xC0 == 0x80 and len(chunk) < _CHUNK + 3:  # type: ignore[attr-defined]
                chunk += file.read(1)  # to the end of its last character
            if not is_utf8(chunk):
                return False
    return True


def _lines_beyond_ascii(path: Path) -> bytes:
    sample = bytearray()
    with open_bytes(path) as file:
        while len(sample) < _SAMPLE and (line := file.readline(_CHUNK)):
            if not line.isascii():
                # A line that was cut may end in half a character; no encoding has a space inside one.
                sample += line if len(line) < _CHUNK else line[: line.rfind(b" ") + 1]
    return bytes(sample)


def _is_western(sample: bytes) -> bool:
    try:
        text = sample.decode("cp1252")
    except UnicodeDecodeError:
        return False
    return len(_NOT_WESTERN.findall(text)) <= 0.05 * len(_NOT_ASCII.findall(text))


def _is_chinese(sample: bytes) -> bool:
    """Whether nearly all its characters are everyday ones. Most byte pairs are valid GB18030, but rare characters."""
    try:
        codes = [char.encode("gb18030") for char in "".join(_NOT_ASCII.findall(sample.decode("gb18030")))]
    except UnicodeDecodeError:
        return False
    rows = [code[0] for code in codes if len(code) == 2 and code[1] >= 0xA1]
    common_hanzi = [row for row in rows if 0xB0 <= row <= 0xD7]
    symbols = sum(row in (0xA1, 0xA2, 0xA3, 0xA6, 0xA7, 0xA8, 0xA9) for row in rows)
    is_korean = len(common_hanzi) >= 12 and max(common_hanzi) <= 0xC8  # EUC-KR fills only these rows
    everyday = len(common_hanzi) + symbols + sum(len(code) == 4 for code in codes)
    return everyday >= 0.85 * len(codes) and not is_korean
