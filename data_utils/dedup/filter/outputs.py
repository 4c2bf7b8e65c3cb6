"""Joins the blocks' kept rows into one file, in the format that its name asks for."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as parquet

from data_utils.dedup import store
from data_utils.dedup.filter.targets import TABLE_FORMATS
from data_utils.dedup.rows.blocks import read_table
from data_utils.errors import DataError, listed, summary_of
from data_utils.readers.columnar import python_rows
from data_utils.readers.json_blocks import json_line
from data_utils.readers.json_files import DECODER, WrittenFloat
from data_utils.readers.records import Fault
from data_utils.readers.streams import BLANK, format_suffix
from data_utils.readers.tables import as_text_cell


def write_output(file: IO[bytes], path: Path, parts: Sequence[str], names: Sequence[str]) -> None:
    """In the format of `path`. `names` are columns to write even if no row is left."""
    suffix = format_suffix(path)
    if suffix in TABLE_FORMATS:
        _write_table(file, parts, names, as_parquet=suffix in (".parquet", ".pq"))
    elif suffix in (".csv", ".tsv"):
        _write_delimited(file, parts, names, "," if suffix == ".csv" else "\t")
    elif suffix == ".txt":
        _write_plain_lines(file, parts)
    elif suffix == ".json":
        opening = b"[\n"
        for lines in filter(None, map(_lines, parts)):
            file.write(opening + lines[:-1].replace(b"\x1a", b"").replace(b"\n", b",\n"))
            opening = b",\n"
        file.write(b"[]\n" if opening == b"[\n" else b"\n]\n")
    else:
        for part in parts:
            file.write(_lines(part))
            store.remove(part)


def _lines(part: str) -> bytes:
    if part.endswith(".jsonl"):
        return store.read_bytes(part)
    return "".join(f"{json_line(row)}\n" for row in _rows(part)).encode()


def _rows(part: str) -> list[Any]:
    content = store.read_bytes(part)
    if part.endswith(".jsonl"):
        return [DECODER.decode(line.strip(BLANK)) for line in content.decode().split("\n")[:-1]]
    rows = list(python_rows(read_table(content).to_batches()))
    if problem := next((row.problem for row in rows if isinstance(row, Fault)), None):
        raise DataError(f"A row cannot be written as text: {problem}. Give an --output that ends in .parquet.")
    return rows


def _table(part: str) -> pa.Table:
    if not part.endswith(".jsonl"):
        return read_table(store.read_bytes(part))
    rows = _rows(part)
    return pa.Table.from_struct_array(pa.array(rows)) if rows else pa.table({})


def _write_table(file: IO[bytes], parts: Sequence[str], names: Sequence[str], as_parquet: bool) -> None:
    try:
        schemas = [schema for schema in (_table(part).schema for part in parts) if schema.names]
        empty = pa.schema(dict.fromkeys(names, pa.string()))
        schema = pa.unify_schemas(schemas or [empty], promote_options="permissive")
        with (parquet.ParquetWriter if as_parquet else pa.ipc.new_stream)(file, schema) as writer:
            for table in filter(len, map(_table, parts)):
                if table.schema != schema:
                    table = pa.concat_tables([schema.empty_table(), table], promote_options="permissive").cast(schema)
                writer.write_table(table)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise DataError(
            f"The rows do not fit one table ({summary_of(error)}): a column must have one type. "
            "Give an --output that ends in .jsonl."
        ) from None


def _write_delimited(file: IO[bytes], parts: Sequence[str], names: Sequence[str], separator: str) -> None:
    columns = list(dict.fromkeys(name for part in parts for row in _rows(part) for name in row)) or list(names)

    def write(rows: Any) -> None:
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows(map(as_text_cell, row) for row in rows)
        file.write(text.getvalue().encode(errors="backslashreplace"))

    write([columns] if columns else [])
    for part in parts:
        write([_cell(row.get(name)) for name in columns] for row in _rows(part))


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str | WrittenFloat):
        return "" if value is None else str(value)
    written = json_line({"": value})[5:-1]
    return json.loads(written) if written.startswith('"') else written


def _write_plain_lines(file: IO[bytes], parts: Sequence[str]) -> None:
    for part in parts:
        for row in _rows(part):
            text = next(iter(row.values()))
            if len(row) > 1 or not isinstance(text, str) or "\n" in text or "\r" in text:
                raise DataError(
                    f"A .txt file holds one line of text a row, which would lose some of {listed(row)}. "
                    "Give an --output that ends in .jsonl."
                )
            file.write(f"{text}\n".encode())
