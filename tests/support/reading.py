"""Writing rows in each format, and reading them back as the commands do."""

import csv
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet

from data_utils.examples.columns import ColumnMapping
from data_utils.examples.conversation import Example, Turn
from data_utils.readers.records import BadRow
from data_utils.sources.base import SourceOptions
from data_utils.sources.lookup import find_source
from data_utils.sources.registry import PromptRawDataset


def source_of(name, columns=(), encoding=None):
    return find_source(name, SourceOptions(columns=ColumnMapping(columns), encoding=encoding))


def read(name, held_out=False, **options):
    """Each row's example without its other columns, or its bad-row message."""
    rows = [row for _, row in source_of(name, **options).examples(held_out)]
    return [str(row) if isinstance(row, BadRow) else row._replace(columns={}, as_messages=False) for row in rows]


def read_rows(rows, folder, name="lines.jsonl", **options):
    WRITERS[name](folder / name, rows)
    return read(folder / name, **options)


def one(row, folder, **options):
    (example,) = read_rows([row], folder, **options)
    return example


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def loaded(rows, **getters):
    """As `read`, through a loader class with these rows and getters."""
    loader = type("Own", (PromptRawDataset,), {"raw_datasets": {"train": rows}, **getters})
    return read(loader())


def read_bytes(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(name, **options)


def asked(question, chosen=None, rejected=None):
    return answered((Turn("user", question),), chosen, rejected)


def answered(turns, *answers):
    return Example(turns, *(None if text is None else Turn("assistant", text) for text in answers))


def as_table(rows, delimiter=",", lineterminator="\n", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator=lineterminator, **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def _write_arrow(new_writer):
    def write(path, rows):
        table = pa.Table.from_pylist(rows)
        with new_writer(str(path), table.schema) as writer:
            writer.write_table(table)

    return write


TEXT_FORMATS = {
    "lines.jsonl": as_json_lines,
    "lines.json": as_json_lines,
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented.jsonl": lambda rows: json.dumps(rows, ensure_ascii=False, indent=2),
    "wrapped.json": lambda rows: json.dumps({"version": 1.5, "data": rows, "count": 12}, ensure_ascii=False, indent=1),
    "objects.json": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in rows),
    "comma.csv": as_table,
    "quoted.csv": lambda rows: as_table(rows, quoting=csv.QUOTE_ALL),
    "semicolon.csv": lambda rows: as_table(rows, ";"),
    "tab.tsv": lambda rows: as_table(rows, "\t"),
    "unicode_text.txt": lambda rows: as_table(rows, "\t"),
}
WRITERS = {
    **{name: lambda path, rows, text=text: path.write_text(text(rows)) for name, text in TEXT_FORMATS.items()},
    "rows.parquet": lambda path, rows: pa.parquet.write_table(pa.Table.from_pylist(rows), path),
    "file.arrow": _write_arrow(pa.ipc.new_file),
    "stream.arrow": _write_arrow(pa.ipc.new_stream),
    "book.xlsx": lambda path, rows: write_workbook(path, one=[list(rows[0]), *(list(row.values()) for row in rows)]),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path, num_shards=min(2, len(rows))),
}
