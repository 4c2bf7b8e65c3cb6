"""One open file: its bytes, whatever they are compressed with, and its text, whatever that is encoded in."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO, Any, TextIO

import pyarrow as pa

from data_utils.errors import DataError, quoted, summary_of
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, BeyondHeadError, Fault, Origin, Record

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
BYTE_ORDER_MARK = "\ufeff"
BLANK = " \t\n\x1a" + BYTE_ORDER_MARK  # with DOS's end-of-file mark
NOT_BLANK = re.compile(f"[^{BLANK}]")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(pa.input_stream(file, "zstd")),
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_CHUNK = 2**20
_HEAD_BYTES = 8 * _CHUNK
_SAMPLE_BYTES = 2**15
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What spreadsheets and editors save. Each rarer candidate would only make more short files be misread.
_LEGACY_ENCODINGS = (
    *("cp1250", "cp1252", "cp1254", "cp1257", "cp1258", "cp850", "iso8859-2", "iso8859-16", "mac-roman"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "shift_jis_2004", "euc_jis_2004"),
)
# A word in these has no ASCII in it, so they are no candidates where the bytes beyond it stand alone, as in "§ 12".
_OTHER_ALPHABETS = (
    "cp1251", "cp1253", "cp1255", "cp1256", "cp866", "cp874", "koi8-r", "koi8-u", "iso8859-5", "iso8859-7",
)  # fmt: skip
# Windows-1252 is by far the commonest. Left to itself, chardet finds another for one in six English tables with a "£"
# or the like.
_LEAD_OVER_WESTERN = 1.5
# No encoding has a byte below 0x30 inside a character, so text may be cut after one.
_INSIDE_A_WORD = bytes(range(0x30, 0x100))
_PASSAGE = re.compile(rb"[^\n]{0,300}[\x30-\xff]*[\x00-\x2f]?")
_MOST_KEPT_OPEN = 32
_kept_open: dict[object, io.FileIO] = {}  # by `file_stamp`


@contextmanager
def open_stream(origin: Origin) -> Iterator["Stream"]:
    """The only place where a data file is opened. Any failure to read it becomes one message."""
    try:
        with _opened(origin.path, keep=origin.options.head_only) as file:
            yield Stream(origin, file.fileno())
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise unreadable(origin.path, error) from None


@contextmanager
def _opened(path: Path, keep: bool) -> Iterator[io.FileIO]:
    """With `keep` the file stays open for the next pass, unless it changes. So a look at its head adds no open."""
    stamp = file_stamp(path)
    file = _kept_open.pop(stamp, None) or path.open("rb", buffering=0)
    try:
        yield file
    finally:
        if not (keep and stamp and _kept_open.setdefault(stamp, file) is file):
            file.close()
        if len(_kept_open) > _MOST_KEPT_OPEN:
            _kept_open.pop(next(iter(_kept_open))).close()


class _Head(io.RawIOBase):
    """The start of a file's content. It never seems to end where the file goes on."""

    def __init__(self, content: io.BufferedReader) -> None:
        self._content = content
        self._left = _HEAD_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            raise BeyondHeadError
        count = self._content.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


class Stream:
    """Each view of the file starts again from its first byte, and ends the view before it."""

    def __init__(self, origin: Origin, descriptor: int) -> None:
        self.origin = origin
        self._descriptor = descriptor
        head = os.pread(descriptor, 8, 0)
        self._decompress = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, head)), None)
        self.is_compressed = self._decompress is not None

    def stored(self) -> io.BufferedReader:
        """The bytes as they lie on the disk."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return open(self._descriptor, "rb", closefd=False)

    def content(self) -> io.BufferedReader:
        """The bytes, decompressed."""
        content = self._decompress(self.stored()) if self._decompress else self.stored()
        return io.BufferedReader(_Head(content)) if self.origin.options.head_only else content

    def need_whole(self) -> None:
        """For a reader that must pass over all of the file before it can go on."""
        if self.origin.options.head_only:
            raise BeyondHeadError

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The content, for formats that start reading at its end."""
        if not self.is_compressed:
            yield self.stored()
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self.content(), copy)
            copy.seek(0)
            yield copy

    @property
    def encoding(self) -> str:
        """Worked out on the first pass, and kept for the others."""
        origin = self.origin
        if origin.encoding is None:
            sample = self._sample()
            origin.encoding = _encoding_of(sample, origin.options.encoding)
            if not origin.encoding.startswith("utf"):
                # A short file leaves room for a wrong guess, and these show it at a glance.
                signs = "".join(sorted({char for char in sample.decode(origin.encoding, "ignore") if char > "\x7f"}))
                origin.note(f"not UTF-8, so read as {origin.encoding}, with {quoted(signs, 12)} (--data_encoding)")
        return origin.encoding

    def unusual_encoding(self) -> str | None:
        """The detected encoding, unless it is Unicode, Windows-1252 or GB18030."""
        # This is asked even if the rows are cached, when unpacking a whole file would take too long.
        encoding = _encoding_of(self._sample(chunks=4 if self.is_compressed else None), None)
        return None if encoding.startswith(("utf", "cp1252", "gb18030")) else encoding

    def _sample(self, chunks: int | None = None) -> bytes:
        """What tells the encoding: the first passages that are not ASCII, however late they come."""
        if _is_wide(head := self.content().read(4096)):
            return head
        sample = bytearray()
        try:
            for chunk in islice(_whole_words(self.content()), chunks):
                for passage in () if chunk.isascii() else filterfalse(bytes.isascii, _PASSAGE.findall(chunk)):
                    sample += passage
                    if len(sample) >= _SAMPLE_BYTES:
                        return bytes(sample)
        except BeyondHeadError:
            # A head that is UTF-8 can be read as that. Any other encoding is a guess, which the rest may change.
            if undecoded_position(sample.decode(errors="surrogateescape")) is not None:
                raise
        return bytes(sample)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """CRLF and CR are read as LF. Bytes that cannot be decoded are kept, for `undecoded` to find in their row."""
        encoding = self.encoding
        try:
            yield io.TextIOWrapper(self.content(), encoding, errors="surrogateescape")
        except UnicodeError:  # in UTF-16 and UTF-32, where such bytes cannot be kept
            raise DataError(f"{self.origin.place(self._first_undecodable_line())}: {_not_in(encoding)}.") from None

    def _first_undecodable_line(self) -> int:
        number = 1
        text = io.TextIOWrapper(self.content(), self.origin.encoding, errors="replace")
        with suppress(UnicodeError):  # the byte order mark is missing
            while chunk := text.read(_CHUNK):
                before, found, _ = chunk.partition("\ufffd")
                number += before.count("\n")
                if found:
                    break
        return number

    def lines(self) -> Iterator[tuple[int, str | Fault]]:
        """Each line of the text, after its number."""
        with self.text() as text:
            yield from numbered_lines(text)

    def row(self, values: Mapping[str, Any] | Fault, number: int, column: int | None = None) -> Record | BadRow:
        """Gives a row, or its fault, its place in this file."""
        if isinstance(values, Fault):
            return BadRow(self.origin.place(number + values.lines_down, values.column or column), values.problem)
        return self.origin.record(values, number, column)


