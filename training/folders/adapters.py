"""Where an adapter lies in a folder."""

from pathlib import Path

from training.folders.layout import ADAPTER, ADAPTER_CONFIG


def adapter_folder(folder: Path) -> Path | None:
    """The folder itself, or its `adapter/` if it has no merged model."""
    if (folder / ADAPTER_CONFIG).is_file():
        return folder
    is_inside = (folder / ADAPTER / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()
    return folder / ADAPTER if is_inside else None


def holds_model(folder: Path) -> bool:
    """A whole one, or an adapter."""
    return (folder / "config.json").is_file() or adapter_folder(folder) is not None
