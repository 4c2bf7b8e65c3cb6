"""JSON Lines files of prompt/chosen/rejected, plain or gzipped."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.raw_datasets import PromptRawDataset

_GZIP_MAGIC = b"\x1f\x8b"
_ROW_SHAPE = 'Each line must be one object such as {"prompt": "...", "chosen": "...", "rejected": "..."}.'


class _Row(dict[str, Any]):
    """A row that remembers its line, for error messages."""

    line: int


class JsonLinesRows:
    """A file's rows, read from disk anew on every pass so that no process holds them all."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            with self.path.open("rb") as file:
                lines = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
                for number, line in enumerate(lines, start=1):
                    text = self._decode(line, number)
                    if text.strip():
                        yield self._parse(text, number)
        except (OSError, EOFError, zlib.error) as error:
            raise _unreadable(self.path, error) from None

    def _decode(self, line: bytes, number: int) -> str:
        # NUL is valid UTF-8 but never valid JSON; it is how UTF-16 without a byte order mark looks.
        if b"\0" not in line:
            try:
                return line.decode("utf-8-sig")
            except UnicodeDecodeError:
                pass
        raise DataError(f"{self.path}, line {number}: this is not UTF-8 text. Save the file as JSON Lines in UTF-8.")

    def _parse(self, text: str, number: int) -> _Row:
        where = f"{self.path}, line {number}"
        try:
            value = json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            if number == 1 and text.strip() in ("[", "{"):
                raise DataError(f"{self.path} is one JSON document, not JSON Lines. {_ROW_SHAPE}") from None
            if text[error.pos - 1 : error.pos] == "\r":
                raise DataError(f"{where}: rows end in a bare carriage return. Save it with LF or CRLF.") from None
            raise DataError(f"{where}, column {error.colno}: not valid JSON ({error.msg}). {_ROW_SHAPE}") from None
        except (RecursionError, ValueError):
            raise DataError(f"{where}: a value is too long or nested too deeply to read. {_ROW_SHAPE}") from None
        if not isinstance(value, dict):
            raise DataError(f"{where}: found a JSON {type(value).__name__}, not an object. {_ROW_SHAPE}")
        if "prompt" not in value or ("rejected" in value and "chosen" not in value):
            missing = "chosen" if "prompt" in value else "prompt"
            raise DataError(f'{where}: no "{missing}" among the keys {json.dumps(list(value)[:10])}. {_ROW_SHAPE}')
        row = _Row(value)
        row.line = number
        return row


class JsonLinesDataset(PromptRawDataset):
    def __init__(self, output_path: str, seed: int, local_rank: int, dataset_name: str) -> None:
        super().__init__(output_path, seed, local_rank, dataset_name)
        self.path = Path(os.path.expanduser(dataset_name))
        self.raw_datasets = {"train": JsonLinesRows(self.path)}

    def _locate(self, sample: Any, number: int) -> str:
        return f"{self.path}, line {sample.line}"

    def _fingerprint(self) -> str:
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise _unreadable(self.path, error) from None


def _unreadable(path: Path, error: Exception) -> DataError:
    return DataError(f"{path} cannot be read ({error}). Check that the file is whole and that you may read it.")
