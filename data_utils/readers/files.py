"""From a path, folder or glob to the parts that hold its rows, sorted into a train and an eval split."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress, takewhile
from pathlib import Path
from typing import NamedTuple, Protocol

from data_utils.errors import DataError, summary_of
from data_utils.readers.artifacts import is_artifact, is_artifact_folder
from data_utils.readers.columnar import COLUMNAR_STARTS, ColumnarReader
from data_utils.readers.delimited import DelimitedReader, PlainReader
from data_utils.readers.json_files import JsonReader
from data_utils.readers.records import BadRow, Origin, ReadOptions, Record, Rows
from data_utils.readers.streams import BLANK, COMPRESSION_SUFFIXES, Stream, format_suffix, open_stream
from data_utils.readers.trees import is_tree_row, tree_rows

_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (*_JSON, ".csv", ".tsv", ".txt")
_COLUMNAR = (".parquet", ".pq", ".arrow", ".feather")
DATA_SUFFIXES = (*_TEXT, *_COLUMNAR, ".xlsx", ".xlsm")
# Validation before test, so that a test split stays unseen where there are both.
EVAL_SPLITS = ("validation", "valid", "val", "eval", "dev", "test")
SPLIT_WORD = re.compile("|".join(["train(ing)?", *EVAL_SPLITS]), re.IGNORECASE)
_SPLIT_WORDS = {"training": "train", "trainset": "train", "testing": "test", "testset": "test", "evaluation": "eval"}
_FILLER_WORDS = {"of", "data", "set", "split", *(suffix[1:] for suffix in (*DATA_SUFFIXES, *COMPRESSION_SUFFIXES))}
_METADATA_FILES = ("metadata.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_BAD_ROWS_LOOKED_PAST = 100
_ZIP_START = b"PK\x03\x04"
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Office file. Save it as .xlsx without a password, or as CSV",
    b"%PDF": "is a PDF. Extract its text first",
    **{bytes([0x80, version]): "is a pickle, which is never loaded. Save it as Parquet" for version in range(2, 6)},
}


class Reader(Protocol):
    """One format. It is made on a file's first pass, and keeps what it has learnt about that file for the others."""

    def rows(self, stream: Stream) -> Rows: ...


@dataclass(eq=False)
class Part(Origin):
    """One file, or one sheet of a workbook. Each pass opens it once and reads it anew, so no process holds its rows."""

    reader: Reader | None = None
    has_trees: bool | None = None  # whether its rows are joined from messages; known once it has been read

    def __iter__(self) -> Rows:
        with open_stream(self) as stream:
            yield from self.rows(stream)

    def rows(self, stream: Stream) -> Rows:
        """One pass over the file, which is open already."""
        rows = self.reader_of(stream).rows(stream)
        head: list[Record | BadRow] = []
        for row in rows:
            head.append(row)
            if isinstance(row, Record) or len(head) == _BAD_ROWS_LOOKED_PAST:
                break
        first = head[-1] if head else None
        is_mapped = self.options.is_mapped
        self.has_trees = isinstance(first, Record) and is_tree_row(first) and not (is_mapped and is_mapped(list(first)))
        if not self.has_trees:
            return chain(head, rows)
        stream.need_whole()
        return tree_rows(chain(head, rows), self)

    def select(self, wanted: Iterator[int]) -> Rows:
        """Takes one flag from `wanted` for each of its rows, and no more."""
        with open_stream(self) as stream:
            reader = self.reader_of(stream)
            if isinstance(reader, JsonReader) and self.has_trees is False:
                yield from reader.select(stream, wanted)
            else:
                yield from compress(self.rows(stream), wanted)

    def reader_of(self, stream: Stream) -> Reader:
        """The file's content counts for more than its name."""
        if self.reader is None and _is_workbook(stream):
            sheets = _sheets(stream)
            if len(sheets) != 1:  # the splits were settled by the file's name
                raise DataError(f"{self.path} is a workbook with {len(sheets)} tables. Name it .xlsx.")
            vars(self).update(vars(sheets[0]))
        self.reader = self.reader or _choose_reader(stream)
        return self.reader


