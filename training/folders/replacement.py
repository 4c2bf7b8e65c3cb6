"""A run that works in the hidden subfolder of the one that it will replace."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from data_utils.common.output_files import beside
from training.folders import layout
from training.folders.files import files_below, remove_files
from training.folders.ownership import own_files
from training.folders.swap import swap


def is_under_way(home: Path) -> bool:
    """Whether a replacement has begun in `home`. It may be running, or have stopped."""
    return (home / layout.NEW_RUN / layout.IDENTITY).exists()


def replacement_files(home: Path) -> set[str]:
    """The files of the replacement in `home`, relative to it."""
    return {
        str(folder.relative_to(home) / name) for folder in _folders(home / layout.NEW_RUN) for name in own_files(folder)
    }


def clear_scratch(folder: Path) -> None:
    """Remove what a killed run had half written."""
    for name in layout.SCRATCH:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in (*layout.RUN_FILES, layout.FILE_LIST, layout.JOURNAL):
        beside(folder / name, "tmp").unlink(missing_ok=True)
    with suppress(OSError):
        (folder / layout.CHECKPOINTS).rmdir()


def discard(home: Path) -> None:
    """Give up the replacement in `home`. Files of others in it stay."""
    for folder in reversed(list(_folders(home / layout.NEW_RUN))):
        names = own_files(folder)
        (home / layout.NEW_RUN / layout.IDENTITY).unlink(missing_ok=True)  # what a kill leaves is no run any more
        events = [str(path.relative_to(folder)) for path in folder.glob(f"{layout.TENSORBOARD}/events.out.tfevents.*")]
        clear_scratch(folder)
        ordered = sorted(names, key=lambda name: name.endswith(layout.CHECKPOINT_MANIFEST))
        remove_files(folder, [*ordered, *events, layout.JOURNAL, layout.FILE_LIST, layout.LOCK])
        with suppress(OSError):
            folder.rmdir()


def take_place(home: Path) -> None:
    """The finished replacement, with its stages if it has any, takes the place of the run in `home`."""
    source = home / layout.NEW_RUN
    old: set[str] = set()
    for place in ("", *(stage for stage in layout.STAGES if (source / stage / layout.SUMMARY).exists())):
        if place:
            discard(home / place)  # of that stage alone
        clear_scratch(home / place)
        clear_scratch(source / place)
        old.update(str(Path(place, name)) for name in (*own_files(home / place), layout.FILE_LIST))
    swap(home, layout.NEW_RUN, [name for name in files_below(source) if Path(name).name != layout.LOCK], old)


def _folders(folder: Path) -> Iterator[Path]:
    """A replacement's folder, its stages' folders and their own replacements."""
    if folder.is_dir() and not folder.is_symlink():
        yield folder
        for name in (*layout.STAGES, layout.NEW_RUN):
            yield from _folders(folder / name)
