"""A block is a few megabytes of an input that one task can read, and write back without its duplicates."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.json

from data_utils.dedup import store
from data_utils.dedup.kernels.hashing import Array, joined_ranges
from data_utils.dedup.kernels.row_tokens import DIALOGUE, FIELDS, PROMPT, TEXT
from data_utils.dedup.kernels.tokens import spread_bounds, utf8_of
from data_utils.dedup.rows.fields import Fields, Layout, plan_of
from data_utils.errors import DataError
from data_utils.examples.columns import USUAL_PROMPT_NAMES
from data_utils.readers.charsets import is_utf8
from data_utils.readers.columnar import python_rows
from data_utils.readers.json_files import JsonFile
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, ReadOptions
from data_utils.readers.text_files import BLANK, BYTE_ORDER_MARK

Edit = Callable[[list[str]], list[str]]  # from the texts of the rows that are cut to what remains of them
_DECODER = json.JSONDecoder()
_KEY_OR_END, _VALUE = re.compile(r'["}]'), re.compile(r"[^\s:]")

_ROLE_MARKER = (
    r"(?i)^\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|(im_start|start_header_id|system|user|prompter)\|>|<start_of_turn>"
    r"|\[INST\]|(#+ ?)?(system|human|user|instruction):|Below is an instruction that describes a task)"
)


class Problem(NamedTuple):
    row: int
    number: int | None  # of the line or row within the block; None if `text` has the place
    column: Any
    text: str


@dataclass
class Parsed:
    data: Array
    bounds: Array  # of every field
    kinds: Array
    urls: Sequence[str | None] = ()
    topics: Sequence[str | None] = ()
    problems: list[Problem] = field(default_factory=list)
    spans: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))  # of each row's line
    units: int = 0  # lines or rows, blank ones included

    @classmethod
    def of(cls, rows: Sequence[Fields], **more: Any) -> "Parsed":
        kinds = np.array([row.kind for row in rows], np.uint8)
        data, bounds = utf8_of([text for row in rows for text in row[:FIELDS]])
        return cls(data, bounds, kinds, [row.url for row in rows], [row.topic for row in rows], **more)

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
        raise NotImplementedError

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], edit: Edit) -> Any:
        raise NotImplementedError

    def _plain_columns(self) -> list[str | None] | None:
        """The text, URL and topic columns of a table that needs no Python for its rows."""
        plan = plan_of(self.layout, self.layout.names)
        others = plan.url, plan.topic
        if plan.cut_column is None or any(column and column.inside for column in others):
            return None
        return [plan.cut_column, *(column and column.name for column in others)]

    def _parse_plain(self, table: pa.Table, columns: list[str | None], **more: Any) -> Parsed:
        data, bounds = utf8_of(table[columns[0]])
        urls, topics = (table[name].to_pylist() if name else () for name in columns[1:])
        return Parsed(
            data, spread_bounds(bounds, PROMPT, FIELDS), np.full(len(table), TEXT, np.uint8), urls, topics, **more
        )


class _LineParser(JsonFile):
    def place(self, number: int, column: object = None) -> str:
        return "" if column is None else str(column)  # a block does not know its first line's number


class LineBlock(Block):
    """JSON Lines in UTF-8. A line that is kept is written byte for byte."""

    unit = "line"

    def read(self) -> bytes:
        content = super().read()
        if b"\r" in content:
            content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return content if content.endswith(b"\n") else content + b"\n"

    def parse(self, content: bytes) -> Parsed:
        ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n")) + 1
        spans = np.stack([np.concatenate([[0], ends[:-1]]), ends], axis=1)
        return self._with_arrow(content, spans) or self._with_python(content, spans)

    def _with_arrow(self, content: bytes, spans: Array) -> Parsed | None:
        """None where anything is unusual, so that the reader of the training commands decides."""
        columns, first_bytes = self._plain_columns(), np.frombuffer(content, np.uint8)[spans[:, 0]]
        if not columns or (first_bytes != ord("{")).any() or np.diff(spans).max() > MAX_ROW_CHARACTERS:
            return None
        types = dict.fromkeys(USUAL_PROMPT_NAMES, pa.null()) | dict.fromkeys(filter(None, columns), pa.large_string())
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(content),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
                pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        if len(table) != len(spans) or not is_utf8(content) or table[columns[0]].null_count:
            return None
        return self._parse_plain(table, columns, spans=spans, units=len(spans))

    def _with_python(self, content: bytes, spans: Array) -> Parsed:
        parser = _LineParser(Path(self.source), ReadOptions(len))
        parser.encoding = "utf-8"
        rows: list[Fields] = []
        problems, filled = [], []
        for index, line in enumerate(content.decode(errors="surrogateescape").split("\n")[:-1]):
            if line.startswith(BYTE_ORDER_MARK):
                line, spans[index, 0] = line[1:], spans[index, 0] + len(BYTE_ORDER_MARK.encode())
            text = BadRow("", TOO_LARGE) if len(line) > MAX_ROW_CHARACTERS else line
            if not line.strip(BLANK) or not (record := parser.parse_line(index + 1, text)):
                continue
            try:
                fields = Fields() if isinstance(record, BadRow) else self.layout.read(record)
            except DataError as error:
                fields, record = Fields(), BadRow("", str(error))
            if isinstance(record, BadRow):
                problems.append(Problem(len(rows), index + 1, record.place or None, record.problem))
            rows.append(fields)
            filled.append(index)
        return Parsed.of(rows, problems=problems, spans=spans[filled], units=len(spans))

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], edit: Edit) -> Any:
        lines = [content[start:end].decode() for start, end in spans[cut].tolist()]
        rows = list(map(json.loads, lines))
        columns = [plan_of(self.layout, tuple(row)).cut_column or "" for row in rows]
        texts = edit([row[column] for row, column in zip(rows, columns, strict=True)])
        edited = [line.encode() for line in map(_with_value, lines, columns, texts)]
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

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], edit: Edit) -> Any:
        return b""


class TableBlock(Block):
    """Rows of a Parquet or Arrow file, with their types."""

    suffix = ".arrow"

    def parse(self, content: bytes) -> Parsed:
        table, columns = read_table(content), self._plain_columns()
        if columns and all(table[name].type in (pa.string(), pa.large_string()) for name in filter(None, columns)):
            return self._parse_plain(table, columns, units=len(table))
        rows: list[Fields] = []
        problems = []
        for row in (row for batch in table.to_batches() for row in python_rows(batch)):
            try:
                if isinstance(row, str):
                    raise DataError(row)
                rows.append(self.layout.read(row))
            except DataError as error:
                problems.append(Problem(len(rows), len(rows) + 1, None, str(error)))
                rows.append(Fields())
        return Parsed.of(rows, problems=problems, units=len(table))

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], edit: Edit) -> Any:
        table = read_table(content)
        if cut:
            index = table.schema.get_field_index(plan_of(self.layout, self.layout.names).cut_column)
            texts = table.column(index).to_pylist()
            for row, text in zip(cut, edit([texts[row] for row in cut]), strict=True):
                texts[row] = text
            column = table.field(index)
            if pa.types.is_dictionary(column.type):  # the new texts may outnumber its index type
                column = column.with_type(column.type.value_type)
            table = table.set_column(index, column, pa.array(texts, column.type))
        edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist()
        # By slices, which unlike `filter` work for every type.
        return table_bytes(pa.concat_tables([table[:0], *(table[start:end] for start, end in edges)]).combine_chunks())


class ReadBlock(Block):
    """Rows that were read already, each beside its JSON. For every other kind of source."""

    @staticmethod
    def content_of(rows: Sequence[Fields], lines: Sequence[str | None], problems: Sequence[str | None]) -> Any:
        columns = dict(zip(Fields._fields, zip(*rows, strict=True), strict=True))
        return table_bytes(pa.table(columns | {"line": lines, "problem": problems}))

    def parse(self, content: bytes) -> Parsed:
        table = read_table(content)
        rows = list(map(Fields, *(table[name].to_pylist() for name in Fields._fields)))
        problems = [Problem(row, None, None, text) for row, text in enumerate(table["problem"].to_pylist()) if text]
        return Parsed.of(rows, problems=problems)

    def rewrite(self, content: bytes, spans: Array, kept: Array, cut: list[int], edit: Edit) -> Any:
        table = read_table(content)
        lines, texts = table["line"].to_pylist(), edit([table["prompt"][row].as_py() for row in cut])
        for row, text in zip(cut, texts, strict=True):
            lines[row] = lines[row] and _with_value(lines[row], table["text_column"][row].as_py(), text)
        return "".join(f"{line}\n" for line, stays in zip(lines, kept, strict=True) if stays and line).encode()


def read_table(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def table_bytes(table: pa.Table | Iterable[pa.RecordBatch]) -> pa.Buffer:
    table, sink = table if isinstance(table, pa.Table) else pa.Table.from_batches(table), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _with_value(line: str, column: str, text: str) -> str:
    """Replaces one value of a JSON object, and leaves the others as they are written."""
    at, found = 0, (0, 0)
    while line[(at := next(_KEY_OR_END.finditer(line, at)).start())] != "}":
        key, at = _DECODER.raw_decode(line, at)
        start = next(_VALUE.finditer(line, at)).start()
        _, at = _DECODER.raw_decode(line, start)
        found = (start, at) if key == column else found
    return line[: found[0]] + json.dumps(text, ensure_ascii=False) + line[found[1] :]
