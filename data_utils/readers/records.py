"""What every reader yields, and the limits on a row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.errors import DataError, safe_line

MAX_ROW_CHARACTERS = 8_000_000
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS + 4  # more than this is too many characters, whichever they are
MAX_NESTING = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested too deeply, over the limit of {MAX_NESTING} levels"


@dataclass(frozen=True)
class ReadOptions:
    known_columns: Callable[[Sequence[str]], int] = len  # how many of these names have a use; it finds the header
    encoding: str | None = None  # of text files that are not Unicode
    is_mapped: Callable[[Sequence[str]], bool] | None = None  # whether the user has said how to read these columns
    head_only: bool = False  # for a quick look at the first rows: what would take long raises BeyondHeadError


class BeyondHeadError(Exception):
    """The head of a file does not tell what was asked. That is no fault of the file's."""


@dataclass(eq=False)
class Origin:
    """The file, or the sheet of a workbook, that rows come from."""

    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)
    sheet: str | None = None
    unit: str = "line"  # what its rows are counted in
    encoding: str | None = None  # known once it has been read as text
    notes: dict[str, None] = field(default_factory=dict)  # what was guessed or passed over; an ordered set
    has_total: bool = False  # its last row was left out, as the total of the others

    def place(self, number: int, column: int | None = None) -> str:
        """A line or a row, as messages name it."""
        sheet = "" if self.sheet is None else f", sheet {self.sheet}"
        return f"{self.path}{sheet}, {self.unit} {number}" + ("" if column is None else f", column {column}")

    def record(self, values: Mapping[str, Any], number: int, column: int | None = None) -> "Record":
        """A row with its place in here."""
        record = Record(values)
        record.part = self
        record.number = number
        record.column = column
        return record

    def note(self, text: str) -> None:
        self.notes[safe_line(text)] = None


class Record(dict[str, Any]):
    """A row that remembers where it was read."""

    __slots__ = ("column", "number", "part")
    part: Origin
    number: int
    column: int | None  # where it starts, for rows that share a line

    @property
    def place(self) -> str:
        return self.part.place(self.number, self.column)


class Struct(dict[str, Any]):
    """An object from Arrow, which has a null for every key that only other objects of its column have."""

    __slots__ = ()


class BadRow(NamedTuple):
    """Yielded and not raised, so that reading can go on past it."""

    place: str
    problem: str

    def __str__(self) -> str:
        return safe_line(f"{self.place}: {self.problem}")


class Fault(NamedTuple):
    """What is wrong with a row whose place is not known yet."""

    problem: str
    column: int | None = None
    lines_down: int = 0  # from the row's first line


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a cell. It makes a bad row only if its column is needed."""

    problem: str


Rows = Iterator[Record | BadRow]


def refusal(bad_row: str, about_columns: bool) -> DataError:
    """The error that a bad row ends a run with. Skipping it is no advice if the columns are at fault."""
    stop = "" if bad_row.endswith("?") else "."
    return DataError(f"{bad_row}{stop}" + ("" if about_columns else " Fix that row, or pass --skip_bad_rows."))


def nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
