"""Divides sources into blocks. Workers read plain JSON Lines in place; all else is streamed into the work folder."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from data_utils.common.progress import with_progress
from data_utils.dedup import store
from data_utils.dedup.kernels.codes import DIALOGUE
from data_utils.dedup.rows.blocks import Block, LineBlock, OverlongLine, ReadBlock, TableBlock, table_bytes
from data_utils.dedup.rows.fields import Fields, Layout, fields_of, plan_of
from data_utils.dedup.rows.item_columns import question_in
from data_utils.dedup.rows.layouts import fitted_layout
from data_utils.dedup.rows.media import without_media
from data_utils.dedup.rows.tasks import task_columns, task_of
from data_utils.errors import DataError, listed, printable, quoted
from data_utils.examples.cells import plain
from data_utils.examples.columns import ColumnMapping
from data_utils.examples.conversation import Example
from data_utils.examples.refused_columns import REFUSED_COLUMNS
from data_utils.examples.shape import Shape
from data_utils.readers.columnar import ColumnarReader
from data_utils.readers.files import Part
from data_utils.readers.json_blocks import block_contents, block_ranges, json_line
from data_utils.readers.json_files import JsonReader
from data_utils.readers.records import BadRow
from data_utils.readers.streams import Stream, open_stream
from data_utils.sources.base import Source
from data_utils.sources.local import FileSource, TabularSource

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**23
_BLOCKS_PER_FILE = 512  # a larger file gets larger blocks
_MOST_GROWTH = 8
Item = TypeVar("Item")


class Entry(NamedTuple):
    """A row on its way into a `ReadBlock`."""

    fields: Fields = Fields()
    line: str | None = None  # its JSON
    problem: str | None = None


def source_blocks(source: Source, layout: Layout, folder: str, for_evaluation: bool) -> Iterator[Block]:
    """Of the split that training would use, or evaluation. Such rows need not have the columns that are named."""
    if not isinstance(source, FileSource):
        is_held_out = for_evaluation and any(True for _ in source.samples(True))
        first = next(iter(source.samples(is_held_out)), None)
        columns = tuple(name for name in first if isinstance(name, str)) if isinstance(first, Mapping) else ()
        layout = fitted_layout(layout._replace(names=columns), source.name, for_evaluation)
        if isinstance(source, TabularSource) and not for_evaluation:
            _log_columns(source.name, layout._replace(data_columns=tuple(_pairs_of(source.columns))))
        entries = _loaded_entries(source, is_held_out, layout)
        if for_evaluation and isinstance(source, TabularSource) and _lacks_prompt(layout):
            samples = enumerate(source.samples(is_held_out), start=1)
            entries = (_item_entry(row, layout, source.place(row, number, is_held_out)) for number, row in samples)
        yield from spooled(entries, source.name, folder)
        return
    train, held_out, unused = source.splits
    parts = [*held_out, *unused] if for_evaluation and held_out else train
    if others := [part for part in (*train, *held_out, *unused) if part not in parts]:
        names = listed([f"{part.path.name} {part.sheet or ''}".strip() for part in others], 3)
        logger.warning(
            "%s: %s is another split, and is passed over. Name a file to include it.", printable(source.name), names
        )
    for part in parts:
        fitted = fitted_layout(layout._replace(names=source.names_in(part)), str(part.path), for_evaluation)
        if part is parts[0] and not for_evaluation:
            _log_columns(source.name, fitted)
        if for_evaluation and _lacks_prompt(fitted):
            with open_stream(part) as stream:
                entries = (_item_entry(row, fitted, row.place) for row in part.rows(stream))
                yield from spooled(entries, str(part.path), folder)
        else:
            yield from _part_blocks(part, fitted, folder)
        for note in part.notes:
            logger.info("%s: %s", printable(str(part.path)), note)


def _log_columns(source: str, layout: Layout) -> None:
    plan = plan_of(layout, layout.names)
    ignored = [name for name in layout.names if name not in (*plan.compared, *plan.equal, *plan.doubtful)]
    if plan.compared and (plan.equal or ignored or plan.doubtful):
        text = f"compares {listed(plan.compared)}"
        text += f" as text, requires equal {listed(plan.equal)}" if plan.equal else ""
        text += f"{',' * bool(plan.equal)} and ignores {listed(ignored)}" if ignored else ""
        if plan.doubtful:
            text += (
                f". A passage in {listed(plan.doubtful)} counts, as does a topic or the like in a row with no answer"
            )
        logger.info("%s: %s. --text_column names others.", printable(source), text)


def _pairs_of(mapping: ColumnMapping) -> Iterator[str]:
    return (f"{role}={path}" for role, paths in mapping.paths.items() for path in paths)


def _lacks_prompt(layout: Layout) -> bool:
    """Whether neither a flag nor the usual names tell how to read the table."""
    if layout.text_columns or layout.joined or not layout.names:
        return False
    mapping = ColumnMapping(layout.data_columns)
    try:
        Shape(layout.names, mapping.assign(layout.names, layout.names), mapping)
    except DataError:
        return True
    return False


def _item_entry(row: Any, layout: Layout, place: str) -> Entry:
    """An evaluation set is read whatever its columns are called, since the flags that name them are the inputs'."""
    entry = _entry(row, layout, place)
    if entry.problem is None or not isinstance(row, Mapping):
        return entry
    if question := question_in(row):
        return Entry(Fields(prompt=question, kind=DIALOGUE), json_line(row))
    return Entry(problem=f'{place}: no question was found among {listed(list(row))}; call its column "question"')


