"""A run's JSON records, and small operations on its files."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_utils.common.output_files import write_atomically
from data_utils.errors import printable
from training.errors import UserError, other_format
from training.folders.layout import KEPT_ANSWERS

FORMAT_VERSION = 1


def read_record(path: Path) -> dict[str, Any] | None:
    """A versioned JSON object, or None if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("format_version")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(path) from None
    if version != FORMAT_VERSION:
        raise other_format(path, version, FORMAT_VERSION)
    return record


def damaged(path: Path, advice: str = "Remove it, or choose another --output_dir.") -> UserError:
    return UserError(f"{path} is damaged. {advice}")


def in_the_way(path: Path, advice: str) -> UserError:
    return UserError(f"The run would replace or take in {printable(str(path))}, which is not a run's. {advice}")


def write_record(path: Path, content: Mapping[str, object], durably: bool = False, quoted: Sequence[Path] = ()) -> None:
    """Writes a versioned JSON object atomically. It is no more readable than the `quoted` files."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"
    write_atomically(path, text.encode(), quoted, durably)


def files_below(folder: Path) -> list[str]:
    """Their paths relative to `folder`, sorted."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove them in order, and then the subfolders that this leaves empty."""
    parents: set[Path] = set()
    for name in names:
        (folder / name).unlink(missing_ok=True)
        parents.update(Path(name).parents[:-1])
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()


def duplicate_model(source: Path, names: Iterable[str], target: Path) -> None:
    """Weights and answers are hard links where the disk has those. The files that people edit are copies."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".safetensors", KEPT_ANSWERS)):
            with suppress(OSError):
                os.link(source / name, target / name)
                continue
        shutil.copy(source / name, target / name)


def start_of(path: Path) -> bytes | None:
    """Enough of a file to tell who wrote it; None if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(1000)
    return None


def check_writable(folder: Path, flag: str) -> None:
    """Refuses a folder that could be neither written nor made."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not a folder that can be written. Choose another {flag}.")


def json_object(path: Path) -> dict[str, Any]:
    """The object in a file that may be missing or damaged; else an empty one."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
