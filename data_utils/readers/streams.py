"""Opens a file's bytes, whatever it is compressed with. The content decides, not the name."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from data_utils.errors import DataError, summary_of

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(
        pa.CompressedInputStream(file, "zstd")
    ),
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


@contextmanager
def open_bytes(path: Path, seekable: bool = False) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            head = file.peek(8)
            decompress = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, head)), None)
            stream = stack.enter_context(decompress(file)) if decompress else file
            if decompress and seekable:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                stream = copy
            yield stream
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> DataError:
    return DataError(
        f"{path} cannot be read ({summary_of(error)}). Check that the file is whole and that you may read it."
    )


def format_suffix(path: Path) -> str:
    """The suffix under any of compression, in lower case."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def check_encoding(name: str) -> None:
    try:
        codecs.lookup(name)
        "".encode(name)  # refuses codecs that are not for text
    except LookupError:
        raise DataError(f"--data_encoding {name} is not known. Examples are cp1252, gb18030 and shift_jis.") from None
