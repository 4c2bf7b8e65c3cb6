"""Runs a user's Python file, and says where in it an error came from."""

import hashlib
import importlib
import importlib.util
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from data_utils.errors import DataError, did_you_mean, summary_of

logger = logging.getLogger(__name__)

_PACKAGES = [
    Path(__file__).parents[1],
    Path(__file__).parents[1].with_name("training"),
    Path(os.__file__).with_name("concurrent"),
    Path(os.__file__).with_name("importlib"),
]
_NOT_THE_USERS = (*(f"{package}{os.sep}" for package in _PACKAGES), "<frozen")
_EDITED_IN_A_CLONE = str(Path(__file__).parents[1] / "raw_datasets.py")


def load_module(name: str, flag: str, again_if_edited: bool = False) -> ModuleType:
    """A file is run once per process."""
    path = Path(os.path.expanduser(name)).resolve()
    if not path.is_file() or path.suffix != ".py":
        raise DataError(f"{flag} {name} {'is not a .py file' if path.exists() else 'does not exist'}.")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise DataError(f"{flag} {name} cannot be read ({error.strerror}).") from None
    if not again_if_edited and _is_main(path):
        return sys.modules["__main__"]
    module_name = _module_name(path, source * again_if_edited)
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it; last, so that they hide no library
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    try:
        # From the source: stale bytecode is trusted when an edit keeps the file's size and time.
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        del sys.modules[module_name]
        raise DataError(f"{flag} {name} failed with {raised(error)}.") from None
    return module


def load_named(source: str, name: str, flag: str, kind: str) -> Callable[..., Any]:
    """A function or a class of a file, which is run again if it was edited, or of a module."""
    module = load_module(source, flag, again_if_edited=True) if source.endswith(".py") else None
    if module is None and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as under `python -m`, but last, so that it hides no library
    try:
        module = module or importlib.import_module(source)
        found = getattr(module, name, None)  # a package may import its parts on demand
    except Exception as error:
        raise DataError(f"{flag} {source}:{name} cannot be imported ({raised(error)}).") from None
    if not callable(found):
        known = [each for each in dir(module) if callable(vars(module).get(each, callable))]
        raise DataError(f"{source} has no {kind} {name}.{did_you_mean(name, known)}")
    return found


def was_loaded(file: Path) -> bool:
    """Whether `load_module` has run the file, or is running it."""
    return _module_name(file.resolve()) in sys.modules


def has_run(file: Path) -> bool:
    """Whether the file was loaded, or is the running script."""
    return was_loaded(file) or _is_main(file.resolve())


def _is_main(path: Path) -> bool:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return script is not None and Path(script).resolve() == path


def _module_name(path: Path, source: bytes = b"") -> str:
    return f"d3rlhf_file_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"


def raised(error: BaseException) -> str:
    """An error in a user's code, with the line of theirs that it came from."""
    logger.debug("The user's code failed", exc_info=error)
    return f"{type(error).__name__}: {summary_of(error)}{place_of(error)}"


def place_of(error: BaseException) -> str:
    """The user's line that it came from, with a space in front, or nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if _is_the_users(frame.filename)), None)
    return f" in {own.name} ({own.filename}, line {own.lineno})" if own else ""


def _is_the_users(file: str) -> bool:
    return file == _EDITED_IN_A_CLONE or not file.startswith(_NOT_THE_USERS)
