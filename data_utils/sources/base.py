"""`Source`, the one interface to files, Hub data sets and loaders: what the split and the cache need of them."""

import datetime
import decimal
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from data_utils.errors import DataError, summary_of
from data_utils.examples.columns import ColumnMapping
from data_utils.examples.conversation import Example
from data_utils.readers.records import BadRow
from data_utils.readers.streams import unreadable


@dataclass(frozen=True)
class SourceOptions:
    """How sources are read. The first three are what DeepSpeed-Chat gives a loader."""

    output_path: str = ""
    seed: int = 0
    local_rank: int = -1
    columns: ColumnMapping = field(default_factory=ColumnMapping)
    encoding: str | None = None
    outputs: tuple[Path, ...] = ()  # what this command wrote before, which a folder or a glob leaves out
    head_only: bool = False  # a source of files has only the first rows of its first files


class Source(ABC):
    """Rows are read more than once. Making a sample an example is a step apart, so that a pass can skip it."""

    name: str

    @abstractmethod
    def samples(self, held_out: bool) -> Iterable[Any]:
        """The rows of the train split, or of the source's own eval split; a BadRow where one cannot be read."""

    @abstractmethod
    def example(self, sample: Any) -> Example:
        """Raises DataError with what is wrong, but not where."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of all that decides the rows, taken anew on each call."""

    def select(self, held_out: bool, wanted: Iterator[int]) -> Iterator[Any]:
        """The samples whose flags are set."""
        return compress(self.samples(held_out), wanted)

    def place(self, sample: Any, number: int, held_out: bool) -> str:
        """Where a row is, for a message."""
        return f"{self.name}, {'eval ' if held_out else ''}row {number}"

    def notes(self) -> list[str]:
        """How the rows were read, once they have been."""
        return []

    def totals(self) -> int:
        """How many rows were left out as a table's total, once the rows have been read."""
        return 0

    def column_names(self) -> Iterator[list[str]]:
        """The columns of each of its tables that `--data_columns` could map."""
        return iter(())

    def examples(self, held_out: bool) -> Iterator[tuple[Any, Example | BadRow]]:
        """Each sample of a split with its example, or with its place and problem."""
        for number, sample in enumerate(self.samples(held_out), start=1):
            try:
                yield sample, sample if isinstance(sample, BadRow) else self.example(sample)
            except DataError as error:
                yield sample, BadRow(self.place(sample, number, held_out), str(error))


def columns_as_json(columns: Mapping[str, Any]) -> str:
    """A row's other columns, as the cache stores them. Dates become text, and what JSON cannot hold null."""
    try:
        return json.dumps(columns, default=_for_json, skipkeys=True, separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"A row's extra columns cannot be stored ({summary_of(error)}).") from None


def _for_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else None


def file_hash(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def hash_of(description: object) -> str:
    """The SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()
