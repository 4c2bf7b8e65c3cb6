"""The phase cache on disk: two Arrow files and a manifest, published by one rename."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_utils.errors import DataError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SIDES = ("train", "eval")
Manifest = dict[str, Any]


def default_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "d3-rlhf"


def arrow_file(folder: Path, side: str) -> Path:
    return folder / f"{side}.arrow"


def open_or_build(folder: Path, build: Callable[[Path], Manifest], rebuild: bool) -> tuple[Manifest, bool]:
    """The manifest of the cache at `folder`, and whether this call built it.

    Ranks meet at a file lock and not in a collective, so no build is slow enough to time one out.
    """
    if not rebuild and (manifest := _read_manifest(folder)):
        return manifest, False
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(f".{folder.name}.lock"))
        try:
            lock.acquire(timeout=5)
        except Timeout:
            logger.info("Waiting for another process that is building %s", folder)
            lock.acquire()
        try:
            if not rebuild and (manifest := _read_manifest(folder)):
                return manifest, False
            if not rebuild and folder.exists():
                logger.warning("The cache %s is damaged and will be built again.", folder)
            return _build_and_publish(folder, build), True
        finally:
            lock.release()
    except OSError as error:
        raise DataError(
            f"The cache folder {folder.parent} cannot be written ({error.strerror or error}). "
            "Fix that, or choose another with --data_output_path."
        ) from None


def _build_and_publish(folder: Path, build: Callable[[Path], Manifest]) -> Manifest:
    staging = folder.with_name(f".{folder.name}.building")
    shutil.rmtree(staging, ignore_errors=True)  # left by a builder that was killed
    fresh = staging / "fresh"
    fresh.mkdir(parents=True)
    try:
        manifest = {"format_version": FORMAT_VERSION, **build(fresh), "file_sizes": _file_sizes(fresh)}
        (fresh / "manifest.json").write_text(json.dumps(manifest, indent=2))
        for path in fresh.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if folder.exists():
            folder.rename(staging / "replaced")
        fresh.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return manifest


def _read_manifest(folder: Path) -> Manifest | None:
    """The manifest, if the cache is there and whole."""
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        whole = manifest["format_version"] == FORMAT_VERSION and manifest["file_sizes"] == _file_sizes(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return manifest if whole else None


def _file_sizes(folder: Path) -> dict[str, int]:
    return {side: arrow_file(folder, side).stat().st_size for side in SIDES}
