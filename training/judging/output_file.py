"""The file that --output names: checked before any work, and written whole or not at all."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from training.config.judging import JudgingSettings
from training.config.yaml_files import full_path
from training.errors import UserError

FORMAT_VERSION = 1


def check_output(settings: JudgingSettings, inputs: Iterable[str | Path], suffixes: tuple[str, ...] = ("",)) -> None:
    if not settings.output:
        return
    name, path = settings.output, Path(full_path(settings.output))
    if not name.lower().endswith(suffixes):
        raise UserError(f"--output {name} must end in {' or '.join(suffixes)}, which is what it will hold.")
    if any(Path(full_path(str(source))) == path for source in inputs):
        raise UserError(f"--output {name} would replace an input. Choose another name.")
    if path.exists() and not path.is_file():
        raise UserError(f"--output {name} is not a file. Choose another name.")
    if path.exists() and not settings.overwrite:
        raise UserError(f"{name} exists. Choose another --output, or pass --overwrite to replace it.")
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{folder} is not a folder that can be written. Choose another --output.")


def writing(name: str) -> AbstractContextManager[IO[bytes]]:
    from data_utils.dedup.rows.outputs import publishing  # slow to import, and the checks do not need it

    return publishing(Path(full_path(name)))
