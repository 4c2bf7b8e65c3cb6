"""Puts a command's settings together.

From weakest to strongest: defaults, the built-in example's settings, the previous stage's split, YAML files,
the --deepspeed_config file, flags.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from data_utils.common.credentials import declare_url, is_url
from training.config.commands import Config, DPOConfig, PPOConfig, PrepareConfig, RewardConfig, SFTConfig, TrainConfig
from training.config.data import uses_example
from training.config.deepspeed_files import implied_settings
from training.config.fields import Settings
from training.config.files import nearest, read_settings
from training.errors import UserError
from training.folders.saved_runs import earlier_data, warn_of_other_splits, with_inherited_data

logger = logging.getLogger(__name__)

# Sized so that the example takes minutes on two CPU cores.
_EXAMPLE_SPLIT = {"data_split": "2,6,2"}
_EXAMPLE_MODEL = {"model_name_or_path": "distilbert/distilgpt2"}
_EXAMPLE_SUPERVISED = {"learning_rate": 1e-4, "per_device_train_batch_size": 8}
_EXAMPLE_PPO = {"max_answer_seq_len": 24, "actor_learning_rate": 2e-5, "critic_learning_rate": 2e-5}
_EXAMPLE_SETTINGS: dict[type[Settings], dict[str, Any]] = {
    SFTConfig: {**_EXAMPLE_MODEL, **_EXAMPLE_SUPERVISED},
    RewardConfig: _EXAMPLE_SUPERVISED,
    DPOConfig: _EXAMPLE_SUPERVISED | {"learning_rate": 1e-5},
    PPOConfig: {**_EXAMPLE_PPO, "per_device_generation_batch_size": 8, "per_device_training_batch_size": 8},
    TrainConfig: {**_EXAMPLE_MODEL, **_EXAMPLE_SUPERVISED, **_EXAMPLE_PPO},
    PrepareConfig: _EXAMPLE_MODEL,
}
_FREE_TEXT = ("--system",)


def given_settings(kind: Any, yaml_files: Sequence[Path], flags: dict[str, Any]) -> dict[str, Any]:
    known = [declared.name for declared in fields(kind)]
    given: dict[str, Any] = {}
    for path in yaml_files:
        values = read_settings(path)
        for name in values:
            if name not in known:
                raise UserError(f"{path} has the unknown key {name}. {nearest(str(name), known)}")
        given |= values
    return given | flags


def resolve(kind: type[Config], yaml_files: Sequence[Path], flags: dict[str, Any]) -> Config:
    given = given_settings(kind, yaml_files, flags)
    if isinstance(given.get("deepspeed_config"), str):
        given |= implied_settings(given["deepspeed_config"], kind, flags)
    starts = _starting_models(kind(**given))
    given = with_inherited_data(kind(**given), given, starts, 2 if kind is PPOConfig else 1)
    only_manages_caches = given.get("list_caches") or given.get("clear_caches")
    if uses_example(kind(**given)) and not only_manages_caches:
        logger.info("Using the built-in synthetic example and its settings. --data_path names your own data.")
        has_critic = given.get("advantage", "gae") == "gae"
        example = {name: value for name, value in _EXAMPLE_SETTINGS[kind].items() if has_critic or "critic" not in name}
        given = _EXAMPLE_SPLIT | example | given
    config = kind(**given)
    warn_of_other_splits(config, earlier_data(starts))
    return config


def _starting_models(config: Settings) -> list[str]:
    if isinstance(config, PPOConfig):
        names = config.actor_model_name_or_path, config.critic_model_name_or_path, config.reward_model_name_or_path
        return [name for name in names if name]
    return [config.model_name_or_path] if isinstance(config, RewardConfig | DPOConfig) else []


def refuse_urls(values: Mapping[str, object]) -> None:
    """By flag. Taken for a path, a URL would become a local folder that is named after its password."""
    for flag, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and is_url(item) and flag not in _FREE_TEXT:
                declare_url(item)
                raise UserError(f"{flag} takes no URL, and {item} is one. Download or mount it, and give its path.")
