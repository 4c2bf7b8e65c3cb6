"""What every reader yields, and the limits on a row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.errors import DataError, safe_line

MAX_ROW_CHARACTERS = 8_000_000
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS + 4  # more than this is too many characters, whichever they are
MAX_NESTING = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested too deeply, over the limit of {MAX_NESTING} levels"


class BadRow(NamedTuple):
    """Yielded and not raised, so that reading can go on past it."""

    place: str
    problem: str

    def __str__(self) -> str:
        return safe_line(f"{self.place}: {self.problem}")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a cell. It makes a bad row only if its column is needed."""

    problem: str


class Record(dict[str, Any]):
    """A row that remembers where it was read."""

    __slots__ = ("column", "number", "part")
    part: "Part"
    number: int
    column: int  # where it starts, for rows that share a line

    @property
    def place(self) -> str:
        return self.part.place(self.number, self.column if self.column > 1 else None)


@dataclass(frozen=True)
class ReadOptions:
    known_columns: Callable[[Sequence[str]], int]  # how many of these names have a use; it finds a table's header
    encoding: str | None = None  # of text files that are not Unicode


@dataclass(eq=False)
class Part:
    """One file, or one sheet of a workbook. It is read anew on every pass, so no process holds its rows."""

    path: Path
    options: ReadOptions
    sheet: str | None = None
    unit: str = "line"
    notes: dict[str, None] = field(default_factory=dict)  # what was guessed or passed over; an ordered set

    def __iter__(self) -> Iterator[Record | BadRow]:
        raise NotImplementedError

    def select(self, wanted: Iterator[int]) -> Iterator[Record | BadRow]:
        """Takes one flag from `wanted` for each of its rows, and no more."""
        return compress(self, wanted)

    def place(self, number: int, column: object = None) -> str:
        sheet = "" if self.sheet is None else f", sheet {self.sheet}"
        return f"{self.path}{sheet}, {self.unit} {number}" + ("" if column is None else f", column {column}")

    def record(self, values: Any, number: int, column: int = 1) -> Record:
        record = Record(values)
        record.part, record.number, record.column = self, number, column
        return record

    def note(self, text: str) -> None:
        self.notes[safe_line(text)] = None


def nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def refusal(bad_row: str, about_columns: bool) -> DataError:
    stop = "" if bad_row.endswith("?") else "."
    return DataError(f"{bad_row}{stop}" + ("" if about_columns else " Fix that row, or pass --skip_bad_rows."))


def undecoded_position(text: str) -> int | None:
    """Where text that was read with `surrogateescape` has its first byte that could not be decoded."""
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
