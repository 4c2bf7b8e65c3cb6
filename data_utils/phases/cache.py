"""Caches on disk. Each is a folder of Arrow files with a manifest, named by a hash and published by one rename."""

import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from data_utils.common.output_files import flush
from data_utils.common.permissions import PRIVATE_FILE, make_private, make_private_folder
from data_utils.errors import DataError, declare_url, is_url
from data_utils.readers.artifacts import CACHE_NAME
from data_utils.sources.base import hash_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Raise this when a cache gains a file or a figure, or when the same bytes are read as other rows or tokens.
# It is no part of the fingerprints that checkpoints hold.
_LAYOUT_REVISION = 8
SIDES = ("train", "eval")
BAD_ROWS = "bad_rows.jsonl"
Manifest = dict[str, Any]


class UnwritableError(DataError):
    """A cache is missing, and cannot be built where it belongs."""


def cache_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """The folder that holds all the caches: `--data_output_path`, or the default."""
    if given and is_url(name := os.fspath(given)):
        declare_url(name)
        raise DataError(f"The cache folder {name} is a URL. Give --data_output_path a folder on this machine.")
    if given:
        return Path(os.path.expanduser(given))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "d3-rlhf"


def folder_for(root: str | Path, kind: str, identity: object) -> Path:
    """Where a cache belongs. `identity` is all that decides its content, and must be fit for JSON."""
    return Path(root, f"{kind}-{hash_of([FORMAT_VERSION, _LAYOUT_REVISION, identity])[:24]}")


def arrow_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.arrow"


def read_table(folder: Path, name: str) -> pa.Table:
    """A table, memory-mapped."""
    return pa.ipc.open_file(pa.memory_map(str(arrow_file(folder, name)))).read_all()


def read_columns(folder: Path, name: str) -> dict[str, NDArray[Any]]:
    """A table of numbers, as read-only arrays."""
    table = read_table(folder, name)
    return {column: _as_numpy(table[column]) for column in table.column_names}


def write_columns(folder: Path, name: str, columns: Mapping[str, NDArray[Any]]) -> None:
    table = pa.Table.from_arrays(list(map(_as_arrow, columns.values())), list(columns))
    with pa.ipc.new_file(str(arrow_file(folder, name)), table.schema) as writer:
        writer.write_table(table)


def _as_arrow(values: NDArray[Any]) -> pa.Array:
    """By its buffer, here and below: Arrow's own conversions import pandas, which would double a refusal's time."""
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def _as_numpy(column: pa.ChunkedArray) -> NDArray[Any]:
    if not column.num_chunks:
        return np.empty(0, column.type.to_pandas_dtype())
    array = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    data = array.buffers()[1]
    if pa.types.is_boolean(array.type):
        return np.unpackbits(np.frombuffer(data, np.uint8), count=len(array), bitorder="little").view(np.bool_)
    return np.frombuffer(data, array.type.to_pandas_dtype(), len(array))


def read_bad_rows(folder: Path) -> Iterator[str]:
    """The place and problem of each row that was skipped."""
    with (folder / BAD_ROWS).open() as file:
        yield from map(json.loads, file)


def write_bad_rows(folder: Path, rows: Iterable[str]) -> None:
    """One to a line, for the user to read too."""
    (folder / BAD_ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))


def open_or_build(folder: Path, build: Callable[[Path], Manifest], rebuild: bool) -> tuple[Manifest, bool]:
    """The manifest of the cache at `folder`, and whether this call built it.

    Ranks meet at a file lock and not in a collective, so no build is slow enough to time one out.
    """
    _make_all_private(folder.parent)
    if not rebuild and (manifest := read_manifest(folder)):
        return manifest, False
    try:
        if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):
            raise UnwritableError(
                f"The cache {folder} is another user's. Choose a folder of yours with --data_output_path."
            )
        make_private_folder(folder.parent)
        lock = _lock(folder)
        try:
            held = lock.acquire(timeout=5)
        except Timeout:
            logger.info("Waiting for another process that is building %s", folder)
            held = lock.acquire()
        with held:
            if not rebuild and (manifest := read_manifest(folder)):
                return manifest, False
            if not rebuild and folder.exists():
                logger.warning("The cache %s is damaged and will be built again.", folder)
            return _build_and_publish(folder, build), True
    except OSError as error:
        raise _unwritable(folder.parent, error) from None


def check_root(root: Path) -> None:
    """Refuses a folder that neither holds a cache nor can take one."""
    try:
        if not (os.access(root, os.W_OK) and root.is_dir()) and not any(map(_is_cache, root.glob("*"))):
            make_private_folder(root)
            tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise _unwritable(root, error) from None


def _is_cache(path: Path) -> bool:
    return bool(CACHE_NAME.fullmatch(path.name))


def _unwritable(root: Path, error: OSError) -> UnwritableError:
    return UnwritableError(
        f"The cache folder {root} cannot be written ({error.strerror or error}). "
        "Fix that, or choose another with --data_output_path."
    )


def _make_all_private(root: Path) -> None:
    """Earlier releases left caches as the umask had them. The root itself may be a folder of the user's."""
    with suppress(OSError):
        for entry in root.iterdir():
            if CACHE_NAME.fullmatch(entry.name.removesuffix(".lock")):
                make_private(entry)
        if root == cache_folder() and root.lstat().st_mode & 0o077:
            make_private(root)


def _build_and_publish(folder: Path, build: Callable[[Path], Manifest]) -> Manifest:
    staging = folder.with_name(f".{folder.name}.building")
    shutil.rmtree(staging, ignore_errors=True)  # left by a builder that was killed
    fresh = staging / "fresh"
    make_private_folder(fresh)
    try:
        manifest = {"format_version": FORMAT_VERSION, **build(fresh), "file_sizes": _file_sizes(fresh)}
        (fresh / "manifest.json").write_text(json.dumps(manifest, indent=2))
        make_private(fresh)
        for path in fresh.iterdir():
            flush(path)
        if folder.exists():
            folder.rename(staging / "replaced")
        fresh.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return manifest


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest, if the cache is there and whole."""
    if _is_cache(folder):
        make_private(folder)
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        whole = manifest["format_version"] == FORMAT_VERSION and manifest["file_sizes"] == _file_sizes(folder)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return manifest if whole else None


def _file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.suffix in (".arrow", ".jsonl")}


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_name(f".{folder.name}.lock"), mode=PRIVATE_FILE)


def list_caches(root: Path) -> list[dict[str, Any]]:
    """Our folders under `root`, oldest first. One that is damaged or half built has no sources and no rows."""
    found = []
    for folder in root.glob("*"):
        if _is_cache(folder) and folder.is_dir() and not folder.is_symlink():
            with suppress(FileNotFoundError):  # a build has just ended
                manifest = read_manifest(folder) or {"sources": [], "rows": None}
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                built = time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.stat().st_mtime))
                sources = [source["name"] for source in manifest["sources"]]
                rows = manifest["rows"] if "rows" in manifest else sum(manifest[side]["rows"] for side in SIDES)
                found.append({"path": str(folder), "bytes": size, "built": built, "sources": sources, "rows": rows})
    return sorted(found, key=lambda entry: (entry["built"], entry["path"]))


def remove_cache(folder: Path) -> bool:
    """False if it is being built. A run that has it open keeps its mapped files."""
    try:
        with _lock(folder.with_name(CACHE_NAME.sub(r"\1", folder.name))).acquire(blocking=False):
            shutil.rmtree(folder)
    except Timeout:
        return False
    except OSError as error:
        raise DataError(f"The cache {folder} cannot be removed ({error.strerror}).") from None
    return True
