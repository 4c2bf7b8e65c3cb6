"""Sources whose rows have named columns, which are recognised or mapped."""

from collections.abc import Mapping
from typing import Any

from data_utils.examples.columns import Column, ColumnMapping, Shape
from data_utils.examples.conversation import Example
from data_utils.sources.base import Source

Names = tuple[str, ...]
_REMEMBERED_SHAPES = 1000


class TabularSource(Source):
    def __init__(self, name: str, columns: ColumnMapping) -> None:
        self.name, self.columns = name, columns
        self._shapes: dict[tuple[Names, Names], Shape] = {}

    def shape(self, sample: Mapping[str, Any]) -> Shape:
        key = names, table_names = tuple(sample), self._table_names(sample)
        if (shape := self._shapes.get(key)) is None:
            shape = Shape(names, self._roles(names, table_names or names))
            if len(self._shapes) < _REMEMBERED_SHAPES:
                self._shapes[key] = shape
        return shape

    def _roles(self, names: Names, table_names: Names) -> dict[str, Column]:
        return self.columns.assign(names, table_names)

    def _table_names(self, sample: Mapping[str, Any]) -> Names:
        """The columns of the sample's table, where its rows may differ in theirs."""
        return ()

    def example(self, sample: Any) -> Example:
        return self.shape(sample).example(sample)
