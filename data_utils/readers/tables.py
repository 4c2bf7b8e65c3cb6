"""What CSV files and worksheets share: finding the header, and making rows of cells into records."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from data_utils.readers.records import BadRow, Part, Record, Unreadable

HEADER_SEARCH_ROWS = 30
Cells = tuple[int, list[Any]]  # text or Unreadable, with the number of their first line


class Header(NamedTuple):
    known: int  # how many of its names have a use
    number: int
    names: list[str]


def filled(cells: Sequence[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def find_header(part: Part, first_rows: Sequence[Cells]) -> Header | None:
    """The first row that names known columns. Failing any, the first of the usual width. None for an empty table."""
    rows = [(number, [str(cell) for cell in cells]) for number, cells in first_rows]
    found: Header | None = None
    for index, (number, cells) in enumerate(rows):
        if not (known := part.options.known_columns(cells)):
            continue
        after_gap = index > 0 and rows[index - 1][0] < number - 1
        if found is None:
            full_rows_above = sum(filled(above) >= max(filled(cells), 2) for _, above in rows[:index])
            # One known word may be a value, such as the category "question". A value tends to come again.
            leads = part.options.known_columns(cells[:1]) and all(row[0] != cells[0] for _, row in rows[index + 1 :])
            if not full_rows_above or after_gap or (full_rows_above <= 2 and (known > 1 or leads)):
                found = Header(known, number, cells)
        elif filled(found.names) == 1 < known and (after_gap or rows[index - 1][0] == found.number):
            found = Header(known, number, cells)  # the first was a title such as "Conversations"
    widths = Counter(filled(cells) for _, cells in rows)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    return found or next((Header(0, number, cells) for number, cells in rows if filled(cells) >= usual), None)


def table_records(part: Part, header: Header, rows: Iterable[Cells | BadRow]) -> Iterator[Record | BadRow]:
    """`rows` are those below the header. Every cell is text, so that 007 and NA survive."""
    names = [name.strip() for name in header.names]
    while not names[-1]:
        names.pop()
    named = [(index, name) for index, name in enumerate(names) if name]
    repeated = {
        name: Unreadable("is the name of two columns; rename one") for _, name in named if names.count(name) > 1
    }
    if header.number > 1:
        part.note(f"the header is on {part.unit} {header.number}; what stands above it is passed over")
    for row in rows:
        if isinstance(row, BadRow):
            yield row
            continue
        number, cells = row
        if cells == header.names:
            part.note("the header comes again further down, and is passed over there")
        elif len(cells) < len(names) or filled(cells[len(names) :]):
            problem = f"the row has {len(cells)} cells and the header {len(names)}"
            advice = " (text with a separator or a line break needs double quotes)" if part.sheet is None else ""
            yield BadRow(part.place(number, min(len(cells), len(names)) + 1), problem + advice)
        else:
            yield part.record({name: cells[index] for index, name in named} | repeated, number)
