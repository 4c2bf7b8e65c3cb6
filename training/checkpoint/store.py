"""Checkpoint folders. One is written under a hidden name, and published by a rename once its checksums are on disk."""

import json
import logging
import shutil
import stat
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError

from data_utils.common.output_files import flush
from data_utils.common.permissions import PRIVATE_FOLDER, result_mode, set_mode
from training.checkpoint.shared_folder import check_shared, wait_to_see
from training.engine.ranks import Ranks
from training.errors import UserError, first_line, other_format
from training.folders.files import files_below, json_object, remove_files
from training.folders.layout import CHECKPOINT_MANIFEST, CHECKPOINT_NAME, REMOVING, SAVING
from training.folders.ownership import checkpoint_files
from training.folders.swap import check_room

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    folder: Path
    state: dict[str, Any]


def checkpoint_name(step: int, update: int | None) -> str:
    """`update` counts the updates that PPO has made in the step after `step`."""
    return f"step-{step:06}" + ("" if update is None else f"-update-{update}")


class CheckpointStore:
    """All ranks call each method together."""

    def __init__(self, root: Path, ranks: Ranks, data_files: Sequence[Path] = ()) -> None:
        """A checkpoint's logs and pool quote the data, so it is no more readable than the `data_files`."""
        self.root = root
        self._ranks = ranks
        self._staging = root / SAVING
        self._data_files = data_files

    def newest(self) -> tuple[Checkpoint | None, list[str]]:
        """The newest whole checkpoint, and the names of the damaged ones after it."""
        damaged: list[str] = []
        for name in self._ranks.on_main(self._names)[::-1]:
            folder = self.root / name
            manifest = self._ranks.on_main(partial(self._manifest, name))
            if not (fault := self._fault(folder, manifest)):
                return Checkpoint(folder, manifest["state"]), damaged
            logger.warning("The checkpoint %s is damaged (%s), so the one before it is tried.", folder, fault)
            damaged.append(name)
        if damaged:
            raise UserError(
                f"No checkpoint in {self.root} is whole. Restore one from a copy, "
                "or start again with --overwrite in place of --resume."
            )
        return None, damaged

    def set_aside(self, names: Sequence[str]) -> None:
        """Damaged checkpoints are kept for a look, under names that are no longer taken for checkpoints."""

        def rename() -> None:
            for name in names:
                self._discard(f"{name}.damaged")
                _move(self.root / name, self.root / f"{name}.damaged", checkpoint_files(self.root / name))

        self._on_main(rename)

    def write(
        self, name: str, parts: Mapping[str, Callable[[Path], object]], limit: int, is_temporary: bool, keep: int | None
    ) -> Path:
        """Each part writes into a folder of its name, and returns what JSON can hold of its state.

        `limit` checkpoints stay, and temporary ones only while they are among the newest `keep` (default: `limit`).
        """
        ranks = self._ranks
        state = {}
        try:
            self._on_main(lambda: self._prepare(parts))
            check_shared(self._staging, ranks)
            for part, save in parts.items():
                state[part] = self._on_each(partial(save, self._staging / part))[0]
            names = self._on_main(lambda: files_below(self._staging))
            shares = self._on_each(lambda: _checksums(self._staging, names[ranks.rank :: ranks.size], flushes=True))
            files = {name: checksum for share in shares for name, checksum in share.items()}
            content = {"state": state, "files": files}
            self._on_main(lambda: self._publish(name, content, is_temporary))
            self._on_main(lambda: self._remove(self._outdated(limit, keep or limit)))
        finally:
            if ranks.is_main:
                shutil.rmtree(self._staging, ignore_errors=True)
        return self.root / name

    def remove_unmarked(self) -> None:
        """Those of the first release, which do not say whether --save_steps asked for them."""
        self._on_main(lambda: self._remove([name for name in self._names() if "temporary" not in self._manifest(name)]))

    def remove_temporary(self, spare_newest: bool = False) -> bool:
        """Those that --save_steps did not ask for. Returns whether there were any."""

        def remove() -> bool:
            names = list(filter(self._is_temporary, self._names()[: -1 if spare_newest else None]))
            if names:
                self._remove(names)
            return bool(names)

        return self._on_main(remove)

    def count_temporary(self) -> int:
        """How many there are that --save_steps did not ask for."""
        return self._ranks.on_main(lambda: sum(map(self._is_temporary, self._names())))

    def _names(self) -> list[str]:
        """Oldest first."""
        matches = [CHECKPOINT_NAME.fullmatch(path.name) for path in self.root.glob("step-*") if checkpoint_files(path)]
        ordered = sorted(filter(None, matches), key=lambda match: (int(match[1]), int(match[2] or -1)))
        return [match[0] for match in ordered]

    def _manifest(self, name: str) -> dict[str, Any]:
        """Empty if it is damaged."""
        manifest = json_object(self.root / name / CHECKPOINT_MANIFEST)
        if (version := manifest.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise other_format(self.root / name, version, FORMAT_VERSION)
        content = {"state": manifest.get("state"), "files": manifest.get("files")}
        return manifest if "format_version" in manifest and manifest.get("crc32") == _crc_of(content) else {}

    def _is_temporary(self, name: str) -> bool:
        return bool(self._manifest(name).get("temporary"))

    def _outdated(self, limit: int, keep: int) -> list[str]:
        """A temporary checkpoint never pushes out one that was asked for."""
        names = self._names()
        asked_for = [name for name in names if not self._is_temporary(name)]
        return [name for name in names if name not in (*asked_for[-limit:], *names[-keep:])]

    def _fault(self, folder: Path, manifest: dict[str, Any]) -> str | None:
        if not manifest:
            return f"its {CHECKPOINT_MANIFEST} is missing or changed"
        wait_to_see(folder / CHECKPOINT_MANIFEST, self._ranks)
        own = sorted(manifest["files"])[self._ranks.rank :: self._ranks.size]

        def first_fault() -> str | None:
            for name in own:
                try:
                    if _checksums(folder, [name])[name] != manifest["files"][name]:
                        return f"{name} has changed"
                except OSError as error:
                    return f"{name}: {error.strerror}"
            return None

        return next(filter(None, self._ranks.each(first_fault)), None)

    def _prepare(self, parts: Iterable[str]) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)  # left by a run that was killed
        self._staging.mkdir(PRIVATE_FOLDER, parents=True)  # until its files have their modes
        for part in parts:
            (self._staging / part).mkdir()

    def _publish(self, name: str, content: dict[str, Any], is_temporary: bool) -> None:
        for folder in self._staging.iterdir():
            if not any(folder.iterdir()):
                folder.rmdir()
        manifest = {"format_version": FORMAT_VERSION, "crc32": _crc_of(content), "temporary": is_temporary, **content}
        (self._staging / CHECKPOINT_MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        mode = result_mode(None, self._data_files, self._staging.stat().st_gid)
        for file in files_below(self._staging):
            set_mode(self._staging / file, mode)
        set_mode(self._staging, stat.S_IMODE(self.root.stat().st_mode))
        for path in (*self._staging.iterdir(), self._staging):
            flush(path)
        _move(self._staging, self.root / name, [*content["files"], CHECKPOINT_MANIFEST])
        flush(self.root)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._discard(name)
        with suppress(OSError):
            self.root.rmdir()

    def _discard(self, name: str) -> None:
        trash = self.root / REMOVING
        shutil.rmtree(trash, ignore_errors=True)
        if own := checkpoint_files(self.root / name):
            _move(self.root / name, trash, own)  # so that a kill leaves no half of a checkpoint
            shutil.rmtree(trash, ignore_errors=True)

    def _on_main(self, action: Callable[[], Any]) -> Any:
        return self._ranks.on_main(lambda: self._explained(action), may_take_hours=False)

    def _on_each(self, action: Callable[[], Any]) -> list[Any]:
        return self._ranks.each(lambda: self._explained(action), may_take_hours=False)

    def _explained(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (OSError, SafetensorError) as error:
            earlier = self._names()
            left = f"--resume goes on from {earlier[-1]}" if earlier else "there is no earlier one"
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UserError(
                f"A checkpoint could not be written to {self.root} ({cause}). Check its free space; {left}."
            ) from None


def _crc_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _move(source: Path, target: Path, names: list[str]) -> None:
    """By one rename, unless either folder has files of others, which stay where they are."""
    if not target.exists() and set(files_below(source)) <= set(names):
        source.rename(target)
        return
    check_room(target, names, ())
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)
    remove_files(source, names)


def _checksums(folder: Path, names: list[str], flushes: bool = False) -> dict[str, dict[str, int]]:
    checksums = {}
    for name in names:
        crc = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**24):
                crc = zlib.crc32(block, crc)
            checksums[name] = {"bytes": file.tell(), "crc32": crc}
        if flushes:
            flush(folder / name)
    return checksums
