"""JSON Lines, JSON arrays and runs of indented objects, all as streams."""

import json
import re
from collections.abc import Iterator
from itertools import chain, compress, islice, starmap
from typing import Any, NoReturn, Self, TextIO

from data_utils.errors import DataError, quoted
from data_utils.readers.json_tables import rows_of_table
from data_utils.readers.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Record,
    nested_too_deeply,
)
from data_utils.readers.text_files import BLANK, TextPart

_ROW_LISTS = ("data", "rows", "records", "examples", "items", "instances")
_NOT_BLANK = re.compile(f"[^{BLANK}]")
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


_DECODER = json.JSONDecoder(parse_float=WrittenFloat)


class JsonFile(TextPart):
    _has_a_row_per_line = False  # known after one whole pass

    def select(self, wanted: Iterator[int]) -> Iterator[Record | BadRow]:
        """Where it can, it leaves the unwanted lines unparsed."""
        if not self._has_a_row_per_line:
            return super().select(wanted)
        return starmap(self.parse_line, compress(self._filled_lines(), wanted))

    def is_json_lines(self) -> bool:
        """Whether it is sure to have a row on each line, so that it can be divided at any of them."""
        first, second = self._first_lines()
        return bool(second) and first.startswith("{") and first.endswith("}") and not self._is_document(first, second)

    def _first_lines(self) -> list[str]:
        with self.open_text() as file:
            lines = (line.strip(BLANK) for line in iter(lambda: file.readline(_CHUNK), ""))
            return [*islice(filter(None, lines), 2), "", ""][:2]

    def _is_document(self, first: str, second: str) -> bool:
        ends_its_line = bool(second) and len(first) < _CHUNK // 2 and first.endswith(("}", "]"))
        spans_lines = first == "{" or (first.endswith((",", "[", "{")) and not second.startswith("{"))
        if first.startswith("["):
            return not (ends_its_line and first.endswith("]") and second.startswith("{"))
        return first.startswith("{") and not ends_its_line and (spans_lines or self._holds_row_list())

    def __iter__(self) -> Iterator[Record | BadRow]:
        first, second = self._first_lines()
        is_document = self._is_document(first, second)
        rows = filter(None, self._document() if is_document else self._lines())  # {} is an empty row
        head = list(islice(rows, 2))
        if len(head) == 1 and isinstance(head[0], Record) and first.startswith("{"):
            table = rows_of_table(head[0], self.options.known_columns, self.path)
            if table is not None:
                self.unit = "row"
                return (self.record(row, number) for number, row in enumerate(table, start=1))
        return chain(head, rows)

    def _lines(self) -> Iterator[Record | BadRow]:
        rows, any_empty = 0, False
        for row in starmap(self.parse_line, self._filled_lines()):
            rows, any_empty = rows + 1, any_empty or not row
            yield row
        self._has_a_row_per_line = rows > 1 and not any_empty  # a single line may hold a whole table

    def _filled_lines(self) -> Iterator[tuple[int, str | BadRow]]:
        return ((number, line) for number, line in self.lines() if isinstance(line, BadRow) or _NOT_BLANK.search(line))

    def parse_line(self, number: int, line: str | BadRow) -> Record | BadRow:
        if isinstance(line, BadRow):
            return line
        text = line.rstrip(BLANK)
        try:
            return self._checked(_DECODER.decode(text), text, number)
        except json.JSONDecodeError as error:
            return BadRow(self.place(number, error.colno), _not_json(error))
        except (RecursionError, ValueError) as error:
            return BadRow(self.place(number), _beyond_limits(error))

    def _document(self) -> Iterator[Record | BadRow]:
        wrapped = self._holds_row_list()
        with self.open_text() as file:
            cursor = _Cursor(file, self)
            if wrapped:
                self.note(f"the rows are the list under {quoted(_row_list_key(cursor))}")
                yield from self._array(cursor)
                while cursor.take(","):
                    key = cursor.key()
                    if cursor.at_list_of_objects():
                        cursor.fail(f"{quoted(key)} is a second list of rows. Give each list a file of its own")
                    cursor.value()
                cursor.expect("}")
            while start := cursor.peek():
                yield from self._array(cursor) if start == "[" else [self._checked(*cursor.value())]

    def _array(self, cursor: "_Cursor") -> Iterator[Record | BadRow]:
        cursor.expect("[")
        while not cursor.take("]"):
            yield self._checked(*cursor.value())
            if cursor.peek() != "]":
                cursor.expect(",")

    def _holds_row_list(self) -> bool:
        """Whether the file is one object such as {"version": 1, "data": [rows]}."""
        with self.open_text() as file:
            try:
                return _row_list_key(_Cursor(file, self)) is not None
            except DataError:  # reading it as rows reports the fault, and may be able to skip it
                return False

    def _checked(self, value: Any, text: str, number: int, column: int = 1) -> Record | BadRow:
        problem = None
        if value is None:
            value = {}
        elif not isinstance(value, dict):
            problem = f'found a JSON {type(value).__name__}, not an object such as {{"prompt": "...", "chosen": "..."}}'
        elif len(text) > MAX_ROW_CHARACTERS:
            problem = TOO_LARGE
        elif text.count("[") + text.count("{") > MAX_NESTING and nested_too_deeply(value):
            problem = TOO_DEEP
        if problem:
            return BadRow(self.place(number, column if column > 1 else None), problem)
        return self.undecoded(text, number) or self.record(value, number, column)


