"""Where an adapter lies, and which model it goes on."""

import os
from pathlib import Path

from training.folders.files import json_object
from training.folders.layout import ADAPTER

ADAPTER_CONFIG = "adapter_config.json"


def adapter_folder(folder: Path) -> Path | None:
    """The folder itself, or its `adapter/` if it has no merged model."""
    if (folder / ADAPTER_CONFIG).is_file():
        return folder
    is_inside = (folder / ADAPTER / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()
    return folder / ADAPTER if is_inside else None


def holds_model(folder: Path) -> bool:
    """A whole one, or an adapter."""
    return (folder / "config.json").is_file() or adapter_folder(folder) is not None


def with_bases(name: str) -> list[str]:
    """The model and, if it is an adapter, all the folders that are read with it."""
    names = [name]
    while adapter := adapter_folder(Path(os.path.expanduser(names[-1]))):
        base = json_object(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
        names.append(str(adapter))
        if not isinstance(base, str) or base in names:
            break
        names.append(base)
    return names
