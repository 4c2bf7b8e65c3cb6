"""Decides what of a row is compared: its four fields, its task, its address and its topic."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from data_utils.dedup.kernels.codes import BAD, COLUMNS, DIALOGUE, PAIR, TEXT
from data_utils.dedup.rows.media import without_media
from data_utils.dedup.rows.record_columns import are_citations, field_code, record_columns, record_texts
from data_utils.dedup.rows.tasks import KNOWN_TASK, TaskColumns, task_of
from data_utils.errors import DataError, did_you_mean, listed, quoted
from data_utils.examples.cells import is_list, text_of
from data_utils.examples.columns import Column, ColumnMapping, first_present
from data_utils.examples.conversation import Example, Turn
from data_utils.examples.messages import message_turns
from data_utils.examples.shape import Shape
from data_utils.sources.local import Names

_USUAL_URLS = ("url", "uri", "link")
_USUAL_TOPICS = ("topic", "category")


class Fields(NamedTuple):
    system: str = ""
    prompt: str = ""  # or the plain text
    chosen: str = ""
    rejected: str = ""
    kind: int = BAD
    url: str | None = None
    topic: str | None = None
    text_column: str | None = None  # where a cut text is written back
    task: str | None = None  # a digest of all else that changes the task
    parts: list[int] | None = None  # of a record: each field's code, then its length in `prompt`


def fields_of(example: Example, task: str | None = None) -> Fields:
    """The system turns make one field, and the prompt's other turns another."""
    if example.text is not None:
        return Fields(prompt=example.text, kind=TEXT, task=task)
    system, prompt = (
        "\n".join([turn.text for turn in example.prompt if (turn.role == "system") == wanted])
        for wanted in (True, False)
    )
    rejected = example.rejected_text or ""
    turns = [turn for turn in (*example.prompt, example.chosen, example.rejected) if turn]
    if example.tools or any(
        turn.reasoning or turn.tool_calls or not turn.wanted or turn.role == "tool" for turn in turns
    ):
        task = _digest(task, example, turns)
    chosen = example.chosen.text if example.chosen else ""
    return Fields(system, prompt, chosen, rejected, PAIR if rejected else DIALOGUE, task=task)


