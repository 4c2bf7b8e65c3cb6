"""Parquet and Arrow files."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as parquet

from data_utils.errors import DataError, quoted
from data_utils.readers.records import MAX_ROW_BYTES, TOO_LARGE, Fault, Rows, Struct
from data_utils.readers.streams import Stream

COLUMNAR_STARTS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_ROWS_PER_BATCH = 256
_TOOL_KEYS = re.compile(r"\b(arguments|args|parameters|input_schema|inputSchema|description): ")


class ColumnarReader:
    """A Parquet file, or an Arrow file or stream."""

    def rows(self, stream: Stream) -> Rows:
        """Those that have any value."""
        stream.origin.unit = "row"
        for number, row in enumerate(python_rows(self.batches(stream)), start=1):
            if isinstance(row, Fault) or any(value is not None for value in row.values()):
                yield stream.row(row, number)

    def batches(self, stream: Stream) -> Iterator[pa.RecordBatch]:
        """The rows with their types, a few at a time."""
        path = stream.origin.path
        with stream.seekable() as file:
            for batch in _batches(file, path):
                batch.validate(full=True)  # Arrow trusts a file's offsets, and crashes on damaged ones
                names = batch.schema.names
                if repeated := next((name for name in names if names.count(name) > 1), None):
                    raise DataError(f"{path}: two columns are named {quoted(repeated)}. Rename one.")
                yield from (batch[at : at + _ROWS_PER_BATCH] for at in range(0, len(batch), _ROWS_PER_BATCH))


def python_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any] | Fault]:
    for batch in batches:
        for index, field in enumerate(batch.schema):
            if pa.types.is_float32(field.type):  # by way of text, so that 0.1 does not become 0.10000000149011612
                batch = batch.set_column(index, field.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
        json_columns = [field for field in batch.schema if "arrow.json" in str(field.type)]
        with_tools = tool_fields(batch.schema)
        for row in _rows(batch):
            if isinstance(row, dict):
                row |= {field.name: _decoded(row[field.name], field.type) for field in json_columns}
                if with_tools:
                    row = with_structs(row, with_tools)
            yield row


def tool_fields(schema: Iterable[pa.Field]) -> list[pa.Field]:
    """The columns that may hold tools' schemas or calls, where a null that Arrow added would change the text."""
    return [field for field in schema if _TOOL_KEYS.search(str(field.type))]


def with_structs(row: Mapping[str, Any], fields: Sequence[pa.Field]) -> dict[str, Any]:
    """The same row, with a `Struct` for each of Arrow's own objects in these columns."""
    return {**row, **{field.name: _marked(row[field.name], field.type) for field in fields if field.name in row}}


def _marked(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_marked(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return Struct({name: _marked(item, kind.field(name).type) for name, item in value.items()})
    return value


def _batches(file: IO[bytes], path: Path) -> Iterable[pa.RecordBatch]:
    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        # Without a buffer size, a whole column of a row group is read at once.
        reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        _refuse_huge_texts(reader, path)
        return reader.iter_batches(_ROWS_PER_BATCH, use_threads=False)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pa.ipc.open_stream(file)


def _refuse_huge_texts(reader: parquet.ParquetFile, path: Path) -> None:
    """From the sizes in the footer, since a page is unpacked whole. They tell only a row group's average."""
    columns = range(len(reader.schema))
    texts = [index for index in columns if reader.schema.column(index).logical_type.type == "STRING"]
    first_row = 1
    for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
        if sum(group.column(index).total_uncompressed_size for index in texts) > max(group.num_rows, 1) * MAX_ROW_BYTES:
            raise DataError(f"{path}, row {first_row} or soon after it: {TOO_LARGE}. Remove that row.")
        first_row += group.num_rows


def _rows(batch: pa.RecordBatch) -> list[dict[str, Any] | Fault]:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [Fault(f"a value cannot be read ({quoted(error, 100)})")]
        return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores objects of mixed shape, such as messages with optional keys, as JSON text."""
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value
