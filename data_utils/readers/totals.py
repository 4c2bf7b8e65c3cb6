"""The row of sums that a spreadsheet may end with."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from data_utils.readers.numerals import numbers_in
from data_utils.readers.records import Unreadable

_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?totals?|sum|summe|gesamt\w*|ergebnis"
    r"|totale|totaal|total g[eé]n[eé]ral|somme|suma|итого|[合总總]计|[合總]計",
    re.IGNORECASE,
)
_UNITS = " $€£¥%"


def is_total(cells: Sequence[Any], above: Iterable[Sequence[Any]]) -> bool:
    """Whether a row is a word such as "Total" with its columns' sums. `above` is read only if it looks like one.

    Beside a sum it may have means and counts. Any other cell makes it a real row.
    """
    filled = {index: cell for index, cell in enumerate(cells) if str(cell).strip(" -")}
    if len(filled) < 2 or not _TOTAL.fullmatch(str(filled.pop(min(filled))).strip(" :")):
        return False
    written = {index: cell.strip(_UNITS) for index, cell in filled.items() if not isinstance(cell, Unreadable)}
    if not written:
        return all("formula" in cell.problem for cell in filled.values())  # that no program has worked out yet
    if not all(map(numbers_in, written.values())):
        return False
    columns: dict[int, list[list[float]]] = {index: [] for index in written}
    count = 0
    for row in above:
        count += 1
        for index, column in columns.items():
            if index < len(row) and (readings := numbers_in(str(row[index]).strip(_UNITS))):
                column.append(readings)
    has_sum = False
    for index, text in written.items():
        column = columns[index]
        # 1,234 has two readings, and a column keeps to one of them.
        sums = [sum(readings[which] for readings in column) for which in (0, -1) if column]
        if any(_is_shown_as(total, text, len(column)) for total in sums):
            has_sum = True
        elif not any(_is_shown_as(other, text, 1) for other in (count, *(total / len(column) for total in sums))):
            return False
    return has_sum


def _is_shown_as(value: float, text: str, terms: int) -> bool:
    """Cells with decimals are rounded, and the errors of a sum's terms add up as a random walk."""
    decimals = re.search(r"[.,](\d+)$", text)
    slack = 0.5 * 10 ** -len(decimals[1]) * terms**0.5 if decimals else 0
    return any(abs(value - reading) <= slack + 1e-9 * abs(value) for reading in numbers_in(text))
