"""Puts a command's settings together.

From weakest to strongest: defaults, the built-in example's settings, the previous stage's split, YAML files,
the --deepspeed_config file, flags.
"""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from data_utils.errors import declare_url, is_url
from training.config.commands import (
    DPOConfig,
    KTOConfig,
    PPOConfig,
    PrepareConfig,
    RewardConfig,
    SFTConfig,
    TrainConfig,
)
from training.config.data import DataSettings, is_example
from training.config.deepspeed_files import implied_settings
from training.config.fields import Default, Settings, Values, under_own_names
from training.config.files import MODEL_SETTINGS, read_settings
from training.config.grpo import GRPOConfig
from training.errors import UserError
from training.folders.saved_runs import earlier_data, inherited_data, warn_of_other_splits

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=DataSettings)

# Sized so that the example takes minutes on two CPU cores.
_EXAMPLE_SPLIT = {"data_split": "2,6,2"}
_EXAMPLE_MODEL = {"model_name_or_path": "distilbert/distilgpt2"}
_EXAMPLE_SUPERVISED = {"learning_rate": Default(2e-4), "per_device_train_batch_size": 8}
_EXAMPLE_PPO = {"max_answer_seq_len": 24, "actor_learning_rate": Default(2e-5), "critic_learning_rate": Default(2e-5)}
_EXAMPLE_SETTINGS: dict[type[Settings], Values] = {
    SFTConfig: {**_EXAMPLE_MODEL, **_EXAMPLE_SUPERVISED},
    RewardConfig: _EXAMPLE_SUPERVISED,
    DPOConfig: _EXAMPLE_SUPERVISED | {"learning_rate": Default(1e-5)},
    KTOConfig: _EXAMPLE_SUPERVISED | {"learning_rate": Default(1e-5)},
    PPOConfig: {**_EXAMPLE_PPO, "per_device_generation_batch_size": 8, "per_device_training_batch_size": 8},
    GRPOConfig: {**_EXAMPLE_PPO, "samples_per_prompt": 4},
    TrainConfig: {**_EXAMPLE_MODEL, **_EXAMPLE_SUPERVISED, **_EXAMPLE_PPO},
    PrepareConfig: _EXAMPLE_MODEL,
}
_FREE_TEXT = ("system", "system_prompt")


def given_settings(kind: type, yaml_files: Sequence[Path], flags: Values) -> Values:
    """The flags over the YAML files, of which later ones win. An unknown key is refused."""
    known = [*(declared.name for declared in fields(kind)), *getattr(kind, "spellings", ())]
    given: Values = {}
    for path in yaml_files:
        values = read_settings(path)
        for name in values:
            if name not in known:
                raise UserError(f"{path} has the unknown key {name}. {nearest(str(name), known)}")
        given |= under_own_names(kind, values)
    return given | flags


def resolve(kind: type[Config], yaml_files: Sequence[Path], flags: Values) -> Config:
    """The config of a command that trains, or of `prepare`, from all its sources."""
    given = given_settings(kind, yaml_files, flags)
    if (
        any(name.startswith("d3_") for name in flags)
        and "data_order" not in flags
        and given.get("data_order") == "random"
    ):
        del given["data_order"]  # the flag asks for D3, and flags win
    if isinstance(given.get("deepspeed_config"), str):
        given |= implied_settings(given["deepspeed_config"], kind, flags)
    config = kind(**given)
    models = [name for setting in MODEL_SETTINGS if (name := getattr(config, setting, None))]
    follows_a_stage = issubclass(kind, (RewardConfig, DPOConfig, KTOConfig, PPOConfig))
    earlier = earlier_data(models) if follows_a_stage else {}
    given = inherited_data(config, given, earlier, share=2 if issubclass(kind, PPOConfig) else 1) | given
    only_manages_caches = given.get("list_caches") or given.get("clear_caches")
    if is_example(kind(**given).data_path) and not only_manages_caches:
        logger.info("Using the built-in synthetic example and its settings. --data_path names your own data.")
        has_critic = getattr(config, "has_critic", True)
        example = {name: value for name, value in _EXAMPLE_SETTINGS[kind].items() if has_critic or "critic" not in name}
        given = _EXAMPLE_SPLIT | example | given
    config = kind(**given)
    warn_of_other_splits(config, earlier)
    return config


def refuse_urls(values: Values, positionals: Mapping[str, str] = {}) -> None:
    """Taken for a path, a URL would become a local folder that is named after its password.

    `positionals` says what to call the settings that are no flags.
    """
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and is_url(item) and name not in (*_FREE_TEXT, "vllm_server"):
                declare_url(item)
                flag = positionals.get(name, f"--{name}")
                raise UserError(f"{flag} takes no URL, and {item} is one. Download or mount it, and give its path.")


def nearest(name: str, known: Collection[str], prefix: str = "") -> str:
    """A sentence that suggests the closest known name, if one is close."""
    matches = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {prefix}{matches[0]}?" if matches else "--help lists the known ones."
