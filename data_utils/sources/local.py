"""Sources whose rows have named columns, and the one that reads them from a file, a folder or a glob."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

from data_utils.errors import DataError, listed, printable, quoted
from data_utils.examples.cells import plain
from data_utils.examples.columns import ColumnMapping
from data_utils.examples.conversation import Example
from data_utils.examples.shape import Shape
from data_utils.readers.files import FoundFile, Part, Splits, open_splits
from data_utils.readers.records import ReadOptions, Record
from data_utils.sources.base import Source, SourceOptions, hash_of

Names = tuple[str, ...]
_REMEMBERED_SHAPES = 1000
_ROWS_THAT_SHOW_THE_COLUMNS = 1000
_PARTS_OF_A_HEAD = 4
ROWS_OF_A_HEAD = 100


class TabularSource(Source):
    """Its columns are recognised by their names, or mapped by `--data_columns`."""

    def __init__(self, name: str, columns: ColumnMapping, is_fully_mapped: bool = False) -> None:
        self.name = name
        self.columns = columns
        self._is_fully_mapped = is_fully_mapped  # no other column may join in by having a usual name
        self._shapes: dict[tuple[Names, Names], Shape] = {}
        self._settled: dict[tuple[Names, Part | None], Shape] = {}

    def shape(self, sample: Mapping[str, Any]) -> Shape:
        """How rows with this one's columns are read."""
        names = tuple(sample)
        table_names = self._table_names(sample)
        key = (names, table_names)
        if (shape := self._shapes.get(key)) is None:
            columns = self.columns
            roles = columns.mapped(names) if self._is_fully_mapped else columns.assign(names, table_names or names)
            shape = Shape(names, roles, None if self._is_fully_mapped else columns, for_model=True)
            if len(self._shapes) < _REMEMBERED_SHAPES:
                self._shapes[key] = shape
        return self._with_label_settled(shape, getattr(sample, "part", None)) if shape.guesses_label else shape

    def _with_label_settled(self, shape: Shape, part: Part | None) -> Shape:
        key = (tuple(shape.names), part)
        if key not in self._settled:
            rows: Iterable[Any] = self.samples(held_out=False) if part is None else part
            first = islice(rows, _ROWS_THAT_SHOW_THE_COLUMNS)
            self._settled[key] = shape.with_label_settled(row for row in first if isinstance(row, Mapping))
        return self._settled[key]

    def _shapes_in_use(self) -> list[Shape]:
        return [*(shape for shape in self._shapes.values() if not shape.guesses_label), *self._settled.values()]

    def _table_names(self, sample: Mapping[str, Any]) -> Names:
        """The columns of the sample's table, where its rows may differ in theirs."""
        return ()


class FileSource(TabularSource):
    """No file is parsed until its rows are asked for, so a cache hit costs only the hashing."""

    def __init__(self, name: str, files: Sequence[FoundFile], others: Sequence[str], options: SourceOptions) -> None:
        super().__init__(name, options.columns)
        self.files = files
        self._others = others
        self._encoding = options.encoding
        columns = options.columns
        self.read_options = ReadOptions(columns.known_columns, options.encoding, columns.settles, options.head_only)
        self._first_shapes: dict[Part, Shape] = {}
        self._names: dict[Part, Names] = {}

    @cached_property
    def splits(self) -> Splits:
        return open_splits(self.files, self.read_options)

    def samples(self, held_out: bool) -> Iterator[Any]:
        parts = self.splits.held_out if held_out else self.splits.train
        if self.read_options.head_only:
            return chain.from_iterable(islice(part, ROWS_OF_A_HEAD) for part in parts[:_PARTS_OF_A_HEAD])
        return chain.from_iterable(parts)

    def select(self, held_out: bool, wanted: Iterator[int]) -> Iterator[Any]:
        parts = self.splits.held_out if held_out else self.splits.train
        return chain.from_iterable(part.select(wanted) for part in parts)

    def example(self, sample: Any) -> Example:
        """Rows may leave out optional columns, but a row of another kind than the file's first is a mistake."""
        shape = self.shape(sample)
        part = getattr(sample, "part", None)
        first = self._first_shapes.get(part, shape) if part else shape
        if first is not shape and plain(shape.main.name) != plain(first.main.name):
            raise DataError(
                f"the rows above are read by their {quoted(first.main.name)}, but this one has {listed(sample)}"
            )
        example = shape.example(sample)
        if part:
            self._first_shapes[part] = first
        return example

    def place(self, sample: Any, number: int, held_out: bool) -> str:
        return sample.place

    def fingerprint(self) -> str:
        files = [file.identity(self._encoding) for file in self.files]
        return hash_of([files, str(self.columns), self._encoding])

    def column_names(self) -> Iterator[list[str]]:
        return (list(names) for names in map(self.names_in, self.splits.train) if names)

    def _table_names(self, sample: Any) -> Names:
        if not (self.columns.paths and isinstance(sample, Record) and isinstance(sample.part, Part)):
            return ()
        if sample.part not in self._names and self.columns.applies_to(tuple(sample)):
            self._names[sample.part] = tuple(sample)  # the first row fits, which spares a look ahead
        return self.names_in(sample.part)

    def names_in(self, part: Part) -> Names:
        """The columns that its first rows have between them."""
        if part not in self._names:
            rows = (row for row in islice(part, _ROWS_THAT_SHOW_THE_COLUMNS) if isinstance(row, Record))
            self._names[part] = tuple(dict.fromkeys(chain.from_iterable(rows)))
        return self._names[part]

    def totals(self) -> int:
        return sum(part.has_total for part in (*self.splits.train, *self.splits.held_out))

    def notes(self) -> list[str]:
        train, held_out, unused = self.splits
        names = {file.path: file.name for file in self.files}
        labels = {part: printable(f"{names[part.path]} {part.sheet or ''}".strip()) for part in (*train, *held_out)}
        by_note: dict[str, list[str]] = {}
        for part, label in labels.items():
            for note in (*([str(self._first_shapes[part])] if part in self._first_shapes else []), *part.notes):
                by_note.setdefault(note, []).append(label)
        notes = [
            note if len(found) == len(labels) else f"{listed(found, 3)}: {note}" for note, found in by_note.items()
        ]
        if any(labels.values()):
            notes.append(f"trains on {listed([labels[part] for part in train], 3)}")
        if held_out:
            notes.append(f"evaluates on {listed([labels[part] for part in held_out], 3)}")
        others = [*(f"{names[part.path]} {part.sheet or ''}".strip() for part in unused), *self._others]
        return notes + ([f"passed over: {listed(others, 5)}"] if others else [])
