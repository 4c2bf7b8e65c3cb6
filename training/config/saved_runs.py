"""What the finished run that made a model says about it."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from training.config.yaml_files import RUN_CONFIG, full_path, read_settings
from training.errors import UserError
from training.folders.layout import IDENTITY, PPO_MODELS, SUMMARY
from training.folders.swap import finish_swaps

STARTS = ("model_name_or_path", "actor_model_name_or_path", "critic_model_name_or_path", "reward_model_name_or_path")


class SavedRun(NamedTuple):
    folder: Path
    settings: dict[str, Any]

    def model(self, setting: str) -> str | None:
        """One of `STARTS`. A model that lay beside the run's folder has been moved or copied with it."""
        name: str | None = self.settings.get(setting)
        then = Path(self.settings.get("output_dir", ".")).parent
        if name and Path(name).is_absolute() and Path(name).is_relative_to(then):
            now = self.folder.parent / Path(name).relative_to(then)
            return str(now) if (now / "config.json").is_file() else name
        return name

    def data(self) -> dict[str, Any]:
        """The figures of its rows, as `prepare` gives them."""
        return self._part(SUMMARY, "data")

    def fingerprints(self) -> dict[str, str]:
        """By flag, of the data and the models as they were when it ran."""
        return self._part(IDENTITY, "contents")

    def _part(self, name: str, key: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()).get(key, {}))
        except (FileNotFoundError, PermissionError):  # one that quotes private data is its owner's alone
            return {}
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{self.folder / name} is damaged. Restore it from a copy.") from None


def saved_run(model_name: str) -> SavedRun | None:
    folder = Path(os.path.expanduser(model_name))
    finish_swaps(folder)
    if folder.name in PPO_MODELS:
        folder = folder.parent
    if not ((folder / RUN_CONFIG).is_file() and (folder / SUMMARY).is_file()):
        return None
    return SavedRun(Path(full_path(str(folder))), read_settings(folder / RUN_CONFIG))
