"""Tells a mistyped folder from the name of a model on the Hub."""

import os
import re
from pathlib import Path

from data_utils.errors import DataError

_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_missing_folder(name: str) -> bool:
    """Whether there is no such folder, and the Hub can have no model of that name either."""
    return not (Path(os.path.expanduser(name)).is_dir() or _MODEL_NAME.fullmatch(name))


def check_encoder_folder(name: str | None, flag: str) -> None:
    """Before sentence-transformers is imported to find the same."""
    if name and is_missing_folder(name):
        raise DataError(f"The encoder {name} cannot be loaded: it is no folder and no Hub name. Check {flag}.")
