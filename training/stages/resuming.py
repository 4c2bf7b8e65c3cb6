"""A run that resumes keeps the values that it started with, whatever the defaults have become since."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from training.config.groups import RunSettings
from training.reporting.run_folder import RunFolder

Config = TypeVar("Config", bound=RunSettings)
_DERIVED = ("data_split", "max_seq_len", "max_prompt_seq_len", "max_answer_seq_len", "cliprange_reward")


def resumed_identity(config: RunSettings, folder: RunFolder) -> dict[str, Any]:
    """Empty unless the run goes on with an earlier one. With --overwrite, a finished one may be about to go."""
    if not config.resume or (config.overwrite and folder.finished_run()[0]):
        return {}
    return folder.identity() or {}


def with_earlier_values(config: Config, earlier: Mapping[str, Any]) -> Config:
    """Fills the settings that were left to be derived."""
    names = [name for name in _DERIVED if getattr(config, name, 0) is None and earlier.get(name) is not None]
    if not getattr(config, "has_critic", True):
        names = [name for name in names if name != "cliprange_reward"]
    return replace(config, **{name: earlier[name] for name in names})
