"""What CSV files and worksheets share: finding the header, making cells into records, and keeping formulas out."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from data_utils.readers.records import BadRow, Fault, Origin, ReadOptions, Rows, Unreadable
from data_utils.readers.streams import Stream
from data_utils.readers.totals import is_total

HEADER_SEARCH_ROWS = 30
_JOINER = "\u2060"
_MARK = "'" + _JOINER
_RETURN = "\u240d"  # the symbol for a carriage return; the character itself would be read back as a line feed
_NEEDS_MARK = re.compile(rf"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|{_MARK}")
_NUMBER = re.compile(r" *[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_ESCAPE = re.compile(f"{_JOINER}([{_JOINER}{_RETURN}])")


class Cells(NamedTuple):
    number: int  # of the row's first line
    values: list[Any]  # text or Unreadable


class Header(NamedTuple):
    known: int  # how many of its names have a use
    number: int
    names: list[str]


def filled(cells: Sequence[Any]) -> int:
    """The count of cells that are not blank."""
    return sum(bool(str(cell).strip()) for cell in cells)


def find_header(first_rows: Sequence[Cells], options: ReadOptions) -> Header | None:
    """The first row that names known columns. Failing any, the first of the usual width. None for an empty table."""
    rows = [Cells(number, [str(cell) for cell in cells]) for number, cells in first_rows]
    found: Header | None = None
    for index, (number, cells) in enumerate(rows):
        if not (known := options.known_columns(cells)):
            continue
        after_gap = index > 0 and rows[index - 1].number < number - 1
        if found is None:
            full_rows_above = sum(filled(above.values) >= max(filled(cells), 2) for above in rows[:index])
            # One known word may be a value, such as the category "question". A value tends to come again.
            leads = options.known_columns(cells[:1]) and all(row.values[0] != cells[0] for row in rows[index + 1 :])
            if not full_rows_above or after_gap or (full_rows_above <= 2 and (known > 1 or leads)):
                found = Header(known, number, cells)
        elif filled(found.names) == 1 < known and (after_gap or rows[index - 1].number == found.number):
            found = Header(known, number, cells)  # the first was a title such as "Conversations"
    widths = Counter(filled(row.values) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    return found or next((Header(0, number, cells) for number, cells in rows if filled(cells) >= usual), None)


def table_rows(stream: Stream, header: Header, rows: Callable[[], Iterable[Cells | BadRow]]) -> Rows:
    """`rows` reads those below the header. Every cell is text, so that 007 and NA survive."""
    origin = stream.origin
    names = [name.strip() for name in header.names]
    while not names[-1]:
        names.pop()
    named = [(index, name) for index, name in enumerate(names) if name]
    repeated = {
        name: Unreadable("is the name of two columns; rename one") for _, name in named if names.count(name) > 1
    }
    if header.number > 1:
        origin.note(f"the header is on {origin.unit} {header.number}; what stands above it is passed over")
    for row in _without_total(rows, origin):
        if isinstance(row, BadRow):
            yield row
            continue
        number, cells = row
        if cells == header.names:
            origin.note("the header comes again further down, and is passed over there")
        elif len(cells) < len(names) or filled(cells[len(names) :]):
            problem = f"the row has {len(cells)} cells and the header {len(names)}"
            advice = " (text with a separator or a line break needs double quotes)" if origin.sheet is None else ""
            yield stream.row(Fault(problem + advice, min(len(cells), len(names)) + 1), number)
        else:
            yield stream.row({name: cells[index] for index, name in named} | repeated, number)


def _without_total(rows: Callable[[], Iterable[Cells | BadRow]], origin: Origin) -> Iterator[Cells | BadRow]:
    last = None
    for row in rows():
        if last is not None:
            yield last
        last = row

    def above(end: int) -> Iterator[list[Any]]:
        yield from (row.values for row in rows() if isinstance(row, Cells) and row.number < end)

    if isinstance(last, Cells) and is_total(last.values, above(last.number)):
        origin.has_total = True
        origin.note(f"1 row is left out: {origin.unit} {last.number} is the total of those above it")
    elif last is not None:
        yield last


def as_text_cell(text: str) -> str:
    """What to write for a cell, so that no spreadsheet runs it as a formula.

    An apostrophe alone could not be undone, since users' own cells may start with one. So an invisible word joiner
    follows it. Each cell has its own mark, which therefore outlives copying, splitting and joining the file.
    """
    if not _NEEDS_MARK.match(text) or _NUMBER.fullmatch(text):
        return text
    return _MARK + text.replace(_JOINER, 2 * _JOINER).replace("\r", _JOINER + _RETURN)


def original_text(cell: str) -> str:
    """Undoes `as_text_cell`, and changes no other cell."""
    if not cell.startswith(_MARK):
        return cell
    text = _ESCAPE.sub(lambda found: "\r" if found[1] == _RETURN else _JOINER, cell.removeprefix(_MARK))
    return text if as_text_cell(text) == cell else cell
