"""Sources whose rows have named columns, which are recognised or mapped."""

from collections.abc import Mapping
from typing import Any

from data_utils.columns import ColumnMapping
from data_utils.conversation import Example
from data_utils.shapes import Shape
from data_utils.sources.base import Source

_REMEMBERED_SHAPES = 1000


class TabularSource(Source):
    def __init__(self, name: str, columns: ColumnMapping) -> None:
        self.name, self.columns = name, columns
        self._shapes: dict[tuple[str, ...], Shape] = {}

    def shape(self, sample: Mapping[str, Any]) -> Shape:
        names = tuple(sample)
        if (shape := self._shapes.get(names)) is None:
            shape = Shape(names, self.columns.assign(names))
            if len(self._shapes) < _REMEMBERED_SHAPES:
                self._shapes[names] = shape
        return shape

    def example(self, sample: Any) -> Example:
        shape = self.shape(sample)
        return shape.example(shape.values(sample))

    def extra_columns(self, sample: Any) -> Mapping[str, Any]:
        return self.shape(sample).extra_columns(sample)