def _encoding_of(sample: bytes, given: str | None) -> str:
    """`given` is the user's word on files that are not Unicode, so one source may mix both kinds."""
    if _is_wide(sample[:4096]) and (wide := _detect(sample, _WIDE_ENCODINGS)[0]):
        return wide
    # UTF-8 is the default and no guess. A few damaged bytes in it are bad rows, not another encoding.
    text = codecs.utf_8_decode(sample, "surrogateescape", len(sample) < _SAMPLE_BYTES)[0]
    damaged = len(re.findall("[\udc80-\udcff]", text))
    if not damaged or text.startswith(BYTE_ORDER_MARK):
        return "utf-8"
    if given or 2 * damaged <= len(re.findall(r"[^\x00-\x7f]", text)):
        return given or "utf-8"
    alphabets = _OTHER_ALPHABETS if re.search(rb"[\x80-\xff]{2}", sample) else ()
    best, confidence = _detect(sample, _LEGACY_ENCODINGS + alphabets)
    if best is None:
        return "utf-8"
    reads_alike = sample.decode(best, "replace") == sample.decode("cp1252", "replace")
    return "cp1252" if reads_alike or confidence < _LEAD_OVER_WESTERN * _detect(sample, ["cp1252"])[1] else best


def _detect(sample: bytes, candidates: Iterable[str]) -> tuple[str | None, float]:
    """The likeliest of them, if any fits, and the confidence in it."""
    import chardet  # it takes a tenth of a second, which UTF-8 files are spared

    found = chardet.detect(
        sample, include_encodings=candidates, no_match_encoding=None, prefer_superset=True, compat_names=False
    )
    return found["encoding"], found["confidence"]


def _is_wide(head: bytes) -> bool:
    """UTF-16 and UTF-32 cannot be cut at single bytes, so their sample is the file's start."""
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) > max(len(head) // 50, 1)


def _whole_words(file: IO[bytes]) -> Iterator[bytes]:
    """Chunks that end between two characters."""
    rest = b""
    while more := file.read(_CHUNK):
        chunk = rest + more
        words = chunk.rstrip(_INSIDE_A_WORD) or chunk
        rest = chunk[len(words) :]
        yield words
    yield rest


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str | Fault]]:
    """A line that is too long for a row is never held."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield number, Fault(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        else:
            yield number, line.removeprefix(BYTE_ORDER_MARK)  # on any line, in files that were joined


def filled_lines(lines: Iterable[tuple[int, str | Fault]]) -> Iterator[tuple[int, str | Fault]]:
    return ((number, line) for number, line in lines if isinstance(line, Fault) or NOT_BLANK.search(line))


def undecoded_position(text: str) -> int | None:
    """Where text that was read with `surrogateescape` has its first byte that could not be decoded."""
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def undecoded(text: str, encoding: str) -> Fault | None:
    """This check of each row is what makes decoding strict."""
    if (at := undecoded_position(text)) is None:
        return None
    return Fault(_not_in(encoding), at - text.rfind("\n", 0, at), text.count("\n", 0, at))


def _not_in(encoding: str) -> str:
    return f"this is not {encoding.upper()} text like the rest (--data_encoding names another encoding)"


def check_encoding(name: str) -> None:
    try:
        "".encode(name)  # unlike `codecs.lookup`, it also refuses codecs that are not for text
    except LookupError:
        raise DataError(f"--data_encoding {name} is not known. Examples are cp1252, gb18030 and shift_jis.") from None


def unreadable(path: Path, error: Exception) -> DataError:
    return DataError(
        f"{path} cannot be read ({summary_of(error)}). Check that the file is whole and that you may read it."
    )


def file_stamp(path: Path) -> tuple[int, ...] | None:
    """Any write changes it, as no program can set a file's change time back. None for a file that is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def format_suffix(path: Path) -> str:
    """The suffix under any of compression, in lower case."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()