def open_file(path: Path, options: ReadOptions) -> list[Part]:
    """The file, or each of its sheets. It is opened now only if its name leaves room for sheets."""
    part = Part(path, options)
    if format_suffix(path) in _TEXT + _COLUMNAR:
        return [part]
    with open_stream(part) as stream:
        return _sheets(stream) if _is_workbook(stream) else [part]


def _is_workbook(stream: Stream) -> bool:
    return stream.content().read(4) == _ZIP_START


def _sheets(stream: Stream) -> list[Part]:
    stream.need_whole()  # a workbook keeps all its texts in one table
    from data_utils.readers.workbooks import find_tables  # openpyxl is slow to import

    book = stream.origin
    sheets = [Part(book.path, book.options, table.title, "row", reader=table) for table in find_tables(stream)]
    for first in sheets[:1]:
        first.notes = book.notes
    return sheets


def _choose_reader(stream: Stream) -> Reader:
    path = stream.origin.path
    head = stream.content().read(8)
    for magic, problem in _REFUSED.items():
        if head.startswith(magic):
            raise DataError(f"{path} {problem}.")
    if head.startswith(COLUMNAR_STARTS):
        return ColumnarReader()
    suffix = format_suffix(path)
    if suffix in DATA_SUFFIXES and suffix not in _TEXT:
        raise DataError(f"{path} does not start as a {suffix} file does. Check that it was copied or fetched whole.")
    with stream.text() as text:
        is_json = suffix in _JSON or re.match(r'(\[\s*)?\{\s*"', text.read(4096).lstrip(BLANK))
    if is_json:
        return JsonReader(stream)
    table = DelimitedReader(stream)
    # Excel's "Unicode Text" is a table named .txt.
    return table if suffix != ".txt" or table.looks_like_a_table() else PlainReader()


class FoundFile(NamedTuple):
    path: Path
    name: str  # below the folder or the glob's start; its words tell the split

    def identity(self, encoding: str | None) -> list[object]:
        """All that decides its rows and their split, from one open. Checkpoints hold a hash of it."""
        with open_stream(Origin(self.path)) as stream:
            digest = hashlib.file_digest(stream.stored(), "sha256").hexdigest()
            is_text = not stream.content().read(8).startswith((_ZIP_START, *COLUMNAR_STARTS, *_REFUSED))
            # Release 0.1.0 garbled such a file as Windows-1252, so what it cached or trained on is other data.
            unusual = stream.unusual_encoding() if is_text and not encoding else None
        return [digest, format_suffix(self.path), split_named_by(self.name), *([unusual] if unusual else [])]


class Splits(NamedTuple):
    train: list[Part]
    held_out: list[Part]
    unused: list[Part]


class SplitName(NamedTuple):
    split: str
    alone: bool  # the name says nothing else


def find_files(name: str, outputs: Collection[Path] = ()) -> tuple[list[FoundFile], list[str]]:
    """The data files that a name stands for, in a fixed order, and the names of the other files there.

    A folder or a glob never stands for the files of a run, a model or an index, nor for the resolved `outputs`.
    """
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return [FoundFile(path, "")], []
    search = _Search(outputs)
    if path.is_dir():
        files = search.in_folder(path)
    elif path.exists():
        raise DataError(f"{name} is not a regular file. The data is read more than once, so save it to one first.")
    else:
        files = search.matching(path)
        path = Path(os.path.commonpath([file.parent for file in files] or [path]))
    if not files:
        raise DataError(f"{name} holds or matches no data files ({', '.join(DATA_SUFFIXES)}). Check --data_path.")
    return [FoundFile(file, str(file.relative_to(path))) for file in files], [other.name for other in search.others]


