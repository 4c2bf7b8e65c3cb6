"""What reaches the terminal: our own lines from rank 0, and from the libraries only their errors."""

import copy
import io
import logging
import os
import re
import sys
import traceback
import warnings
from numbers import Number
from types import TracebackType
from typing import TextIO

from tqdm import tqdm

from data_utils.common.credentials import masked
from data_utils.errors import harmless, on_one_line, safe_line

_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
_COLOURED = re.compile(r"(\x1b\[1;32m)([^\x1b]*)(\x1b\[0m)")  # as `prepare` marks the tokens in the loss


class _Formatter(logging.Formatter):
    """Every log line passes here, so this is where passwords are masked and control characters escaped."""

    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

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


class _AboveTheBar(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def say(message: object, stream: TextIO | None = None) -> None:
    """Prints one line that may hold names of the user's."""
    print(safe_line(str(message)), file=stream)


def _print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    print(harmless(masked("".join(traceback.format_exception(kind, error, frames)))), end="", file=sys.stderr)


def set_up_console(stream: TextIO, verbose: bool, colour: bool = False) -> None:
    """`colour` lets the marks of `prepare` through."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # users' text is shown, whatever the terminal's encoding
    handler = _AboveTheBar(stream)
    handler.setFormatter(_Formatter(colour))
    speaks = os.environ.get("RANK", "0") == "0"
    for name in ("training", "data_utils", "d3"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel((logging.DEBUG if verbose else logging.INFO) if speaks else logging.ERROR)
    if not verbose:
        warnings.simplefilter("ignore")
        for name, value in _QUIET_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
