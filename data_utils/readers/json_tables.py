"""Files that hold a whole table in one JSON object, as pandas writes them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_utils.errors import DataError, listed


def rows_of_table(
    table: Mapping[str, Any], known_columns: Callable[[Sequence[str]], int], path: Path
) -> list[dict[str, Any]] | None:
    """None if the object is itself a row."""
    values = list(table.values())
    if _all(values, dict) and all(key.isdecimal() for key in table):  # orient="index"
        return values
    if _all(values, dict) and all(column and all(key.isdecimal() for key in column) for column in values):
        indexes = dict.fromkeys(index for column in values for index in column)
        return [{name: column.get(index) for name, column in table.items()} for index in indexes]
    if _all(table.get("columns"), str) and _all(table.get("data"), list):  # orient="split"
        names, rows = table["columns"], table["data"]
    elif _all(values, list) and any(_all(column, str) for column in values) and len(set(map(len, values))) == 1:
        names, rows = list(table), list(zip(*values, strict=True))
    else:
        lists = [] if known_columns(list(table)) else [name for name in table if _all(table[name], dict)]
        if len(lists) > 1:
            raise DataError(f"{path} holds several lists of rows ({listed(lists)}). Give each a file, in one folder.")
        return table[lists[0]] if lists and known_columns(list(table[lists[0]][0])) else None
    if any(len(row) != len(names) for row in rows):
        raise DataError(f'{path}: the rows under "data" do not all have the {len(names)} values of "columns".')
    return [dict(zip(names, row, strict=True)) for row in rows]


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)
