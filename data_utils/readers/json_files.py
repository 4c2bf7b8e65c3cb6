"""JSON Lines, JSON arrays and runs of indented objects, all as streams through the standard library's decoder."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, compress, islice
from typing import Any, NoReturn, Self, TextIO

from data_utils.errors import DataError, listed, quoted
from data_utils.readers.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Fault,
    Origin,
    Record,
    Rows,
    nested_too_deeply,
)
from data_utils.readers.streams import BLANK, NOT_BLANK, Stream, filled_lines, undecoded

_ROW_LISTS = ("data", "rows", "records", "examples", "items", "instances")
_CHUNK = 2**18


class WrittenFloat(float):
    """As text it is what the file has, so that an answer of 1.50 does not become 1.5."""

    _written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number._written = written
        return number

    def __str__(self) -> str:
        return self._written


DECODER = json.JSONDecoder(parse_float=WrittenFloat)


def parse_line(line: str | Fault, encoding: str) -> dict[str, Any] | Fault:
    """The row on one line of JSON Lines. It is empty for `{}` and `null`."""
    if isinstance(line, Fault):
        return line
    text = line.rstrip(BLANK)
    try:
        return _as_row(DECODER.decode(text), text, encoding)
    except json.JSONDecodeError as error:
        return Fault(_explained(error), error.colno)
    except (RecursionError, ValueError) as error:
        return Fault(_explained(error))


def _as_row(value: Any, text: str, encoding: str) -> dict[str, Any] | Fault:
    if value is None:
        return {}
    if not isinstance(value, dict):
        return Fault(f'found a JSON {type(value).__name__}, not an object such as {{"prompt": "...", "chosen": "..."}}')
    if len(text) > MAX_ROW_CHARACTERS:
        return Fault(TOO_LARGE)
    if text.count("[") + text.count("{") > MAX_NESTING and nested_too_deeply(value):
        return Fault(TOO_DEEP)
    return undecoded(text, encoding) or value


def _explained(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 21]
        return f"not valid JSON ({error.msg.removesuffix(' at')} at {quoted(found, 20) if found else 'its end'})"
    return TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits; put it in quotes"


class JsonReader:
    """The first two lines tell a document from JSON Lines, whatever the file's name."""

    def __init__(self, stream: Stream) -> None:
        with stream.text() as text:
            lines = (line.strip(BLANK) for line in iter(lambda: text.readline(_CHUNK), ""))
            first, second = [*islice(filter(None, lines), 2), "", ""][:2]
        self._opens_an_object = first.startswith("{")
        self._is_wrapped = False  # as in {"version": 1, "data": [rows]}
        self._is_document = False
        ends_its_line = bool(second) and len(first) < _CHUNK // 2 and first.endswith(("}", "]"))
        if first.startswith("["):
            self._is_document = not (ends_its_line and first.endswith("]") and second.startswith("{"))
        elif self._opens_an_object and not ends_its_line:
            # Reading it as rows reports a fault, and may be able to skip it.
            with stream.text() as text, suppress(DataError):
                self._is_wrapped = _Cursor(text, stream).find_row_list() is not None
            spans_lines = first == "{" or (first.endswith((",", "[", "{")) and not second.startswith("{"))
            self._is_document = spans_lines or self._is_wrapped
        # Whether it is sure to have a row on each line, so that it can be divided at any of them.
        self.is_divisible = bool(second) and self._opens_an_object and first.endswith("}") and not self._is_document
        self._has_a_row_per_line = False  # known after one whole pass

    def rows(self, stream: Stream) -> Rows:
        """All the rows that are not empty."""
        rows = filter(None, self._document(stream) if self._is_document else self._lines(stream))
        head = list(islice(rows, 2))
        is_one_object = len(head) == 1 and self._opens_an_object
        if is_one_object and isinstance(head[0], Record) and (table := _table_in(head[0], stream.origin)) is not None:
            stream.origin.unit = "row"
            return (stream.row(row, number) for number, row in enumerate(table, start=1))
        return chain(head, rows)

    def select(self, stream: Stream, wanted: Iterator[int]) -> Rows:
        """The rows whose flags are set. Where it can, it leaves the other lines unparsed."""
        if not self._has_a_row_per_line:
            return compress(self.rows(stream), wanted)
        lines = compress(filled_lines(stream.lines()), wanted)
        return (stream.row(parse_line(line, stream.encoding), number) for number, line in lines)

    def _lines(self, stream: Stream) -> Rows:
        encoding = stream.encoding
        count = empty = 0
        for number, line in filled_lines(stream.lines()):
            row = stream.row(parse_line(line, encoding), number)
            count += 1
            empty += not row
            yield row
        self._has_a_row_per_line = count > 1 and not empty  # a single line may hold a whole table

    def _document(self, stream: Stream) -> Rows:
        with stream.text() as text:
            yield from _Cursor(text, stream).rows(self._is_wrapped)


