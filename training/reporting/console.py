"""What reaches the terminal: our own lines from rank 0, and from the libraries only their errors."""

import io
import logging
import os
import warnings
from typing import TextIO

from tqdm import tqdm

_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + super().format(record)


class _AboveTheBar(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def set_up_console(stream: TextIO, verbose: bool) -> None:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # users' text is shown, whatever the terminal's encoding
    handler = _AboveTheBar(stream)
    handler.setFormatter(_Formatter())
    speaks = os.environ.get("RANK", "0") == "0"
    for name in ("training", "data_utils", "d3"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel((logging.DEBUG if verbose else logging.INFO) if speaks else logging.ERROR)
    if not verbose:
        warnings.simplefilter("ignore")
        for name, value in _QUIET_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
