"""The columns that the flags name, held against those that a table has."""

from collections.abc import Sequence

from data_utils.dedup.rows.fields import Layout
from data_utils.dedup.rows.record_columns import are_citations, is_citation_name
from data_utils.errors import DataError
from data_utils.examples.cells import plain
from data_utils.examples.columns import ColumnMapping
from data_utils.readers.records import BadRow, Record, refusal
from data_utils.sources.local import FileSource


class KnownColumns(ColumnMapping):
    """Lets the columns that are named for deduplication mark a table's header too."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.data_columns)
        named = [*layout.text_columns, layout.url_column, layout.topic_column]
        self._known = self._known | {plain(name) for name in named if name}
        self._has_text_columns = bool(layout.text_columns)
        self._of_records = layout.joined

    def known_columns(self, names: Sequence[str]) -> int:
        fields = [name for name in names if is_citation_name(name)] if self._of_records else []
        return max(super().known_columns(names), len(fields) if are_citations(fields) else 0)

    def settles(self, names: Sequence[str]) -> bool:
        return self._has_text_columns or super().settles(names)


def fitted_layout(layout: Layout, source: str, for_evaluation: bool) -> Layout:
    """Refuses a flag that names no column of an input. An evaluation set is then read without the flag."""
    if for_evaluation:
        layout = layout._replace(url_column=None, topic_column=None)
    try:
        layout.check(source)
    except DataError:
        if not for_evaluation:
            raise
        layout = layout._replace(text_columns=(), data_columns=())
    return layout


def row_refusal(problem: str, is_first: bool) -> DataError:
    """The error that a bad row ends a run with."""
    return refusal(problem, about_columns=is_first and _is_about_columns(problem))


def all_bad(first_problem: str) -> DataError:
    return DataError(f"Every row is bad. The first is {first_problem}.")


def column_problem(source: FileSource, layout: Layout, skip_bad_rows: bool) -> str | None:
    """The first row's problem, if the columns of all rows have no use. It reads no further than to a row that has one.

    Refuses flags that do not fit the table and, unless bad rows are skipped, such a first row.
    """
    first = None
    for part in source.splits.train:
        fitted = fitted_layout(layout._replace(names=source.names_in(part)), str(part.path), for_evaluation=False)
        for row in part:
            try:
                if isinstance(row, Record):
                    fitted.read(row)
                return None
            except DataError as error:
                if not _is_about_columns(str(error)):
                    return None
                first = first or str(BadRow(row.place, str(error)))
            if not skip_bad_rows:
                raise row_refusal(first, is_first=True)
    return first


def _is_about_columns(problem: str) -> bool:
    return "--text_column" in problem