def _part_blocks(part: Part, layout: Layout, folder: str) -> Iterator[Block]:
    source = str(part.path)
    with open_stream(part) as stream:
        reader = part.reader_of(stream)
        if isinstance(reader, ColumnarReader) and not part.has_trees:
            for number, batches in enumerate(_grouped(reader.batches(stream), lambda batch: batch.nbytes)):
                content = table_bytes(pa.Table.from_batches(batches))
                yield TableBlock(_spool(content, folder), layout, source, number > 0)
        elif (
            isinstance(reader, JsonReader) and reader.is_divisible and stream.encoding == "utf-8" and not part.has_trees
        ):
            yield from _line_blocks(stream, layout, folder)
        else:
            yield from spooled((_entry(row, layout, row.place) for row in part.rows(stream)), source, folder)


def _line_blocks(stream: Stream, layout: Layout, folder: str) -> Iterator[Block]:
    path = stream.origin.path
    growth = min(math.ceil(path.stat().st_size / BLOCK_BYTES / _BLOCKS_PER_FILE), _MOST_GROWTH)
    pieces: Iterator[bytes | range | None]
    if stream.is_compressed:
        pieces = block_contents(stream.content(), BLOCK_BYTES)
    else:
        pieces = block_ranges(stream.stored(), BLOCK_BYTES * growth)
    for number, piece in enumerate(pieces):
        if piece is None:
            yield OverlongLine("", layout, str(path), number > 0)
        elif isinstance(piece, range):
            yield LineBlock(str(path.resolve()), layout, str(path), number > 0, piece.start, piece.stop)
        else:
            yield LineBlock(_spool(piece, folder), layout, str(path), number > 0)


def _loaded_entries(source: Source, held_out: bool, layout: Layout) -> Iterator[Entry]:
    for number, sample in enumerate(source.samples(held_out), start=1):
        place = source.place(sample, number, held_out)
        if layout.text_columns:
            yield _entry(sample, layout, place)
            continue
        try:
            example, loaded = _load(source, sample)
        except DataError as error:
            is_record = layout.joined and isinstance(sample, Mapping)  # which has no prompt
            yield _entry(sample, layout, place) if is_record else Entry(problem=f"{place}: {error}")
            continue
        if not isinstance(sample, Mapping):
            prompt = [turn.message() for turn in example.prompt]
            sample = {"prompt": prompt, "chosen": example.chosen_text, "rejected": example.rejected_text}
        yield _entry(sample, layout, place, loaded)


def _load(source: Source, sample: Any) -> tuple[Example, Fields]:
    """Rows are only compared here, so one is not refused for what a model cannot be given."""
    try:
        example = source.example(sample)
        return example, _fields_with_task(source, sample, example)
    except DataError:
        if not isinstance(sample, Mapping):
            raise
        row, media = without_media(sample)
        bare = {name: None if plain(str(name)) in REFUSED_COLUMNS else value for name, value in row.items()}
        example = source.example(bare)
        return example, _fields_with_task(source, row, example, media)


def _fields_with_task(source: Source, sample: Any, example: Example, media: Sequence[Any] = ()) -> Fields:
    if not isinstance(sample, Mapping):
        return fields_of(example)
    roles = tuple(source.shape(sample).roles.items()) if isinstance(source, TabularSource) else None
    columns = task_columns(tuple(name for name in sample if isinstance(name, str)), roles)
    return fields_of(example, task_of(columns.read(sample, example), media))


def _entry(row: Any, layout: Layout, place: str, loaded: Fields | None = None) -> Entry:
    if isinstance(row, BadRow):
        return Entry(problem=str(row))
    try:
        return Entry(layout.read(row, loaded), json_line(row))
    except DataError as error:
        return Entry(problem=f"{place}: {error}")


def example_entries(source: Source, held_out: bool) -> Iterator[Entry]:
    """For training, which needs no rows back. It reports the bad ones itself."""
    for sample, example in source.examples(held_out):
        yield Entry() if isinstance(example, BadRow) else Entry(_fields_with_task(source, sample, example))


def spooled(entries: Iterable[Entry], source: str, folder: str) -> Iterator[Block]:
    """Writes the rows into the work folder, a block at a time."""

    def size(entry: Entry) -> int:
        return 50 + max(len(entry.line or ""), sum(map(len, entry.fields[:4])))

    for group in _grouped(with_progress(entries, f"reading {quoted(source, 30)}"), size):
        yield ReadBlock(_spool(ReadBlock.content_of(*zip(*group, strict=True)), folder), Layout(), source)


def _grouped(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[Sequence[Item]]:
    group = []
    total = 0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= BLOCK_BYTES:
            yield group
            group = []
            total = 0
    if group:
        yield group


def _spool(content: Any, folder: str) -> str:
    url = f"{folder}/blocks/{hashlib.sha256(content).hexdigest()[:32]}"
    if not store.exists(url):
        store.write_bytes(url, content)
    return url
