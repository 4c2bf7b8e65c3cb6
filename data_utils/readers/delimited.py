"""CSV and TSV files, through the standard library's `csv`, and plain lines of text."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import islice, starmap
from typing import Any

from data_utils.errors import DataError, quoted
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Fault, Rows
from data_utils.readers.streams import BLANK, Stream, filled_lines, format_suffix, undecoded
from data_utils.readers.tables import HEADER_SEARCH_ROWS, Cells, Header, filled, find_header, original_text, table_rows

Dialect = dict[str, Any]  # the arguments of `csv.reader`
_NO_SEPARATOR = "\ud800"  # cannot come out of a decoder
_ROWS_OF_A_HEAD = 200


class PlainReader:
    """A `.txt` file: each line is a row with the one column `text`."""

    def rows(self, stream: Stream) -> Rows:
        """Blank lines are no rows."""
        encoding = stream.encoding
        for number, line in filled_lines(stream.lines()):
            row = line if isinstance(line, Fault) else undecoded(line, encoding) or {"text": line.removesuffix("\n")}
            yield stream.row(row, number)


class _SwallowedLines(BadRow):
    """A fault in the quoting that may have taken other rows with it."""


class DelimitedReader:
    """The header shows which separator the file uses."""

    def __init__(self, stream: Stream) -> None:
        headers: dict[str, Header] = {}
        for separator in "\t,;|" if format_suffix(stream.origin.path) == ".tsv" else ",;\t|":
            tried = _cells(stream, {"delimiter": separator, "skipinitialspace": True})
            first_rows = [row for row in islice(tried, HEADER_SEARCH_ROWS) if isinstance(row, Cells)]
            if header := find_header(first_rows, stream.origin.options):
                headers[separator] = header
        separator = max(headers, key=lambda each: _merit(headers[each]), default=",")
        self._header = headers.get(separator)
        self._dialect = _dialect(stream, self._header, separator) if self._header else {}

    def looks_like_a_table(self) -> bool:
        """For a `.txt` file, whose prose may hold commas and words such as "input"."""
        if (header := self._header) is None:
            return False
        only_names = header.number == 1 and header.known == len(header.names)
        return header.known > 1 and (self._dialect["delimiter"] == "\t" or only_names)

    def rows(self, stream: Stream) -> Rows:
        if self._header is not None:
            cells = partial(_cells, stream, self._dialect, below=self._header.number)
            for row in table_rows(stream, self._header, cells):
                if isinstance(row, _SwallowedLines):
                    raise DataError(f"{row}. Fix the quote: it hides where rows end, so it cannot be skipped.")
                yield row


def _merit(header: Header) -> tuple[int, ...]:
    width = filled(header.names)
    return (width > 1, -header.number, header.known) if header.known else (-1, width)


def _dialect(stream: Stream, header: Header, separator: str) -> Dialect:
    # The commas of a single column need no quotes.
    dialect: Dialect = {"delimiter": separator if len(header.names) > 1 else _NO_SEPARATOR}
    first_two = list(islice(_cells(stream, dialect, below=header.number - 1), 2))
    dialect |= {"strict": True, "skipinitialspace": all(map(_is_spaced, first_two))}
    if dialect["delimiter"] != "\t":
        return dialect
    # Many TSV files have no quoting at all, and a quote in them is only text.
    literal = dialect | {"quoting": csv.QUOTE_NONE}
    lines = _fitting_rows(stream, literal, header)
    rows = lines and _fitting_rows(stream, dialect, header)
    if rows and lines != rows:
        stream.need_whole()
        raise DataError(
            f"{stream.origin.path} has {rows} rows if its quotes enclose cells, and {lines} if they are text. "
            "Save it as CSV or JSON Lines."
        )
    if lines and not rows:
        stream.origin.note("it has no quoting, so its quotes are read as text")
        return literal
    return dialect


def _is_spaced(row: Cells | BadRow) -> bool:
    return isinstance(row, Cells) and len(row.values) > 1 and all(cell.startswith(" ") for cell in row.values[1:])


def _fitting_rows(stream: Stream, dialect: Dialect, header: Header) -> int:
    """The count of rows, if all have the header's width; else 0."""
    count = 0
    limit = _ROWS_OF_A_HEAD if stream.origin.options.head_only else None
    for row in islice(_cells(stream, dialect, below=header.number), limit):
        if isinstance(row, BadRow) or len(row.values) != len(header.names):
            return 0
        count += 1
    return count


def _cells(stream: Stream, dialect: Dialect, below: int = 0) -> Iterator[Cells | BadRow]:
    """The rows that are not empty, from the line after `below`."""
    encoding = stream.encoding
    place = stream.origin.place
    first = last = size = 0  # the lines and the characters of the row that is being read

    def counted(number: int, line: str | Fault) -> str:
        nonlocal first, last, size
        first = first or number
        last = number
        if isinstance(line, Fault) or size + len(line) > MAX_ROW_CHARACTERS:
            raise csv.Error("limit")
        size += len(line)
        return line

    # Unlike a generator, `starmap` goes on after an error.
    reader = csv.reader(starmap(counted, islice(stream.lines(), below, None)), **dialect)
    while True:
        first = size = 0
        limit = csv.field_size_limit(MAX_ROW_CHARACTERS)  # it is the whole process's, so it is put back at once
        try:
            cells: list[str] | csv.Error | None = next(reader, None)
        except csv.Error as error:
            cells = error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if isinstance(cells, csv.Error) and last > first:
            yield _SwallowedLines(place(first), f"{_explained(cells)} (it runs to line {last})")
        elif isinstance(cells, csv.Error):
            yield BadRow(place(first), _explained(cells))
        elif fault := undecoded(joined := "".join(cells), encoding):
            column = next(at for at, cell in enumerate(cells, start=1) if undecoded(cell, encoding))
            yield BadRow(place(first + fault.lines_down, column), fault.problem)
        elif joined.strip(BLANK):
            yield Cells(first, list(map(original_text, cells)))


def _explained(error: csv.Error) -> str:
    if "limit" in str(error):
        return f"{TOO_LARGE}, or a quote in it is never closed"
    if "end of data" in str(error):
        return "a quote is never closed"
    if "expected after" in str(error):
        return 'a quoted cell goes on after its closing quote (a quote inside one is written "")'
    return f"not valid CSV: {quoted(error)}"