def _table_in(table: Mapping[str, Any], origin: Origin) -> list[dict[str, Any]] | None:
    """The rows of a whole table in one object, as pandas writes them. None if the object is itself a row."""
    values = list(table.values())
    if _all(values, dict) and all(key.isdecimal() for key in table):  # orient="index"
        return values
    if _all(values, dict) and all(column and all(key.isdecimal() for key in column) for column in values):
        indexes = dict.fromkeys(index for column in values for index in column)
        return [{name: column.get(index) for name, column in table.items()} for index in indexes]
    if _all(table.get("columns"), str) and _all(table.get("data"), list):  # orient="split"
        names = table["columns"]
        if any(len(row) != len(names) for row in table["data"]):
            raise DataError(
                f'{origin.path}: the rows under "data" do not all have the {len(names)} values of "columns".'
            )
        return [dict(zip(names, row, strict=True)) for row in table["data"]]
    if _all(values, list) and any(_all(column, str) for column in values) and len(set(map(len, values))) == 1:
        return [dict(zip(table, row, strict=True)) for row in zip(*values, strict=True)]
    known_columns = origin.options.known_columns
    lists = [] if known_columns(list(table)) else [name for name in table if _all(table[name], dict)]
    if len(lists) > 1:
        raise DataError(
            f"{origin.path} holds several lists of rows ({listed(lists)}). Give each a file, in one folder."
        )
    return table[lists[0]] if lists and known_columns(list(table[lists[0]][0])) else None


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


class _Cursor:
    """Hands a document's rows to the decoder one at a time: `json.load` would hold them all, and name no lines."""

    def __init__(self, file: TextIO, stream: Stream) -> None:
        self._file = file
        self._stream = stream
        self._text = ""
        self._at = 0
        self._line = self._column = 1

    def rows(self, is_wrapped: bool) -> Rows:
        if is_wrapped:
            self._stream.origin.note(f"the rows are the list under {quoted(self.find_row_list())}")
            yield from self._array()
            while self._take(","):
                key = self._key()
                if self._at_list_of_objects():
                    self._fail(f"{quoted(key)} is a second list of rows. Give each list a file of its own")
                self._value()
            self._expect("}")
        while start := self._peek():
            yield from self._array() if start == "[" else [self._row()]

    def find_row_list(self) -> str | None:
        """Moves to the list of rows inside the first object, if there is one ahead of any column of a row."""
        self._take("{")
        while self._peek() == '"':
            key = self._key()
            if self._at_list_of_objects():
                return key if key.lower() in _ROW_LISTS else None
            if self._stream.origin.options.known_columns([key]):
                return None
            self._value()
            self._take(",")
        return None

    def _array(self) -> Rows:
        self._expect("[")
        while not self._take("]"):
            yield self._row()
            if self._peek() != "]":
                self._expect(",")

    def _row(self) -> Record | BadRow:
        self._peek()
        place = self._line, self._column if self._column > 1 else None
        return self._stream.row(_as_row(*self._value(), self._stream.encoding), *place)

    def _key(self) -> str:
        key = str(self._value()[0])
        self._expect(":")
        return key

    def _value(self) -> tuple[Any, str]:
        """The next value, and how it is written."""
        self._peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                if end - self._at > MAX_ROW_CHARACTERS and isinstance(value, float):
                    raise ValueError("an endless number")
                # A number at the end of what was read may go on.
                if len(self._text) - end > 2 or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 12 or error.msg.startswith("Unterminated")
                if cut_off and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    self._fail(TOO_LARGE + ' (a whole table in one object needs saving with orient="records")')
                if not (cut_off and self._read_more()):
                    self._move_to(error.pos)
                    self._fail(_explained(error))
            except (RecursionError, ValueError) as error:
                self._fail(_explained(error))
        written = self._text[self._at : end]
        self._move_to(end)
        return value, written

    def _peek(self) -> str:
        """The next character that is not blank; nothing at the end of the file."""
        while not (found := NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._move_to(self._at + 1)
        return found

    def _expect(self, character: str) -> None:
        if not self._take(character):
            found = quoted(self._peek()) if self._peek() else "the end of the file"
            self._fail(f"not valid JSON (expected {quoted(character)}, found {found})")

    def _at_list_of_objects(self) -> bool:
        if self._peek() and len(self._text) - self._at < 1000:
            self._read_more()
        return bool(re.match(r"\[\s*\{", self._text[self._at : self._at + 1000]))

    def _fail(self, problem: str) -> NoReturn:
        raise DataError(
            f"{self._stream.origin.place(self._line, self._column)}: {problem}. "
            "The rest of a JSON document cannot be read past such a fault; in JSON Lines it could be skipped."
        ) from None

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        if breaks := self._text.count("\n", self._at, position):
            self._line += breaks
            self._column = position - self._text.rfind("\n", self._at, position)
        else:
            self._column += position - self._at
        self._at = position
