"""What CSV files and worksheets share: finding the header, and making rows of cells into records."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from data_utils.errors import DataError, quoted
from data_utils.readers.records import BadRow, Part, Record

HEADER_SEARCH_ROWS = 30
Cells = tuple[int, list[str]]  # with the number of their first line


class Header(NamedTuple):
    known: int  # how many of its names have a use
    number: int
    names: list[str]


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(part: Part, first_rows: Sequence[Cells]) -> Header | None:
    """The row with the most known names. Failing any, the first of the usual width. None for an empty table."""
    candidates, widest_above = [], 0
    for number, cells in first_rows:
        known = part.options.known_columns(cells)
        # One known word may be a value, such as the category "question", unless only titles stand above it.
        if known > 1 or (known and widest_above < max(filled(cells), 2)):
            candidates.append(Header(known, number, cells))
        widest_above = max(widest_above, filled(cells))
    if candidates:
        return max(candidates, key=lambda header: header.known)
    widths = Counter(filled(cells) for _, cells in first_rows)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    return next((Header(0, number, cells) for number, cells in first_rows if filled(cells) >= usual), None)


def table_records(part: Part, header: Header, rows: Iterable[Cells | BadRow]) -> Iterator[Record | BadRow]:
    """`rows` are those below the header."""
    names = [name.strip() for name in header.names]
    while not names[-1]:
        names.pop()
    named = [(index, name) for index, name in enumerate(names) if name]
    if repeated := [name for name, count in Counter(name for _, name in named).items() if count > 1]:
        raise DataError(f"{part.place(header.number)}: two columns are named {quoted(repeated[0])}. Rename one.")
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
            yield part.record({name: _value(cells[index]) for index, name in named}, number)


def _value(cell: str) -> Any:
    """Every cell is text, so that 007 and NA survive. A list of messages can only be in a cell as JSON."""
    if cell.startswith("[") and ('"role"' in cell or '"from"' in cell):
        try:
            messages = json.loads(cell)
        except (ValueError, RecursionError):
            return cell
        if all(isinstance(each, dict) and {"content", "value"} & each.keys() for each in messages):
            return messages
    return cell
