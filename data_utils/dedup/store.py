"""Work and index files, on any file system that fsspec knows. A file that exists is whole."""

import json
import mmap
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from data_utils.dedup.kernels.hashing import Array, joined_ranges, read_only
from data_utils.errors import DataError, summary_of

# Of work files and indexes. Raise it when a stored hash would change, and migrate the indexes.
FORMAT_VERSION = 1
_TYPES = {"U8": "u1", "U32": "<u4", "U64": "<u8", "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4"}
_TYPE_NAMES = {np.dtype(code): name for name, code in _TYPES.items()}
_NEARBY = 2**16  # bytes between two ranges that are fetched as one


def located(url: str) -> tuple[Any, str]:
    # A local path is taken as it is: fsspec would read "::" or a glob into it.
    return fsspec.core.url_to_fs(url) if "://" in url else (LocalFileSystem(), url)


def exists(url: str) -> bool:
    system, path = located(url)
    system.invalidate_cache(path)
    return bool(system.exists(path))


def remove_folder(url: str) -> None:
    system, path = located(url)
    if system.exists(path):
        system.rm(path, recursive=True)


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    system, path = located(url)
    return system.cat_file(path, start=start, end=end)


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    system, path = located(url)
    folder, _, name = path.rpartition("/")
    partial = f"{folder}/.{name[:64]}.{uuid.uuid4().hex[:8]}.partial"
    try:
        system.makedirs(folder or "/", exist_ok=True)
        with system.open(partial, "wb") as file:
            yield file
        system.mv(partial, path)
    except OSError as error:
        raise DataError(
            f"{url} cannot be written ({summary_of(error)}). Check its folder and the free space."
        ) from None
    finally:
        if system.exists(partial):
            system.rm_file(partial)


def write_bytes(url: str, content: Any) -> None:
    with writing(url) as file:
        file.write(content)


def write_arrays(url: str, arrays: Mapping[str, Array], notes: Any = None) -> None:
    """As safetensors. Its library would copy the arrays twice, holding the GIL, and cannot read remote ranges."""
    header: dict[str, Any] = {"__metadata__": {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}}
    ordered, end = sorted(arrays.items(), key=lambda item: -item[1].itemsize), 0  # so that each is aligned
    for name, array in ordered:
        header[name] = {
            "dtype": _TYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with writing(url) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class ArrayFile:
    """Reads no more than is asked for: a local file is mapped, and a remote one fetched by ranges."""

    def __init__(self, url: str) -> None:
        self._system, self._path = located(url)
        self._mapped = None
        try:
            if isinstance(self._system, LocalFileSystem):
                with self._system.open(self._path, "rb") as file:
                    self._mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            self._start = 8 + int(self._bytes(0, 8).view("<u8")[0])
            self._header = json.loads(self._bytes(8, self._start).tobytes())
            size = max(entry.get("data_offsets", [0])[-1] for entry in self._header.values())
            if self._mapped is not None and len(self._mapped) != self._start + size:
                raise ValueError("it is cut short")
        except (OSError, ValueError, IndexError) as error:
            raise DataError(
                f"{url} cannot be read ({summary_of(error)}). Every worker must reach its folder; "
                "if it is damaged, remove that folder and run again."
            ) from None

    @property
    def notes(self) -> Any:
        return json.loads(self._header["__metadata__"]["notes"])

    def __getitem__(self, name: str) -> Array:
        """A copy. numba compiles anew for the read-only arrays that `view` gives."""
        return np.array(self.view(name))

    def length(self, name: str) -> int:
        return int(self._header[name]["shape"][0])

    def view(self, name: str, start: int = 0, end: int | None = None) -> Array:
        offset, kind, shape = self._layout(name)
        end, size = shape[0] if end is None else end, kind.itemsize * int(np.prod(shape[1:]))
        return self._bytes(offset + start * size, offset + end * size).view(kind).reshape(end - start, *shape[1:])

    def take(self, name: str, starts: Array, ends: Array) -> Array:
        """Ascending slices along the first axis, end to end."""
        offset, kind, shape = self._layout(name)
        size = kind.itemsize * int(np.prod(shape[1:]))
        starts, ends, source = offset + starts * size, offset + ends * size, self._mapped
        if source is None:
            is_first = starts - np.concatenate([[-2 * _NEARBY], ends[:-1]]) > _NEARBY
            firsts, lasts = starts[is_first], ends[np.roll(is_first, -1)]
            pieces = self._system.cat_ranges(
                [self._path] * len(firsts), firsts.tolist(), lasts.tolist(), on_error="raise"
            )
            source = np.frombuffer(b"".join(pieces), np.uint8)
            moved = (lasts - np.cumsum(lasts - firsts))[np.cumsum(is_first) - 1]
            starts, ends = starts - moved, ends - moved
        return joined_ranges(source, starts, ends).view(kind).reshape(-1, *shape[1:])

    def _layout(self, name: str) -> tuple[int, np.dtype[Any], list[int]]:
        entry = self._header[name]
        return self._start + entry["data_offsets"][0], np.dtype(_TYPES[entry["dtype"]]), entry["shape"]

    def _bytes(self, start: int, end: int) -> Array:
        if self._mapped is not None:
            return self._mapped[start:end]
        content = self._system.cat_file(self._path, start=start, end=end) if end > start else b""
        return read_only(np.frombuffer(content, np.uint8))
