"""CSV and TSV files. The header shows which separator they use."""

import csv
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from data_utils.errors import DataError, quoted
from data_utils.readers.formulas import original_text
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Record
from data_utils.readers.streams import format_suffix
from data_utils.readers.tables import HEADER_SEARCH_ROWS, Cells, Header, filled, find_header, table_records
from data_utils.readers.text_files import BLANK, TextPart

Dialect = dict[str, Any]
_NO_SEPARATOR = "\ud800"  # cannot come out of a decoder


class _SwallowedLines(BadRow):
    """A fault in the quoting that may have taken other rows with it."""


class DelimitedFile(TextPart):
    def __iter__(self) -> Iterator[Record | BadRow]:
        if self._layout is not None:
            header, dialect = self._layout
            for row in table_records(self, header, self._rows(dialect, below=header.number)):
                if isinstance(row, _SwallowedLines):
                    raise DataError(f"{row}. Fix the quote: it hides where rows end, so it cannot be skipped.")
                yield row

    def looks_like_a_table(self) -> bool:
        """For a `.txt` file, whose prose may hold commas and words such as "input"."""
        if self._layout is None:
            return False
        header, dialect = self._layout
        only_names = header.number == 1 and header.known == len(header.names)
        return header.known > 1 and (dialect["delimiter"] == "\t" or only_names)

    @cached_property
    def _layout(self) -> tuple[Header, Dialect] | None:
        found = []
        for separator in "\t,;|" if format_suffix(self.path) == ".tsv" else ",;\t|":
            tried = self._rows({"delimiter": separator, "skipinitialspace": True, "strict": False})
            first_rows = [row for row in islice(tried, HEADER_SEARCH_ROWS) if not isinstance(row, BadRow)]
            if header := find_header(self, first_rows):
                found.append((header, separator))
        if not found:
            return None
        header, separator = max(found, key=lambda each: _merit(each[0]))
        if len(header.names) == 1:
            separator = _NO_SEPARATOR  # so its commas need no quotes
        dialect: Dialect = {"delimiter": separator, "strict": True}
        first_two = list(islice(self._rows(dialect | {"strict": False}, below=header.number - 1), 2))
        if all(not isinstance(row, BadRow) and _spaced(row[1]) for row in first_two):
            dialect["skipinitialspace"] = True
        if separator == "\t":
            # Many TSV files have no quoting at all, and a quote in them is only text.
            literal = dialect | {"quoting": csv.QUOTE_NONE}
            lines, rows = (self._fitting_rows(each, header) for each in (literal, dialect))
            if lines and rows and lines != rows:
                raise DataError(
                    f"{self.path} has {rows} rows if its quotes enclose cells, and {lines} if they are text. "
                    "Save it as CSV or JSON Lines."
                )
            if lines and not rows:
                self.note("it has no quoting, so its quotes are read as text")
                dialect = literal
        return header, dialect

    def _fitting_rows(self, dialect: Dialect, header: Header) -> int:
        """The count of rows, if all have the header's width; else 0."""
        count = 0
        for row in self._rows(dialect, below=header.number):
            if isinstance(row, BadRow) or len(row[1]) != len(header.names):
                return 0
            count += 1
        return count

    def _rows(self, dialect: Dialect, below: int = 0) -> Iterator[Cells | BadRow]:
        """The rows that are not empty, from the line after `below`."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        lines = _RowLines(islice(self.lines(), below, None))
        reader = csv.reader(lines, **dialect)
        while True:
            lines.start_row()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if lines.last > lines.first:
                    yield _SwallowedLines(
                        self.place(lines.first), f"{_explained(error)} (it runs to line {lines.last})"
                    )
                else:
                    yield BadRow(self.place(lines.first), _explained(error))
                continue
            if cells is None:
                return
            if any(cell.strip(BLANK) for cell in cells):
                undecoded = (self.undecoded(cell, lines.first, index) for index, cell in enumerate(cells, start=1))
                yield next(filter(None, undecoded), None) or (lines.first, list(map(original_text, cells)))


class _RowLines:
    """Feeds the csv module, and keeps track of the lines and the size of the row that it is reading."""

    def __init__(self, lines: Iterator[tuple[int, str | BadRow]]) -> None:
        self._lines = lines
        self.first = self.last = self._size = 0

    def start_row(self) -> None:
        self.first = self._size = 0

    def __iter__(self) -> "_RowLines":
        return self

    def __next__(self) -> str:
        self.last, line = next(self._lines)
        self.first = self.first or self.last
        if isinstance(line, BadRow) or (size := self._size + len(line)) > MAX_ROW_CHARACTERS:
            raise csv.Error("limit")
        self._size = size
        return line


def _merit(header: Header) -> tuple[int, ...]:
    width = filled(header.names)
    return (width > 1, -header.number, header.known) if header.known else (-1, width)


def _spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _explained(error: csv.Error) -> str:
    if "limit" in str(error):
        return f"{TOO_LARGE}, or a quote in it is never closed"
    if "end of data" in str(error):
        return "a quote is never closed"
    if "expected after" in str(error):
        return 'a quoted cell goes on after its closing quote (a quote inside one is written "")'
    return f"not valid CSV: {quoted(error)}"