def _row_list_key(cursor: "_Cursor") -> str | None:
    """Moves to the list of rows inside the first object, if there is one ahead of any column of a row."""
    opened = cursor.take("{")
    while opened and cursor.peek() == '"':
        key = cursor.key()
        if cursor.at_list_of_objects():
            return key if key.lower() in _ROW_LISTS else None
        if cursor.part.options.known_columns([key]):
            return None
        cursor.value()
        cursor.take(",")
    return None


def _not_json(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 21]
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {quoted(found, 20) if found else 'its end'})"


def _beyond_limits(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits; put it in quotes"


class _Cursor:
    """Steps through one JSON document, holding little more than a row of it."""

    def __init__(self, file: TextIO, part: TextPart) -> None:
        self.part, self._file = part, file
        self._text, self._at = "", 0
        self._line = self._column = 1

    def peek(self) -> str:
        """The next character that is not blank; nothing at the end of the file."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move_to(self._at + 1)
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            found = quoted(self.peek()) if self.peek() else "the end of the file"
            self.fail(f"not valid JSON (expected {quoted(character)}, found {found})")

    def key(self) -> str:
        key = str(self.value()[0])
        self.expect(":")
        return key

    def at_list_of_objects(self) -> bool:
        if self.peek() and len(self._text) - self._at < 1000:
            self._read_more()
        return bool(re.match(r"\[\s*\{", self._text[self._at : self._at + 1000]))

    def value(self) -> tuple[Any, str, int, int]:
        """The next value, with its text, line and column."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end - self._at > MAX_ROW_CHARACTERS and isinstance(value, float):
                    raise ValueError("an endless number")
                # A number at the end of what was read may go on.
                if len(self._text) - end > 2 or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 12 or error.msg.startswith("Unterminated")
                if cut_off and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    self.fail(TOO_LARGE + ' (a whole table in one object needs saving with orient="records")')
                if not (cut_off and self._read_more()):
                    self._move_to(error.pos)
                    self.fail(_not_json(error))
            except (RecursionError, ValueError) as error:
                self.fail(_beyond_limits(error))
        found = value, self._text[self._at : end], self._line, self._column
        self._move_to(end)
        return found

    def fail(self, problem: str) -> NoReturn:
        raise DataError(
            f"{self.part.place(self._line, self._column)}: {problem}. "
            "The rest of a JSON document cannot be read past such a fault; in JSON Lines it could be skipped."
        ) from None

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        if breaks := self._text.count("\n", self._at, position):
            self._line += breaks
            self._column = position - self._text.rfind("\n", self._at, position)
        else:
            self._column += position - self._at
        self._at = position
