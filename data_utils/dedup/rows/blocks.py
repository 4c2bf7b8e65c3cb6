"""A block is a few megabytes of an input that one task can read, and write back without its duplicates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.json

from data_utils.dedup import store
from data_utils.dedup.kernels.codes import DIALOGUE, TEXT
from data_utils.dedup.kernels.hashing import Array, joined_ranges
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT
from data_utils.dedup.kernels.tokens import spread_bounds, utf8_of
from data_utils.dedup.rows.fields import Fields, Layout, plan_of
from data_utils.dedup.rows.plain_tasks import line_tasks, table_tasks
from data_utils.errors import DataError
from data_utils.examples.cells import text_of
from data_utils.examples.columns import USUAL_PROMPT_NAMES
from data_utils.readers.columnar import python_rows
from data_utils.readers.json_blocks import JsonBlock, with_line_feeds, with_value
from data_utils.readers.json_files import DECODER
from data_utils.readers.records import TOO_LARGE, Fault

_OPTIONAL_FIELDS = ("task", "parts")
_ROLE_MARKER = (
    r"(?i)^\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|(im_start|start_header_id|system|user|prompter)\|>|<start_of_turn>"
    r"|\[INST\]|(#+ ?)?(system|human|user|instruction):|Below is an instruction that describes a task)"
)


class Problem(NamedTuple):
    row: int
    number: int | None  # of the line or row within the block; None if `text` has the place
    column: int | None
    text: str


@dataclass
class Parsed:
    """A block's rows as UTF-8, field after field."""

    data: Array
    bounds: Array  # of every field
    kinds: Array
    urls: Sequence[str | None] = ()
    topics: Sequence[str | None] = ()
    problems: list[Problem] = field(default_factory=list)
    spans: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))  # of each row's line
    tasks: Sequence[str | None] = ()  # of each row, its other columns that change the task, as one text
    parts: Sequence[list[int] | None] = ()  # of each record, as in `Fields`
    units: int = 0  # lines or rows, blank ones included

    @classmethod
    def of(cls, rows: Sequence[Fields], problems: list[Problem], units: int = 0) -> "Parsed":
        kinds = np.array([row.kind for row in rows], np.uint8)
        data, bounds = utf8_of([text for row in rows for text in row[:FIELDS]])
        urls = [row.url for row in rows]
        topics = [row.topic for row in rows]
        tasks = [row.task for row in rows]
        parts = [row.parts for row in rows]
        return cls(data, bounds, kinds, urls, topics, problems, tasks=tasks, parts=parts, units=units)

    def texts(self, row: int) -> list[str]:
        bounds = self.bounds[row * FIELDS : (row + 1) * FIELDS + 1]
        return [self.data[start:end].tobytes().decode() for start, end in pairwise(bounds)]

    def kinds_with_transcripts(self) -> Array:
        """A text that opens with a role's marker is a dialogue: its system prompt is no passage to cut."""
        buffers = [None, pa.py_buffer(self.bounds[::FIELDS].copy()), pa.py_buffer(self.data)]
        rows = pa.Array.from_buffers(pa.large_string(), len(self.kinds), buffers)
        is_marked = pyarrow.compute.match_substring_regex(rows, _ROLE_MARKER).to_numpy(zero_copy_only=False)
        return np.where(is_marked & (self.kinds == TEXT), np.uint8(DIALOGUE), self.kinds)


@dataclass(frozen=True)
class Block:
    """The names of its subclasses enter the shards' hashes, which indexes hold."""

    url: str
    layout: Layout
    source: str  # for messages
    continues: bool = False  # the block before it is of the same file
    start: int | None = None
    end: int | None = None
    unit = "row"
    suffix = ".jsonl"  # of what `rewrite` gives

    def read(self) -> bytes:
        return store.read_bytes(self.url, self.start, self.end)

    def parse(self, content: bytes) -> Parsed:
        """A bad row keeps its number, and has no text."""
        raise NotImplementedError

    def texts(self, content: bytes, spans: Array, rows: list[int]) -> list[str]:
        """The plain text of some TEXT rows, without parsing the others."""
        raise NotImplementedError

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], texts: list[str]) -> Any:
        """The bytes of the `kept` rows, with new `texts` for those in `cut`."""
        raise NotImplementedError

    def _plain_columns(self) -> list[str | None] | None:
        """The text, URL and topic columns of a table that needs no Python for its rows."""
        plan = plan_of(self.layout, self.layout.names)
        others = plan.url, plan.topic
        if plan.cut_column is None or any(column and column.inside for column in others):
            return None
        return [plan.cut_column, *(column and column.name for column in others)]

    def _parse_rows(self, numbered: Iterable[tuple[int, dict[str, Any] | Fault]]) -> tuple[Parsed, Array]:
        """Also the number of each row's line."""
        rows: list[Fields] = []
        numbers = []
        problems = []
        for number, row in numbered:
            try:
                found = row if isinstance(row, Fault) else self.layout.read(row)
            except DataError as error:
                found = Fault(str(error))
            if isinstance(found, Fault):
                problems.append(Problem(len(rows), number, found.column, found.problem))
            rows.append(Fields() if isinstance(found, Fault) else found)
            numbers.append(number)
        return Parsed.of(rows, problems, len(rows)), np.array(numbers, np.int64)


def _parse_plain(table: pa.Table, columns: list[str | None]) -> Parsed:
    data, bounds = utf8_of(table[columns[0]])
    urls, topics = (table[name].to_pylist() if name else () for name in columns[1:])
    kinds = np.full(len(table), TEXT, np.uint8)
    return Parsed(data, spread_bounds(bounds, PROMPT, FIELDS), kinds, urls, topics, units=len(table))


