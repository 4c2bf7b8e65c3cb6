"""Puts a command's settings together.

From weakest to strongest: defaults, the built-in example's settings, the previous stage's split, YAML files,
the --deepspeed_config file, flags.
"""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from training.config import trusted_code
from training.config.commands import Config, DPOConfig, PPOConfig, PrepareConfig, RewardConfig, SFTConfig, TrainConfig
from training.config.deepspeed_files import implied_settings
from training.config.fields import Settings
from training.config.groups import DedupSettings, SourceSettings, SplitSettings
from training.config.saved_runs import saved_run
from training.config.yaml_files import full_path, nearest, read_settings
from training.errors import UserError

logger = logging.getLogger(__name__)

_DEDUP_KEYS = [declared.name for declared in fields(DedupSettings)]
_SOURCE_KEYS = [*(declared.name for declared in fields(SourceSettings)), *_DEDUP_KEYS]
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
    _warn_of_other_splits(config, _earlier_runs(starts))
    return config


def uses_example(config: Settings) -> bool:
    return isinstance(config, SplitSettings) and _is_example(config.data_path)


def _is_example(data_path: list[str]) -> bool:
    return data_path == SplitSettings().data_path


def with_inherited_data(config: Any, given: dict[str, Any], model_names: Sequence[str], share: int) -> dict[str, Any]:
    """`share` is the place in --data_split, from 0, of the rows that are wanted."""
    return _inherited(config, given, _earlier_runs(model_names), share) | given


def _starting_models(config: Settings) -> list[str]:
    if isinstance(config, PPOConfig):
        names = config.actor_model_name_or_path, config.critic_model_name_or_path, config.reward_model_name_or_path
        return [name for name in names if name]
    return [config.model_name_or_path] if isinstance(config, RewardConfig | DPOConfig) else []


def _earlier_runs(model_names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The data settings of the runs that made those models, by the models' names."""
    keys = [*(declared.name for declared in fields(SplitSettings)), "data_output_path"]
    return {
        name: {key: run.settings[key] for key in (*keys, *_SOURCE_KEYS) if key in run.settings}
        for name in model_names
        if (run := saved_run(name)) and run.settings.keys() >= set(keys)
    }


def _inherited(config: Any, given: dict[str, Any], earlier: dict[str, dict[str, Any]], share: int) -> dict[str, Any]:
    """The first earlier run's split, so that this stage takes its own share of the same data."""
    if not earlier:
        return {}
    name, saved = next(iter(earlier.items()))
    left_out = [] if saved["data_split"] else ["data_split"]
    if "data_path" in given:
        # Another path may be the same file, moved. But the example is not, and a share of 0 is of no use.
        has_no_share = saved["data_split"] and float(saved["data_split"].split(",")[share]) == 0
        if uses_example(config) != _is_example(saved["data_path"]) or has_no_share:
            return {}
        # How one source is read says nothing about another. The stage sees by the rows whether its split holds.
        if not _same_sources(config.data_path, saved["data_path"]):
            left_out = [*_SOURCE_KEYS, "data_split"]
    saved = {key: value for key, value in saved.items() if key not in left_out}
    for module in () if "dataset_module" in given else saved.get("dataset_module") or ():
        if not trusted_code.was_asked_for(str(module)):
            raise UserError(
                f"{name} was trained with --dataset_module {module}, which is not run unasked. "
                "If you trust that file, pass the same flag; or give other data with --data_path."
            )
    taken = [f"--{key}" for key in ("data_path", "data_split", "data_seed") if key in saved and key not in given]
    if taken:
        logger.info("Following on from %s, with its %s.", name, ", ".join(taken))
    return saved


def _same_sources(given: list[str], saved: list[str]) -> bool:
    return len(given) == len(saved) and all(
        theirs in (ours, full_path(ours)) for ours, theirs in zip(given, saved, strict=True)
    )


def _warn_of_other_splits(config: Settings, earlier: dict[str, dict[str, Any]]) -> None:
    for name, saved in earlier.items():
        for key in ("data_split", "data_seed", *_DEDUP_KEYS):
            if (
                key in saved
                and (key != "data_split" or (saved[key] and getattr(config, key)))
                and getattr(config, key) != saved[key]
                and uses_example(config) == _is_example(saved["data_path"])
            ):
                logger.warning(
                    "%s was trained with --%s %s. On the same data, the phases may share prompts.",
                    name,
                    key,
                    saved[key],
                )
