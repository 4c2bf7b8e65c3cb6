"""What reaches the terminal has its passwords masked and its control characters escaped."""

import copy
import logging
import re
import sys
import textwrap
import traceback
from numbers import Number
from types import TracebackType
from typing import TextIO

from tqdm import tqdm

from data_utils.errors import harmless, masked, on_one_line, safe_line
from training.launcher import place

_COLOURED = re.compile(r"(\x1b\[1;32m)([^\x1b]*)(\x1b\[0m)")  # as `prepare` marks the tokens in the loss


class LogHandler(logging.StreamHandler[TextIO]):
    """Every log line passes here, so this is where passwords are masked and control characters escaped."""

    def __init__(self, stream: TextIO, colour: bool) -> None:
        """`colour` lets the marks of `prepare` through."""
        super().__init__(stream)
        self._colour = colour

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream):  # above the progress bar
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        record = copy.copy(record)
        # A line break in the format is ours, and one in a value is not. A bare "%s" stands for finished lines.
        if isinstance(record.args, tuple) and record.msg != "%s":
            record.args = tuple(map(_as_value, record.args))
        text = masked(super().format(record))
        pieces = _COLOURED.split(text) if self._colour else [text]
        text = "".join(piece if at % 2 else harmless(piece) for at, piece in enumerate(pieces))
        return ("warning: " if record.levelno >= logging.WARNING else "") + text


def _as_value(value: object) -> object:
    is_plain = isinstance(value, Number) or str(value).isprintable()
    return value if is_plain else on_one_line(masked(str(value)))


def say(message: object, stream: TextIO | None = None) -> None:
    """Prints one line that may hold names of the user's."""
    print(safe_line(str(message)), file=stream)


def print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """For `sys.excepthook`: a traceback may quote a password too. Among several ranks, each line names its own."""
    text = harmless(masked("".join(traceback.format_exception(kind, error, frames))))
    if place().size > 1:
        text = textwrap.indent(text, f"[rank{place().rank}]: ")
    print(text, end="", file=sys.stderr)