class LineBlock(Block):
    """JSON Lines in UTF-8. A line that is kept is written byte for byte."""

    unit = "line"

    def read(self) -> bytes:
        return with_line_feeds(super().read())

    def parse(self, content: bytes) -> Parsed:
        block = JsonBlock(content)
        columns = self._plain_columns()
        if columns and (table := block.text_columns(list(filter(None, columns)), absent=USUAL_PROMPT_NAMES)):
            tasks = () if self.layout.text_columns else line_tasks(content, block.spans, columns[0] or "")
            return replace(_parse_plain(table, columns), spans=block.spans, tasks=tasks)
        parsed, numbers = self._parse_rows(block.rows())
        return replace(parsed, spans=block.spans[numbers - 1], units=len(block.spans))

    def _lines(self, content: bytes, spans: Array) -> Iterator[tuple[str, str, Any]]:
        """Each line, with the name and the value of its text column."""
        for start, end in spans.tolist():
            line = content[start:end].decode()
            row = DECODER.raw_decode(line.lstrip())[0]
            column = plan_of(self.layout, tuple(row)).cut_column or ""
            yield line, column, row.get(column)

    def texts(self, content: bytes, spans: Array, rows: list[int]) -> list[str]:
        return [text_of(value, column) or "" for _, column, value in self._lines(content, spans[rows])]

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], texts: list[str]) -> Any:
        lines = zip(self._lines(content, spans[cut]), texts, strict=True)
        edited = [with_value(line, column, text).encode() for (line, column, _), text in lines]
        ends = len(content) + np.cumsum([0, *map(len, edited)])
        spans = spans.copy()
        spans[cut] = np.stack([ends[:-1], ends[1:]], axis=1)
        return joined_ranges(np.frombuffer(b"".join([content, *edited]), np.uint8), *spans[kept].T).data


class OverlongLine(Block):
    """Stands for a line that is too long to be a row, and is never read."""

    unit = "line"

    def read(self) -> bytes:
        return b""

    def parse(self, content: bytes) -> Parsed:
        return Parsed.of([Fields()], problems=[Problem(0, 1, None, TOO_LARGE)], units=1)

    def texts(self, content: bytes, spans: Array, rows: list[int]) -> list[str]:
        return []

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], texts: list[str]) -> Any:
        return b""


class TableBlock(Block):
    """Rows of a Parquet or Arrow file, with their types."""

    suffix = ".arrow"

    def parse(self, content: bytes) -> Parsed:
        table = read_table(content)
        columns = self._plain_columns()
        if columns and all(table[name].type in (pa.string(), pa.large_string()) for name in filter(None, columns)):
            tasks = () if self.layout.text_columns else table_tasks(table, columns[0] or "")
            return replace(_parse_plain(table, columns), tasks=tasks)
        return self._parse_rows(enumerate(python_rows(table.to_batches()), start=1))[0]

    def texts(self, content: bytes, spans: Array, rows: list[int]) -> list[str]:
        table = read_table(content)
        name = plan_of(self.layout, self.layout.names).cut_column or ""
        return [text_of(table[name][row].as_py(), name) or "" for row in rows]

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], texts: list[str]) -> Any:
        table = read_table(content)
        if cut:
            index = table.schema.get_field_index(plan_of(self.layout, self.layout.names).cut_column)
            values = table.column(index).to_pylist()
            for row, text in zip(cut, texts, strict=True):
                values[row] = text
            column = table.field(index)
            if pa.types.is_dictionary(column.type):  # the new texts may outnumber its index type
                column = column.with_type(column.type.value_type)
            table = table.set_column(index, column, pa.array(values, column.type))
        edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist()
        # By slices, which unlike `filter` work for every type.
        return table_bytes(pa.concat_tables([table[:0], *(table[start:end] for start, end in edges)]).combine_chunks())


class ReadBlock(Block):
    """Rows that were read already, each beside its JSON. For every other kind of source."""

    @staticmethod
    def content_of(rows: Sequence[Fields], lines: Sequence[str | None], problems: Sequence[str | None]) -> Any:
        columns = dict(zip(Fields._fields, zip(*rows, strict=True), strict=True))
        # Without these, the bytes and so the shard's name are what an index of such rows holds.
        columns = {name: cells for name, cells in columns.items() if name not in _OPTIONAL_FIELDS or any(cells)}
        return table_bytes(pa.table(columns | {"line": lines, "problem": problems}))

    def parse(self, content: bytes) -> Parsed:
        table = read_table(content)
        names = table.column_names
        columns = (table[name].to_pylist() if name in names else [None] * len(table) for name in Fields._fields)
        rows = list(map(Fields, *columns))
        problems = [Problem(row, None, None, text) for row, text in enumerate(table["problem"].to_pylist()) if text]
        return Parsed.of(rows, problems=problems)

    def texts(self, content: bytes, spans: Array, rows: list[int]) -> list[str]:
        prompts = read_table(content)["prompt"]
        return [prompts[row].as_py() for row in rows]

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], texts: list[str]) -> Any:
        table = read_table(content)
        lines = table["line"].to_pylist()
        for row, text in zip(cut, texts, strict=True):
            lines[row] = lines[row] and with_value(lines[row], table["text_column"][row].as_py(), text)
        return "".join(f"{line}\n" for line, stays in zip(lines, kept, strict=True) if stays and line).encode()


def read_table(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def table_bytes(table: pa.Table) -> pa.Buffer:
    """As an Arrow stream, which `read_table` reads."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
