"""Puts a command's settings together.

From weakest to strongest: defaults, the built-in example's settings, the previous stage's split, YAML files, flags.
"""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from training.config.commands import Config, PPOConfig, PrepareConfig, RewardConfig, SFTConfig, TrainConfig
from training.config.fields import Settings
from training.config.groups import SplitSettings
from training.config.yaml_files import RUN_CONFIG, full_data_paths, nearest, read_settings
from training.errors import UserError

logger = logging.getLogger(__name__)

# Sized so that the example takes minutes on two CPU cores.
_EXAMPLE_SPLIT = {"data_split": "2,6,2"}
_EXAMPLE_MODEL = {"model_name_or_path": "distilbert/distilgpt2"}
_EXAMPLE_SUPERVISED = {"learning_rate": 1e-4, "per_device_train_batch_size": 8}
_EXAMPLE_PPO = {"max_answer_seq_len": 24, "actor_learning_rate": 2e-5, "critic_learning_rate": 2e-5}
_EXAMPLE_SETTINGS: dict[type[Settings], dict[str, Any]] = {
    SFTConfig: {**_EXAMPLE_MODEL, **_EXAMPLE_SUPERVISED},
    RewardConfig: _EXAMPLE_SUPERVISED,
    PPOConfig: {**_EXAMPLE_PPO, "per_device_generation_batch_size": 8, "per_device_training_batch_size": 8},
    TrainConfig: {**_EXAMPLE_MODEL, **_EXAMPLE_SUPERVISED, **_EXAMPLE_PPO},
    PrepareConfig: _EXAMPLE_MODEL,
}


def resolve(kind: type[Config], yaml_files: Sequence[Path], flags: dict[str, Any]) -> Config:
    known = [declared.name for declared in fields(kind)]
    given: dict[str, Any] = {}
    for path in yaml_files:
        values = read_settings(path)
        for name in values:
            if name not in known:
                raise UserError(f"{path} has the unknown key {name}. {nearest(str(name), known)}")
        given |= values
    given |= flags
    given = _previous_split(kind(**given), given) | given
    if uses_example(kind(**given)):
        logger.info("Using the built-in synthetic example and its settings. --data_path names your own data.")
        given = _EXAMPLE_SPLIT | _EXAMPLE_SETTINGS[kind] | given
    return kind(**given)


def uses_example(config: Settings) -> bool:
    return isinstance(config, SplitSettings) and config.data_path == SplitSettings().data_path


def _previous_split(config: Settings, given: dict[str, Any]) -> dict[str, Any]:
    """The split of the run that made the starting model, so that this stage takes its own share of the same data."""
    if isinstance(config, RewardConfig):
        folder = Path(config.model_name_or_path).expanduser()
    elif isinstance(config, PPOConfig):
        folder = Path(config.actor_model_name_or_path).expanduser()
    else:
        return {}
    if not ((folder / RUN_CONFIG).is_file() and (folder / "summary.json").is_file()):
        return {}
    saved = read_settings(folder / RUN_CONFIG)
    split = {declared.name: saved[declared.name] for declared in fields(SplitSettings) if declared.name in saved}
    if "data_path" in given and full_data_paths(config.data_path) != split.get("data_path"):
        return {}
    for name in ("data_split", "data_seed"):
        if name in given and name in split and getattr(config, name) != split[name]:
            logger.warning("%s was trained with --%s %s, so the phases may share prompts.", folder, name, split[name])
    if "data_path" not in given:
        logger.info("Following on from %s, with its data and split.", folder)
    return split | {"data_output_path": saved.get("data_output_path")}
