"""The tasks of a block of plain text. Python sees only the cells that may count, and each distinct one once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute

from data_utils.dedup.kernels.hashing import Array, bounds_of, joined_ranges
from data_utils.dedup.kernels.json_members import members
from data_utils.dedup.rows.column_names import Use, use_beside_text
from data_utils.dedup.rows.tasks import HINTS, cell_digest, task_of
from data_utils.readers.columnar import python_rows
from data_utils.readers.json_files import DECODER
from data_utils.readers.records import Fault


def line_tasks(content: bytes, spans: Array, text_column: str) -> Sequence[str | None]:
    """Of lines that are known to be sound JSON objects. Any line may have columns of its own."""
    data = np.frombuffer(content, np.uint8)
    rows, starts, colons, ends = members(data, spans).T
    keys = _strings(data, starts, colons).dictionary_encode()
    names = [DECODER.decode(key) for key in keys.dictionary.to_pylist()]
    uses = [Use.BOOKKEEPING if name == text_column else use_beside_text(name) for name in names]
    columns = keys.indices.to_numpy()

    @cache
    def digest(column: int, written: str) -> str:
        try:
            return cell_digest(names[column], DECODER.decode(written))
        except (ValueError, RecursionError):  # Arrow takes longer numbers and deeper nesting than Python does
            return cell_digest(names[column], written)

    def cells() -> Iterator[tuple[int, str]]:
        for use in set(uses) - {Use.BOOKKEEPING}:
            own = np.flatnonzero(np.array([each == use for each in uses])[columns])
            values = _strings(data, colons[own] + 1, ends[own])
            hinted = _hinted(values, use)
            own = own[hinted]
            digests = map(digest, columns[own].tolist(), values.take(hinted).to_pylist())
            yield from zip(rows[own].tolist(), digests, strict=True)

    return _by_row(cells(), len(spans))


def table_tasks(table: pa.Table, text_column: str) -> Sequence[str | None]:
    """Of the rows of a Parquet or Arrow file."""
    names = [name for name in table.column_names if name != text_column and use_beside_text(name) != Use.BOOKKEEPING]
    return _by_row((cell for name in names for cell in _column_cells(table, name)), len(table))


def _column_cells(table: pa.Table, name: str) -> Iterator[tuple[int, str]]:
    column = table[name]
    if column.type in (pa.string(), pa.large_string()):
        rows = _hinted(column, use_beside_text(name))
        texts = column.take(rows).to_pylist()
        digests = {text: cell_digest(name, text) for text in set(texts)}
        yield from zip(rows.tolist(), map(digests.__getitem__, texts), strict=True)
    else:
        for number, row in enumerate(python_rows(table.select([name]).to_batches())):
            # A value that Python cannot hold, such as a date in the year 20000, is as Arrow prints it.
            value = column[number : number + 1].to_string() if isinstance(row, Fault) else row[name]
            yield number, cell_digest(name, value)


def _strings(data: Array, starts: Array, ends: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(bounds_of(ends - starts)), pa.py_buffer(joined_ranges(data, starts, ends))]
    return pa.Array.from_buffers(pa.large_string(), len(starts), buffers)


def _hinted(values: pa.Array | pa.ChunkedArray, use: Use) -> Array:
    """The positions of the values that may count."""
    if use not in HINTS:
        return np.arange(len(values))
    matches = pyarrow.compute.match_substring_regex(values, HINTS[use]).fill_null(False)
    return np.flatnonzero(matches.to_numpy(zero_copy_only=False))


def _by_row(cells: Iterable[tuple[int, str]], count: int) -> Sequence[str | None]:
    digests = defaultdict(list)
    for row, digest in cells:
        if digest:
            digests[row].append(digest)
    return [task_of(digests.get(row, ())) for row in range(count)] if digests else ()
