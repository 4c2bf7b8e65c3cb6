"""Remembers which `--dataset_module` files this user has asked to run.

A model's folder may come from anyone, so a file that only its `config.yaml` names is not run.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def remember(name: str) -> None:
    """Notes that the user has named this file with the flag."""
    with suppress(OSError):  # then the next stage asks for the flag
        marker = _marker(name)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def was_asked_for(name: str) -> bool:
    """Whether they ever have, on this machine."""
    return _marker(name).exists()


def _marker(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.path.expanduser(name)).resolve()
    return home / "d3-rlhf/dataset_modules.v1" / hashlib.sha256(bytes(path)).hexdigest()
