"""Who may read what we write: working copies of the data are the owner's alone, and a result follows its inputs."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


def make_private_folder(folder: Path) -> None:
    """Makes it and its missing parents. A folder that is there already may be the user's, and keeps its mode."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_private_folder(folder.parent)
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        set_mode(folder, PRIVATE_FOLDER)


def create_private_file(path: Path) -> IO[bytes]:
    """Private from its first moment: whoever opened it before a `chmod` could go on reading."""
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE))  # noqa: SIM115
    set_mode(path, PRIVATE_FILE)
    return file


def create_result_file(path: Path, inputs: Iterable[Path]) -> None:
    """A new, empty file that nobody may read who cannot read `inputs`."""
    path.unlink(missing_ok=True)
    create_private_file(path).close()
    set_mode(path, result_mode(None, inputs, path.stat().st_gid))


def make_private(path: Path) -> None:
    """A file of ours, or a folder with all that it holds. Links are not followed."""
    with suppress(OSError):  # it may be another user's, or have gone meanwhile
        mode = path.lstat().st_mode
        if mode & 0o077 and not stat.S_ISLNK(mode):
            path.chmod(mode & 0o700)
        if stat.S_ISDIR(mode):
            for entry in path.iterdir():
                make_private(entry)


def set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def result_mode(replaced: Path | None, inputs: Iterable[Path], group: int) -> int:
    """The mode of a new file of `group`: nobody may read it who cannot read the inputs, or the file it replaces."""
    umask = os.umask(0o077)  # it can only be read by setting it
    os.umask(umask)
    mode = 0o666 & (replaced.stat().st_mode if replaced and replaced.exists() else ~umask)
    for status in (path.stat() for path in (replaced, *inputs) if path and path.exists()):
        others_read = status.st_mode & stat.S_IROTH
        group_reads = status.st_mode & stat.S_IRGRP and (status.st_gid == group or others_read)
        mode &= 0o600 | (0o060 if group_reads else 0) | (0o006 if others_read else 0)
    return mode
