"""Puts new files in the place of old ones, all or none: a saved model, or a whole run that has worked aside.

The plan is written to a journal first. Whoever finds a journal carries it out, so a kill only delays the swap.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from data_utils.common.output_files import beside, flush
from training.errors import UserError
from training.folders import layout
from training.folders.files import damaged, files_below, in_the_way, read_record, remove_files, write_record
from training.folders.ownership import own_files
from training.folders.signals import held_back

_SUBFOLDERS = (*layout.STAGES, *layout.PPO_MODELS, layout.ADAPTER, layout.NEW_RUN)
_SOURCES = (layout.NEW_RUN, layout.SAVING)


def check_room(folder: Path, new: Collection[str], old: Collection[str]) -> None:
    """Refuse to put `new` files where someone else's have appeared."""
    for name in new:
        parents = [folder / parent for parent in Path(name).parents[:-1]]
        blocked = [parent for parent in parents if os.path.lexists(parent) and not parent.is_dir()]
        if blocked or (name not in old and os.path.lexists(folder / name)):
            raise in_the_way(blocked[0] if blocked else folder / name, "Move it away, and go on with --resume.")


def swap(folder: Path, source: str, new: Collection[str], old: Collection[str]) -> None:
    """Remove the `old` files from `folder`, move the `new` ones up from its subfolder `source`, and remove that."""
    check_room(folder, new, old)
    for name in new:
        flush(folder / source / name)  # or a power cut could leave neither the old files nor the new
    with held_back():
        write_record(folder / layout.JOURNAL, {"source": source, "new": sorted(new), "old": sorted(old)}, durably=True)
        _carry_out(folder, follows_links=True)


def finish_swaps(path: Path, follows_links: bool = False) -> None:
    """Finish a killed swap that involves `path`, which is a run's folder or a part of one.

    A folder that is only read may be a stranger's, so its journal reaches through no link unless `follows_links`.
    """
    folders = [Path(os.path.abspath(path))]  # noqa: PTH100 (a linked stage still belongs to the folder above it)
    for folder in folders:
        if folder.name in _SUBFOLDERS:
            folders.append(folder.parent)
    if (target := Path(os.path.realpath(path))) != folders[0]:
        finish_swaps(target, follows_links)
    for folder in reversed(folders):
        if not os.path.lexists(folder / layout.JOURNAL):
            continue
        try:
            with held_back():
                _carry_out(folder, follows_links)
        except OSError as error:
            raise UserError(
                f"A run was killed while it put its files into {folder}, and that cannot be finished "
                f"({error.strerror}). Run `d3rlhf report` on that folder as someone who may write to it."
            ) from None


def _carry_out(folder: Path, follows_links: bool) -> None:
    journal = folder / layout.JOURNAL
    try:
        held = journal.open("r+b")
    except FileNotFoundError:
        return
    with held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if not (journal.exists() and os.path.samestat(journal.stat(), os.fstat(held.fileno()))):
            return  # another process was quicker
        source, new, old = _read_plan(journal, follows_links)
        waiting = [name for name in new if os.path.lexists(source / name)]
        moved = set(new).difference(waiting)
        # What marks a model or a finished run goes first and comes last, so a mix is never taken for either.
        remove_files(folder, sorted(set(old) - moved, key=_marks, reverse=True))
        for name in sorted(waiting, key=_marks):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source / name, folder / name)  # a linked subfolder may be on another disk
        shutil.rmtree(source, ignore_errors=True)
        with suppress(OSError):
            flush(folder)
        journal.unlink()


def _read_plan(journal: Path, follows_links: bool) -> tuple[Path, list[str], list[str]]:
    folder = journal.parent
    plan = read_record(journal) or {}
    source, new, old = (plan.get(key) for key in ("source", "new", "old"))
    if source not in _SOURCES or not (isinstance(new, list) and isinstance(old, list)):
        raise damaged(journal)
    if not all(map(layout.is_plain_name, new + old)):
        raise damaged(journal)
    for name in () if follows_links else (*new, *old, *(f"{source}/{name}" for name in new)):
        if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"A run was killed while it put its files into {folder}. Finish it with --resume.")
    return folder / source, new, old


def _marks(name: str) -> int:
    """How much a file vouches for: a model, a stage, or the whole run."""
    if name == layout.SUMMARY:
        return 3
    return {"config.json": 1, layout.ADAPTER_CONFIG: 1, layout.SUMMARY: 2}.get(Path(name).name, 0)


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
