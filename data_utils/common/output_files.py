"""A result file has one writer, is made under a hidden name beside its own, and takes its place in one step."""

import gzip
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from data_utils.common.permissions import create_private_file, create_result_file, result_mode, set_mode
from data_utils.errors import DataError, summary_of

_LONGEST_NAME = 200  # bytes; file systems allow 255


def beside(path: Path, kind: str) -> Path:
    """A hidden file that belongs to `path`."""
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.{kind}")


def staged(path: Path) -> Path:
    """Where the next `path` waits. The name is fixed, so a run replaces what a killed one left."""
    return beside(path, "partial")


@contextmanager
def locked(path: Path, flag: str) -> Iterator[None]:
    lock = FileLock(beside(path, "lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DataError(f"Another run is writing {flag} {path}. Wait for it, or name another.") from None
    except OSError as error:
        raise DataError(f"{flag} {path} cannot be written ({error.strerror or error}).") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextmanager
def staging(path: Path, inputs: Iterable[Path]) -> Iterator[IO[bytes]]:
    """Writes `staged(path)`, compressed as the name says, and no more readable than `inputs` or the old file."""
    partial = staged(path)
    try:
        partial.unlink(missing_ok=True)
        with create_private_file(partial) as file:
            with _compressing(file, path.suffix.lower()) as stream:
                yield stream
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave neither the old file nor the new
        set_mode(partial, result_mode(path, inputs, partial.stat().st_gid))
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise _unwritable(path, error) from None
        raise


def publish(path: Path) -> None:
    """Puts the staged file in its place."""
    try:
        staged(path).replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None


def write_atomically(
    path: Path, content: bytes, inputs: Collection[Path] = (), durably: bool = False, kind: str = "tmp"
) -> None:
    """Replaces a small file in one step, and never writes through a link in its place. Raises OSError.

    It is no more readable than `inputs`, and with `durably` it outlasts a power cut. Writers that may meet each give
    their own `kind` of temporary file.
    """
    temporary = beside(path, kind)
    try:
        if inputs:
            create_result_file(temporary, inputs)
        temporary.write_bytes(content)
        if durably:
            flush(temporary)
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    if durably:
        flush(path.parent)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _compressing(file: IO[bytes], suffix: str) -> AbstractContextManager[Any]:
    if suffix == ".zst":
        import pyarrow  # slow to import, and the checks of a command's flags do not need it

        return pyarrow.CompressedOutputStream(os.fspath(file.name), "zstd")
    return gzip.GzipFile("", "wb", 6, file, mtime=0) if suffix == ".gz" else nullcontext(file)


def _unwritable(path: Path, error: OSError) -> DataError:
    return DataError(f"{path} cannot be written ({summary_of(error)}). Check its folder and the free space.")
