"""The one place where the command changes process-wide settings. The library changes none."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from training.cli.console import log_handler, print_traceback

# The libraries read these when they are imported, which is after this set-up.
_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def set_up_process(log_stream: TextIO, verbose: bool, colour: bool = False) -> None:
    """Every command calls this once, when its flags have been parsed and before it imports torch."""
    _set_up_output(log_stream, verbose, colour)
    if not verbose:
        _quieten_libraries()


def _set_up_output(log_stream: TextIO, verbose: bool, colour: bool) -> None:
    """Rank 0 logs our own lines, and the other ranks only their errors."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = print_traceback
    for stream in (sys.stdout, log_stream):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # users' text is shown, whatever the terminal's encoding
    level = logging.DEBUG if verbose else logging.INFO
    handler = log_handler(log_stream, colour)
    for name in ("training", "data_utils", "d3"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _quieten_libraries() -> None:
    warnings.simplefilter("ignore")
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


@contextmanager
def ending_quietly_on_a_closed_pipe() -> Iterator[None]:
    """For output that may go to `| head`, whose end is no failure."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would meet the error again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
