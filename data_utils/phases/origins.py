"""Where each row of a phase's cache was read, and a hash of what it says."""

import hashlib
import unicodedata
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_utils.examples.conversation import Example
from data_utils.phases import cache
from data_utils.phases.splits import Phase
from data_utils.readers.records import Record
from data_utils.sources.base import Source
from data_utils.sources.local import FileSource

_COLUMNS = {"table": "i", "row": "q", "column": "q", "position": "q", "content": "Q"}


class RowOrigin(NamedTuple):
    """A record's place, named and counted as in a message about a bad row."""

    source: str  # a file's path, or the name of a Hub set or a class
    sheet: str | None
    unit: str  # "line", "row" or "eval row"
    row: int  # from 1
    column: int | None  # where it starts, for records that share a line
    position: int  # from 0, among the records of its source's split


class Table(NamedTuple):
    """A file, a sheet or a split. A cache follows the content, so it holds numbers in place of names."""

    source: int
    file: int | None
    sheet: str | None
    unit: str

    def named(self, sources: Sequence[Source]) -> tuple[str, str | None, str]:
        """The first three fields of a `RowOrigin`."""
        source = sources[self.source]
        if isinstance(source, FileSource) and self.file is not None:
            return str(source.files[self.file].path), self.sheet, self.unit
        return source.name, self.sheet, self.unit


class OriginWriter:
    """Collects 36 bytes for each row of both sides."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.tables: dict[Table, int] = {}
        self._files = [
            {file.path: number for number, file in enumerate(source.files)} if isinstance(source, FileSource) else {}
            for source in sources
        ]
        self._sides: dict[str, dict[str, array[int]]] = {
            side: {name: array(kind) for name, kind in _COLUMNS.items()} for side in cache.SIDES
        }

    def locate(self, source: int, sample: Any, position: int, held_out: bool) -> tuple[int, ...]:
        """What `add` takes of a sample."""
        table = Table(source, None, None, "eval row" if held_out else "row")
        if not isinstance(sample, Record):
            return self.tables.setdefault(table, len(self.tables)), position + 1, 0, position
        if (file := self._files[source].get(sample.part.path)) is not None:
            table = Table(source, file, sample.part.sheet, sample.part.unit)
        return self.tables.setdefault(table, len(self.tables)), sample.number, sample.column or 0, position

    def add(self, side: str, located: tuple[int, ...], content: int) -> None:
        for column, value in zip(self._sides[side].values(), (*located, content), strict=True):
            column.append(value)

    def write(self, folder: Path) -> None:
        for side, columns in self._sides.items():
            cache.write_columns(folder, f"{side}_origins", {name: np.asarray(each) for name, each in columns.items()})


def read_origins(folder: Path, side: str) -> dict[str, Any]:
    """By name, a memory-mapped array with a number for each stored row."""
    return cache.read_columns(folder, f"{side}_origins")


def content_hash(example: Example, phase: Phase) -> int:
    """Of what the phase learns from a row, whatever its format, case and spacing."""
    turns = [*example.subject, example.chosen, example.rejected if phase is Phase.REWARD else None]
    text = "\0".join(f"{turn.role} {turn.text} " for turn in turns if turn)
    label = example.label if phase is Phase.REWARD and not example.rejected else None
    words = unicodedata.normalize("NFKC", f"{label} {text}").casefold().split()
    return int.from_bytes(hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=8).digest())