def split_named_by(name: str) -> SplitName | None:
    """The split that the innermost part of a path names, at its start or its end."""
    for piece in reversed(Path(name.lower()).parts):
        words = [_SPLIT_WORDS.get(word, word) for word in re.findall(r"[a-z]+", piece) if word not in _FILLER_WORDS]
        splits = {word for word in words[:1] + words[-1:] if word == "train" or word in EVAL_SPLITS}
        if len(splits) == 1:
            return SplitName(splits.pop(), alone=len(words) == 1)
    return None


def open_splits(files: Sequence[FoundFile], options: ReadOptions) -> Splits:
    """Files and sheets named like an eval split are one, unless there is nothing else to train on."""
    names = {
        part: split_named_by(f"{file.name or '.'}/{part.sheet or ''}")
        for file in files
        for part in open_file(file.path, options)
    }
    # "dev_questions" is a split beside "train_questions", but only a topic beside "billing".
    has_train = any(name and name.split == "train" for name in names.values())
    groups: dict[str, list[Part]] = {}
    for part, name in names.items():
        groups.setdefault(name.split if name and (name.alone or has_train) else "train", []).append(part)
    if "train" not in groups:
        return Splits(list(names), [], [])
    held_out, *unused = [groups[name] for name in EVAL_SPLITS if name in groups] or [[]]
    return Splits(groups["train"], held_out, [part for parts in unused for part in parts])


@dataclass
class _Search:
    """Finds data files, and keeps in `others` what it passes over."""

    outputs: Collection[Path]
    others: list[Path] = field(default_factory=list)

    def matching(self, pattern: Path) -> list[Path]:
        """Leaves out our files, and our folders that only a wildcard has led to."""
        named = len(list(takewhile(lambda part: not {*"*?["} & {*part}, pattern.parts)))
        is_left_out = cache(lambda path: len(path.parts) > named and path.is_dir() and is_artifact_folder(path))
        kept = []
        left_out = set()
        for match in sorted(map(Path, glob.glob(str(pattern), recursive=True))):  # noqa: PTH207 (it may be absolute)
            if folder := next(filter(is_left_out, (*reversed(match.parents), match)), None):
                left_out.add(folder)
            elif match.is_file() and self._is_ours(match):
                left_out.add(match)
            else:
                kept.append(match)
        found = [match for match in kept if match.is_file()]
        files = self._data_files(found) if any(map(_is_data, found)) else found
        self.others += sorted(left_out)
        for folder in filter(Path.is_dir, () if "**" in str(pattern) else kept):
            files += self.in_folder(folder)
        return files

    def in_folder(self, folder: Path) -> list[Path]:
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return _saved_by_datasets(folder)
        try:
            entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$", "__MACOSX")))
        except OSError as error:
            raise DataError(f"The folder {folder} cannot be read ({error.strerror}).") from None
        files = []
        for entry in entries:
            if is_artifact_folder(entry) if entry.is_dir() else _is_data(entry) and self._is_ours(entry):
                self.others.append(entry)
            elif not entry.is_dir():
                files.append(entry)
            elif not folder.resolve().is_relative_to(entry.resolve()):
                files += self.in_folder(entry)
        return self._data_files(files)

    def _is_ours(self, path: Path) -> bool:
        return (bool(self.outputs) and path.resolve() in self.outputs) or is_artifact(path)

    def _data_files(self, paths: Sequence[Path]) -> list[Path]:
        paths = [path for path in paths if path.name not in _METADATA_FILES]
        data = [path for path in paths if _is_data(path) and not path.name.lower().startswith(("readme", "license"))]
        # Beside other data, a .txt file is more likely a note than a corpus.
        data = [path for path in data if format_suffix(path) != ".txt"] or data
        taken = set(data)
        self.others += [path for path in paths if path not in taken]
        return data


def _saved_by_datasets(folder: Path) -> list[Path]:
    """A `save_to_disk` folder lists its files; others in it are left-overs of `map`."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{folder}/state.json cannot be read ({summary_of(error)}). Save the data set again.") from None


def _is_data(path: Path) -> bool:
    return format_suffix(path) in DATA_SUFFIXES
