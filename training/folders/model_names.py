"""Whether a model's name stands for a folder or for the Hub."""

import os
from pathlib import Path

from data_utils.common.hub_names import is_missing_folder
from training.config.run import DEFAULT_OUTPUT
from training.errors import UserError
from training.folders.adapters import holds_model
from training.folders.swap import finish_swaps


def locate_model(name: str, flag: str, adapter: str | None = None) -> str:
    """Its folder, or else its Hub name. `adapter` is the one that goes on it."""
    path = Path(os.path.expanduser(name))
    finish_swaps(path)
    if holds_model(path):
        return str(path)
    # A stage's missing output must not be looked up on the Hub, where anyone could own that name.
    if path.exists() or name.startswith(f"{DEFAULT_OUTPUT}/") or is_missing_folder(name):
        problem = "is not a folder with a config.json" if path.exists() else "does not exist"
        if adapter:
            raise UserError(
                f"The adapter {adapter} goes on {name}, which {problem}. "
                "Name that model's place as base_model_name_or_path in its adapter_config.json."
            )
        if path.is_file() and holds_model(path.parent):
            raise UserError(f"{name} is one file of a model. Give {flag} its folder, {path.parent}.")
        raise UserError(
            f"The model {name} cannot be found: it {problem}. Run the stage that writes it first, "
            f"or give {flag} a Hub name or the folder of a saved model."
        )
    return name