def _digest(task: str | None, example: Example, turns: Sequence[Turn]) -> str:
    """A task that only rows with the same tools, calls, results, reasoning and masks share.

    As text, one changed argument or label would be lost among the words that two rows have in common.
    """
    details = [
        [
            turn.wanted,
            turn.reasoning.strip(),
            [call.text for call in turn.tool_calls],
            turn.content.strip() if turn.role == "tool" else "",
        ]
        for turn in turns
    ]
    if example.rejected:  # in one order for both, so that a pair with its sides flipped is still found
        details[-2:] = sorted(details[-2:], key=str)
    text = json.dumps([task, example.tools, details], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


class Layout(NamedTuple):
    """How the rows of one table are read. Its `repr` enters the shards' hashes, which indexes hold."""

    names: Names = ()  # of its first rows
    text_columns: Names = ()
    data_columns: Names = ()
    url_column: str | None = None
    topic_column: str | None = None
    joined: bool = False  # the text columns are one field

    def check(self, source: str) -> None:
        """Refuses a flag that names a column which the table lacks."""
        named = [("text_column", path) for path in self.text_columns]
        for flag, path in (*named, ("url_column", self.url_column), ("topic_column", self.topic_column)):
            if path and self.names and first_present([path], self.names) is None:
                raise DataError(
                    f"{source}: --{flag} names {quoted(path)}, which is not among {listed(self.names)}."
                    + did_you_mean(path, self.names)
                )
        mapping = ColumnMapping(self.data_columns)
        if self.names and mapping.paths and not mapping.applies_to(self.names):
            raise DataError(f"{source}: {mapping.why_not(self.names)}")

    def read(self, row: Mapping[str, Any], loaded: Fields | None = None) -> Fields:
        """`loaded` is the row as its own loader reads it."""
        plan = plan_of(self, tuple(row))
        fields = plan.read(row) if loaded is None or loaded.kind == TEXT else loaded
        url, topic = (_label(column, row) if column else None for column in (plan.url, plan.topic))
        return fields._replace(url=url, topic=topic, text_column=plan.cut_column)


class Plan:
    """How to read every row that has these columns."""

    def __init__(self, layout: Layout, names: Names) -> None:
        self.url = first_present([layout.url_column] if layout.url_column else _USUAL_URLS, names)
        self.topic = first_present([layout.topic_column] if layout.topic_column else _USUAL_TOPICS, names)
        self._joined = layout.joined
        self._problem = ""
        roles = {}
        try:
            mapping = ColumnMapping(layout.data_columns)
            roles = mapping.assign(names, layout.names or names)
            self._shape = Shape(names, roles, mapping)
        except DataError as error:
            self._problem = str(error).replace("Name it with", "Name the text with --text_column, or its parts with")
        self._columns = [first_present([path], names) or Column(path) for path in layout.text_columns]
        if not self._columns and "text" in roles:
            self._columns = [roles["text"]]
        is_citation = are_citations(layout.text_columns or (*layout.names, *names))
        self.is_record = layout.joined and not (roles or self._columns or layout.data_columns)
        if self.is_record:
            self._columns = list(map(Column, record_columns(names, is_citation)))
        has_fields = self.is_record or (layout.joined and len(self._columns) > 1)
        self._codes = [field_code(str(column), is_citation) for column in self._columns] if has_fields else []
        if self.is_record:
            self._kind = COLUMNS
        elif self._columns[1:] == [roles.get("chosen"), roles.get("rejected")]:
            self._kind = PAIR
        elif roles and "text" not in roles:
            self._kind = DIALOGUE
        else:
            self._kind = TEXT if len(self._columns) == 1 and not self._columns[0].inside else COLUMNS
        read = self._columns or roles.values()
        self.compared = [name for name in names if any(column.name == name for column in read)]
        self.cut_column = self._columns[0].name if self._kind == TEXT else None
        others = [name for name in names if KNOWN_TASK.fullmatch(name)] if self.is_record else names
        self._tasks = TaskColumns(() if layout.text_columns else others, {} if layout.text_columns else roles)
        self.equal = [name for name in self._tasks.names if name not in self.compared]
        self.doubtful = [] if self._columns else self._tasks.doubtful

    def read(self, row: Mapping[str, Any]) -> Fields:
        if not self._columns:
            if self._problem:
                raise DataError(self._problem)
            return self._read_dialogue(row)
        values = [column.read(row) for column in self._columns]
        cells = record_texts(values, self._codes) if self.is_record else values
        texts = [_text(cell, column) for cell, column in zip(cells, self._columns, strict=True)]
        kind = DIALOGUE if self._kind == TEXT and is_list(values[0]) else self._kind
        if self._joined or len(texts) == 1:
            parts = [number for part in zip(self._codes, map(len, texts), strict=False) for number in part]
            return Fields(prompt="\n".join(texts), kind=kind, task=task_of(self._tasks.read(row)), parts=parts or None)
        return Fields("", texts[0], texts[1], "\n".join(texts[2:]), kind)

    def _read_dialogue(self, row: Mapping[str, Any]) -> Fields:
        media: list[Any] = []
        try:
            example = self._shape.example(row)
        except DataError:
            row, media = without_media(row)
            if not media:
                raise
            example = self._shape.example(row)
        return fields_of(example, task_of(self._tasks.read(row, example), media))


plan_of = lru_cache(maxsize=1024)(Plan)


def _text(value: Any, column: Column) -> str:
    if not is_list(value):
        return text_of(value, str(column)) or ""
    items: Sequence[Any] = value
    if any(isinstance(item, Mapping) for item in items):
        items = [turn.text for turn in message_turns(items, str(column)) if turn.role != "system"]
    return "\n".join(text_of(item, str(column)) or "" for item in items)


def _label(column: Column, row: Mapping[str, Any]) -> str | None:
    with suppress(DataError):  # such a column is not the row's content, so it cannot make the row bad
        return _text(column.read(row), column)
    return None
