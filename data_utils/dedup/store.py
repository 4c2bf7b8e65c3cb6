"""Work and index files, on any file system that fsspec knows. A file that exists is whole."""

import io
import json
import math
import mmap
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

from data_utils.common.permissions import create_private_file, make_private_folder
from data_utils.errors import DataError, declare_url, summary_of

# Of work files and indexes. Raise it when a stored hash would change, and migrate the indexes.
FORMAT_VERSION = 1
MANIFEST = "manifest.json"  # of an index
_TYPES = {"U8": "u1", "U32": "<u4", "U64": "<u8", "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4"}
_TYPE_NAMES = {np.dtype(code): name for name, code in _TYPES.items()}
_LOCAL = LocalFileSystem()
_NEARBY = 2**16  # bytes between two ranges that are fetched as one


@contextmanager
def _accessing(url: str, action: str, advice: str = "") -> Iterator[None]:
    """Makes any failure one message. Each remote file system has errors of its own, and few are an OSError."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        if "://" not in url and not isinstance(error, OSError):
            raise
        declare_url(url)  # a worker has not met it before
        raise DataError(f"{url} cannot be {action} ({summary_of(error, url)}).{advice}") from None


def is_index_file(name: str) -> bool:
    """Of the names in an index's folder, which may be one of the user's."""
    return name == MANIFEST or bool(re.fullmatch(r"run-\d+-[0-9a-f]{12}", name))


def located(url: str) -> tuple[Any, str]:
    """Its file system, and its path there."""
    with _accessing(url, "opened"):
        # A local path is taken as it is: fsspec would read "::" or a glob into it.
        return fsspec.core.url_to_fs(url) if "://" in url else (_LOCAL, url)


def local_path(url: str) -> Path | None:
    """None for a remote file system."""
    system, path = located(url)
    return Path(path) if isinstance(system, LocalFileSystem) else None


def size_of(url: str) -> int | None:
    """None if it is not there. fsspec's `exists` would say the same of a server that is down."""
    system, path = located(url)
    with _accessing(url, "read"), suppress(FileNotFoundError, NotADirectoryError):
        system.invalidate_cache(path)
        return int(system.info(path)["size"] or 0)
    return None


def exists(url: str) -> bool:
    return size_of(url) is not None


def names_in(url: str) -> list[str]:
    """The entries of a folder; none if it is missing."""
    system, path = located(url)
    with _accessing(url, "read"):
        return [name.rstrip("/").rpartition("/")[2] for name in (system.ls(path, detail=False) if exists(url) else ())]


def remove(url: str) -> None:
    """A file, or a folder with all that it holds."""
    system, path = located(url)
    with _accessing(url, "removed"):
        if exists(url):
            system.rm(path, recursive=True)


def move(url: str, target: str) -> None:
    """Within one file system."""
    system, path = located(url)
    with _accessing(target, "written"):
        system.mv(path, located(target)[1])


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    system, path = located(url)
    with _accessing(url, "read"):
        return system.cat_file(path, start=start, end=end)


def copy(source: str, target: str) -> int:
    """Returns the size."""
    system, path = located(source)
    with _accessing(source, "read"), system.open(path, "rb") as original, writing(target) as file:
        while True:
            with _accessing(source, "read"):
                chunk = original.read(2**22)
            if not chunk:
                return int(original.tell())
            file.write(chunk)


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    """A local file, and any folder that is made for it, is for its owner alone."""
    system, path = located(url)
    folder, _, name = path.rpartition("/")
    partial = f"{folder}/.{name[:64]}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with _accessing(url, "written", " Check its folder and the free space."):
            with _create(system, partial) as file:
                yield file
            system.mv(partial, path)
    except BaseException:
        with suppress(Exception):  # the first failure is the one to report
            system.rm_file(partial)
        raise


def _create(system: Any, path: str) -> IO[bytes]:
    if isinstance(system, LocalFileSystem):
        make_private_folder(Path(path).parent)
        return create_private_file(Path(path))
    system.makedirs(path.rpartition("/")[0] or "/", exist_ok=True)
    return system.open(path, "wb")


def write_bytes(url: str, content: Any) -> None:
    with writing(url) as file:
        file.write(content)


def write_arrays(url: str, arrays: Mapping[str, NDArray[Any]], notes: Any = None) -> None:
    """As safetensors. Its library would copy the arrays twice, holding the GIL, and cannot read remote ranges."""
    header: dict[str, Any] = {"__metadata__": {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}}
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
    end = 0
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
        self._url = url
        self._mapped = None
        try:  # the arrays are writable, since numba would compile anew for others
            if isinstance(self._system, LocalFileSystem):
                with io.FileIO(self._path) as file:
                    self._mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
            self._start = 8 + int(self._bytes(0, 8).view("<u8")[0])
            self._header = json.loads(self._bytes(8, self._start).tobytes())
            size = max(entry.get("data_offsets", [0])[-1] for entry in self._header.values())
            if self._mapped is not None and len(self._mapped) != self._start + size:
                raise ValueError("it is cut short")
        except DataError:
            raise
        except (OSError, ValueError, IndexError) as error:
            raise DataError(
                f"{url} cannot be read ({summary_of(error)}). Every worker must reach its folder; "
                "if it is damaged, remove that folder and run again."
            ) from None

    @property
    def notes(self) -> Any:
        return json.loads(self._header["__metadata__"]["notes"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A copy. What `view` gives keeps the file open."""
        return np.array(self.view(name))

    def __contains__(self, name: str) -> bool:
        return name in self._header

    def length(self, name: str) -> int:
        return int(self._header[name]["shape"][0])

    def view(self, name: str, start: int = 0, end: int | None = None) -> NDArray[Any]:
        offset, kind, shape = self._layout(name)
        end = shape[0] if end is None else end
        size = kind.itemsize * math.prod(shape[1:])
        return self._bytes(offset + start * size, offset + end * size).view(kind).reshape(end - start, *shape[1:])

    def take(self, name: str, starts: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
        """Ascending slices along the first axis, end to end."""
        from data_utils.dedup.kernels.hashing import joined_ranges  # numba takes a while to import

        offset, kind, shape = self._layout(name)
        size = kind.itemsize * math.prod(shape[1:])
        starts = offset + starts * size
        ends = offset + ends * size
        source = self._mapped
        if source is None:
            is_first = starts - np.concatenate([[-2 * _NEARBY], ends[:-1]]) > _NEARBY
            firsts = starts[is_first]
            lasts = ends[np.roll(is_first, -1)]
            with _accessing(self._url, "read"):
                pieces = self._system.cat_ranges(
                    [self._path] * len(firsts), firsts.tolist(), lasts.tolist(), on_error="raise"
                )
            source = np.frombuffer(b"".join(pieces), np.uint8)
            moved = (lasts - np.cumsum(lasts - firsts))[np.cumsum(is_first) - 1]
            starts = starts - moved
            ends = ends - moved
        return joined_ranges(source, starts, ends).view(kind).reshape(-1, *shape[1:])

    def _layout(self, name: str) -> tuple[int, np.dtype[Any], list[int]]:
        entry = self._header[name]
        return self._start + entry["data_offsets"][0], np.dtype(_TYPES[entry["dtype"]]), entry["shape"]

    def _bytes(self, start: int, end: int) -> NDArray[Any]:
        if self._mapped is not None:
            return self._mapped[start:end]
        return np.frombuffer(bytearray(read_bytes(self._url, start, end) if end > start else b""), np.uint8)
