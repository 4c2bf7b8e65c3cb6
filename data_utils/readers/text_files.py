"""Text files in any encoding, read in lines of bounded length."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TextIO

from data_utils.errors import DataError
from data_utils.readers.charsets import detect_encoding
from data_utils.readers.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Part, Record, undecoded_position
from data_utils.readers.streams import open_bytes

BYTE_ORDER_MARK = "\ufeff"
BLANK = " \t\n\x1a" + BYTE_ORDER_MARK  # with DOS's end-of-file mark


class TextPart(Part):
    @cached_property
    def encoding(self) -> str:
        encoding = detect_encoding(self.path, self.options.encoding)
        if not encoding.startswith("utf"):
            self.note(f"not UTF-8, so read as {encoding} (--data_encoding)")
        return encoding

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """CRLF and CR are read as LF. Bytes that cannot be decoded are kept, for `undecoded` to find in their row."""
        encoding = self.encoding
        with open_bytes(self.path) as file:
            try:
                yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
            except UnicodeError as error:
                raise DataError(f"{self.path} is not valid {encoding} ({error}). Save it again as UTF-8.") from None

    def lines(self) -> Iterator[tuple[int, str | BadRow]]:
        with self.open_text() as file:
            number = 0
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                    yield number, BadRow(self.place(number), TOO_LARGE)
                    while line and not line.endswith("\n"):
                        line = file.readline(2**20)
                else:
                    yield number, line.removeprefix(BYTE_ORDER_MARK)  # on any line, in files that were joined

    def undecoded(self, text: str, number: int, column: object = None) -> BadRow | None:
        if (position := undecoded_position(text)) is None:
            return None
        problem = f"this is not {self.encoding.upper()} text like the rest (--data_encoding names another encoding)"
        return BadRow(self.place(number, position + 1 if column is None else column), problem)


class PlainLines(TextPart):
    """A `.txt` file: each line is a row with the one column `text`."""

    def __iter__(self) -> Iterator[Record | BadRow]:
        for number, line in self.lines():
            if isinstance(line, BadRow):
                yield line
            elif line.strip(BLANK):
                yield self.undecoded(line, number) or self.record({"text": line.removesuffix("\n")}, number)
