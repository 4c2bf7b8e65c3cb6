"""Excel workbooks. A cell is read as the text that Excel shows."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import openpyxl

from data_utils.errors import DataError, quoted, summary_of
from data_utils.readers.records import MAX_ROW_BYTES, TOO_LARGE, Rows, Unreadable
from data_utils.readers.streams import Stream
from data_utils.readers.tables import HEADER_SEARCH_ROWS, Cells, Header, filled, find_header, original_text, table_rows

_PLAIN_NUMBER_FORMAT = re.compile(r'"?([$€£¥]?)"?(#,##)?(0+)(?:\.(0+))?(%?)(?:_.)?(?:;.*)?')


class SheetReader(NamedTuple):
    """One table of a workbook."""

    title: str
    header: Header

    def rows(self, stream: Stream) -> Rows:
        with _open_workbook(stream) as book:
            cells = partial(book.cells, self.title, self.header.number + 1, len(self.header.names))
            yield from table_rows(stream, self.header, cells)


def find_tables(stream: Stream) -> list[SheetReader]:
    """The visible sheets that have a known header. Failing any, the first with rows, whose columns are then named."""
    with _open_workbook(stream, is_checked=False) as book:
        visible = {sheet.title: sheet.sheet_state == "visible" for sheet in book.values.worksheets}
        sheets = [
            SheetReader(title, header)
            for title in visible
            if (header := find_header(list(islice(book.cells(title), HEADER_SEARCH_ROWS)), stream.origin.options))
        ]
    tables = [sheet for sheet in sheets if visible[sheet.title]]
    # Beside a real table, one known word is a heading such as "Instruction".
    least = 2 if any(sheet.header.known > 1 for sheet in tables) else 1
    taken = [sheet for sheet in tables if sheet.header.known >= least] or tables[:1]
    for sheet in sheets:
        if sheet not in taken:
            stream.origin.note(f"the sheet {sheet.title} is hidden or has too few known columns, and is passed over")
    return taken


class _Workbook(NamedTuple):
    """openpyxl gives either the formulas or their saved values, and only both show that a value is missing."""

    values: openpyxl.Workbook
    formulas: openpyxl.Workbook

    def cells(self, title: str, first: int = 1, width: int = 0) -> Iterator[Cells]:
        sheets = [book[title] for book in self]
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers store a wrong size, which would hide rows
        rows = zip(*(sheet.iter_rows(min_row=first) for sheet in sheets), strict=True)
        for number, row in enumerate(rows, start=first):
            cells = [_shown(cell, written.data_type == "f") for cell, written in zip(*row, strict=True)]
            if filled(cells):
                yield Cells(number, cells + [""] * (width - len(cells)))


@contextmanager
def _open_workbook(stream: Stream, is_checked: bool = True) -> Iterator[_Workbook]:
    with stream.seekable() as file:
        try:
            if not is_checked:
                _refuse_huge_cells(stream.origin.path, file)
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not keep
                values = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
                formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)
            with closing(values), closing(formulas):
                yield _Workbook(values, formulas)
        except DataError:
            raise
        except Exception as error:  # a damaged file surfaces as whatever its parser trips over
            raise DataError(
                f"{stream.origin.path} is a zip file, but no workbook that can be read ({summary_of(error)}). "
                "Save it as .xlsx or CSV, or unpack it."
            ) from None


def _refuse_huge_cells(path: Path, file: IO[bytes]) -> None:
    """Before openpyxl, whose parser holds each text whole. Such a text is a long stretch without a tag."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.file_size > MAX_ROW_BYTES and member.filename.endswith(".xml"):
                with archive.open(member) as xml:
                    stretch = 0
                    while chunk := xml.read(2**20):
                        stretch = len(chunk) - chunk.rfind(b"<") if b"<" in chunk else stretch + len(chunk)
                        if stretch > MAX_ROW_BYTES:
                            raise DataError(f"{path} has a cell for which {TOO_LARGE}. Remove that cell.")


def _shown(cell: Any, is_formula: bool) -> str | Unreadable:
    value = cell.value
    if cell.data_type == "e":
        return Unreadable(f"holds the error {quoted(value)} in cell {cell.coordinate}")
    if value is None and is_formula and cell.data_type == "n":
        return Unreadable(
            f"holds a formula without a saved value in cell {cell.coordinate}; save it as text or from Excel"
        )
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _formatted(value, cell.number_format)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return original_text(str(value).replace("_x000D_", "\r").replace("\r\n", "\n"))


def _formatted(value: float, number_format: str) -> str:
    number = Decimal(str(value) if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    if not (parts := _PLAIN_NUMBER_FORMAT.fullmatch(number_format)):
        return f"{number:f}"
    currency, thousands, zeros, decimals, percent = parts.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        text = format(abs(number).scaleb(2 if percent else 0), f"{',' if thousands else ''}.{len(decimals)}f")
    whole, point, fraction = text.partition(".")
    return f"{'-' if number < 0 else ''}{currency}{whole.zfill(len(zeros))}{point}{fraction}{percent}"
