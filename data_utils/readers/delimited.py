"""CSV and TSV files. The header shows which separator they use."""

import csv
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from data_utils.errors import quoted
from data_utils.readers.compression import format_suffix
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Record
from data_utils.readers.tables import HEADER_SEARCH_ROWS, Cells, Header, filled, find_header, table_records
from data_utils.readers.text_files import BLANK, TextPart

Dialect = dict[str, Any]
_NO_SEPARATOR = "\ud800"  # cannot come out of a decoder


class DelimitedFile(TextPart):
    def __iter__(self) -> Iterator[Record | BadRow]:
        if self._layout is not None:
            header, dialect = self._layout
            yield from table_records(self, header, self._rows(dialect, below=header.number))

    @property
    def header(self) -> Header | None:
        return None if self._layout is None else self._layout[0]

    @cached_property
    def _layout(self) -> tuple[Header, Dialect] | None:
        found = []
        for separator in "\t,;|" if format_suffix(self.path) == ".tsv" else ",;\t|":
            rows = self._rows({"delimiter": separator, "skipinitialspace": True, "strict": False})
            first_rows = [row for row in islice(rows, HEADER_SEARCH_ROWS) if not isinstance(row, BadRow)]
            if header := find_header(self, first_rows):
                found.append((header, separator))
        if not found:
            return None
        header, separator = max(found, key=lambda each: (each[0].known, filled(each[0].names)))
        if len(header.names) == 1:
            separator = _NO_SEPARATOR  # so its commas need no quotes
        dialect: Dialect = {"delimiter": separator, "strict": True}
        first_two = list(islice(self._rows(dialect | {"strict": False}, below=header.number - 1), 2))
        if all(not isinstance(row, BadRow) and _spaced(row[1]) for row in first_two):
            dialect["skipinitialspace"] = True
        if separator == "\t" and not self._fits(dialect, header):
            # Many TSV files have no quoting at all, and a quote in them is only text.
            literal = dialect | {"quoting": csv.QUOTE_NONE}
            if self._fits(literal, header):
                self.note("it has no quoting, so its quotes are read as text")
                dialect = literal
        return header, dialect

    def _fits(self, dialect: Dialect, header: Header) -> bool:
        rows = self._rows(dialect, below=header.number)
        return all(not isinstance(row, BadRow) and len(row[1]) == len(header.names) for row in rows)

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
                span = f" (it runs to line {lines.last})" if lines.last > lines.first else ""
                yield BadRow(self.place(lines.first), _explained(error) + span)
                continue
            if cells is None:
                return
            if any(cell.strip(BLANK) for cell in cells):
                undecoded = (self.undecoded(cell, lines.first, index) for index, cell in enumerate(cells, start=1))
                yield next(filter(None, undecoded), None) or (lines.first, cells)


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
