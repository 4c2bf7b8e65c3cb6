"""UTF-8 JSON Lines in blocks of bytes, which workers can read apart and write back."""

import base64
import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from data_utils.errors import DataError
from data_utils.readers.json_files import DECODER, parse_line
from data_utils.readers.records import MAX_ROW_BYTES, MAX_ROW_CHARACTERS, Fault, Unreadable
from data_utils.readers.streams import filled_lines, numbered_lines

_KEY_OR_END = re.compile(r'["}]')
_VALUE = re.compile(r"[^\s:]")


def block_ranges(file: io.BufferedReader, step: int) -> Iterator[range | None]:
    """Divides a file by seeking, after about every `step` bytes. None stands for a line that is too long for a row."""
    size = file.seek(0, os.SEEK_END)
    start = 0
    while start < size:
        file.seek(start + step)
        is_overlong = _rest_of_line(file) is None
        end = following = min(file.tell(), size)
        if is_overlong:
            file.seek(start)
            end = start + len(_whole_lines(file.read(step)))
        if end > start:
            yield range(start, end)
        if is_overlong:
            yield None
        start = following


def block_contents(file: io.BufferedReader, step: int) -> Iterator[bytes | None]:
    """Divides a stream that cannot seek, in the same way."""
    while content := file.read(step):
        if (rest := _rest_of_line(file)) is not None:
            yield content + rest
            continue
        if content := _whole_lines(content):
            yield content
        yield None


def _rest_of_line(file: io.BufferedReader) -> bytes | None:
    """Reads through the next LF, CRLF or CR. None for a line that is too long for a row, which is not held."""
    rest = bytearray()
    while ahead := file.peek(1):
        ends = [at + 1 for at in (ahead.find(b"\n"), ahead.find(b"\r")) if at >= 0]
        piece = file.read(min(ends, default=len(ahead)))
        if piece.endswith(b"\r") and file.peek(1).startswith(b"\n"):
            piece += file.read(1)
        if len(rest) <= MAX_ROW_BYTES:
            rest += piece
        if ends:
            break
    return bytes(rest) if len(rest) <= MAX_ROW_BYTES else None


def _whole_lines(content: bytes) -> bytes:
    return content[: max(content.rfind(b"\n"), content.rfind(b"\r")) + 1]


def with_line_feeds(content: bytes) -> bytes:
    """A block in which every line ends in LF, as `JsonBlock` takes it."""
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


class JsonBlock:
    """`spans` has the first byte and the end of each line: [lines, 2]."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        data = np.frombuffer(content, np.uint8)
        ends = np.flatnonzero(data == ord("\n")) + 1
        starts = np.concatenate([[0], ends[:-1]])
        irregular = np.flatnonzero(data[starts] != ord("{")).tolist()
        for line in irregular:
            if content.startswith(codecs.BOM_UTF8, starts[line]):
                starts[line] += len(codecs.BOM_UTF8)
        self._is_regular = not irregular and (ends - starts).max() <= MAX_ROW_CHARACTERS
        self.spans = np.stack([starts, ends], axis=1)

    def rows(self) -> Iterator[tuple[int, dict[str, Any] | Fault]]:
        """What reading the file gives for these lines, after their numbers within the block, from 1."""
        text = io.TextIOWrapper(io.BytesIO(self._content), "utf-8", errors="surrogateescape")
        for number, line in filled_lines(numbered_lines(text)):
            if row := parse_line(line, "utf-8"):
                yield number, row

    def text_columns(self, names: Sequence[str], absent: Iterable[str]) -> pa.Table | None:
        """The same rows by Arrow, which is several times as fast and frees the GIL.

        None unless every line is a sound row that has text under the first of `names`, text or nothing under the
        others, and nothing under `absent`. `rows` then has the last word.
        """
        if not self._is_regular:
            return None
        types = dict.fromkeys(absent, pa.null()) | dict.fromkeys(names, pa.large_string())
        bounds = pa.py_buffer(np.array([0, len(self._content)], np.int64))
        try:
            # Arrow checks the encoding of no column that it leaves out.
            pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, pa.py_buffer(self._content)]).validate(full=True)
            table = pyarrow.json.read_json(
                pa.BufferReader(self._content),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(self._content) + 1),
                pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        return table if len(table) == len(self.spans) and not table[names[0]].null_count else None


def with_value(line: str, column: str, text: str) -> str:
    """Replaces one value of a JSON object, and leaves the others as they are written."""
    at = 0
    found = (0, 0)
    while line[(at := next(_KEY_OR_END.finditer(line, at)).start())] != "}":
        key, at = DECODER.raw_decode(line, at)
        start = next(_VALUE.finditer(line, at)).start()
        _, at = DECODER.raw_decode(line, start)
        found = (start, at) if key == column else found
    return line[: found[0]] + json.dumps(text, ensure_ascii=False) + line[found[1] :]


def json_line(row: Mapping[str, Any]) -> str:
    """A row of any reader as JSON. Dates become text, and bytes base64."""
    line = json.dumps(row, ensure_ascii=False, default=_for_json, skipkeys=True)
    try:
        line.encode()
    except UnicodeEncodeError:  # half of a surrogate pair can only be written as an escape
        return json.dumps(row, default=_for_json, skipkeys=True)
    return line


def _for_json(value: Any) -> Any:
    if isinstance(value, Unreadable):
        raise DataError(f"a column {value.problem}, so it could not be kept")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
