"""Settings in files: `--config`, and the `config.yaml` that a run leaves.

Files are parsed within limits, so that no later step can run out of stack or memory on their values.
"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from data_utils.readers.records import MAX_NESTING
from training.config.fields import Default, DefaultChoice, Settings, Values
from training.config.rewards import FunctionName
from training.errors import UserError, other_format

FORMAT_VERSION = 1
MODEL_SETTINGS = tuple(f"{prefix}model_name_or_path" for prefix in ("", "actor_", "critic_", "reward_"))
_PATHS = ("output_dir", "data_output_path", "ds_config_dir", "deepspeed_config", "tensorboard_path", "chat_template")
_RATES = tuple(f"{prefix}learning_rate" for prefix in ("", "actor_", "critic_", "sft_", "reward_"))
_FORMER_DEFAULTS = {"cliprange_reward": 5, "critic_learning_rate": 5e-6, "lam": 0.95}
_MAX_EXPANDED_CHARACTERS = 1_000_000
TOO_DEEP = f"is nested too deeply, over the limit of {MAX_NESTING} levels"
_EXPECTED = "must hold one `name: value` per line, with the flags' names"


def read_settings(path: Path) -> Values:
    """The settings in a YAML file, by name, and not yet checked."""
    values = load_yaml(path)
    if not isinstance(values, dict | None):
        raise UserError(f"{path} {_EXPECTED}.")
    values = values or {}
    if "format_version" in values and values.get("advantage") in ("grpo", "rloo"):
        # A run's file holds the defaults of its time, even for the methods that refuse those flags.
        values = {name: value for name, value in values.items() if _FORMER_DEFAULTS.get(name, ()) != value}
    if "format_version" in values and values.pop("lora_revision", None if "load_in_4bit" in values else 1) == 1:
        # A run that release 0.1.0 began has all its rates here, given or not, and none of them was for LoRA.
        values |= {name: Default(rate) for name, rate in values.items() if name in _RATES and isinstance(rate, float)}
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise other_format(path, version, FORMAT_VERSION)
    if isinstance(values.get("data_split"), list):
        values["data_split"] = ",".join(map(str, values["data_split"]))
    if type(values.get("reward_label")) is int:
        values["reward_label"] = str(values["reward_label"])
    return values


def settings_as_yaml(config: Settings, lora_revision: int | None = None) -> str:
    """A run's config.yaml. Paths are stored in full, so that the file repeats the run from any folder."""
    from data_utils.sources.lookup import from_any_folder  # slow to import, and --help does not need it

    values = asdict(config)
    del values["overwrite"], values["resume"]  # meant for one run, not for its repeats
    for name in [name for name, value in values.items() if isinstance(value, Default)]:
        values[name] = float(values[name])
        if name in _RATES and values["only_optimize_lora"] and lora_revision != 1:
            del values[name]  # or a repeat would take it for LoRA's
    values |= {name: str(value) for name, value in values.items() if isinstance(value, DefaultChoice)}
    if lora_revision == 1 and values["only_optimize_lora"]:
        values["lora_revision"] = lora_revision
    for name in filter(values.get, ("unsupervised_dataset_name", "d3_target")):
        values[name] = from_any_folder(values[name])
    for name in ("data_path", "sft_only_data_path"):
        values[name] = values[name] and [from_any_folder(source) for source in values[name]]
    values["dataset_module"] = values["dataset_module"] and [full_path(name) for name in values["dataset_module"]]
    if functions := values.get("reward_function"):
        values["reward_function"] = [FunctionName.of(given).from_any_folder() for given in functions]
    if environment := values.get("environment"):
        values["environment"] = FunctionName.of(environment).from_any_folder()
    for name, value in values.items():
        if value and (name in _PATHS or (name in MODEL_SETTINGS and Path(os.path.expanduser(value)).is_dir())):
            values[name] = full_path(value)
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **values}, sort_keys=False, allow_unicode=True)


def full_path(path: str | Path) -> str:
    """Absolute, with `~` and links resolved."""
    return str(Path(os.path.expanduser(path)).resolve())


def load_yaml(path: Path) -> Any:
    """Raises UserError for a file that cannot be read, is no YAML or is beyond the limits."""
    try:
        content = path.read_bytes()
        excess = _beyond_limits(yaml.compose(content, yaml.SafeLoader), len(content) + _MAX_EXPANDED_CHARACTERS)
        if not excess:
            return yaml.safe_load(content)
    except RecursionError:
        excess = TOO_DEEP
    except OSError as error:
        raise UserError(f"The config file {path} cannot be read ({error.strerror}).") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML lets these out for a value that does not fit its type, such as the date 2024-13-45.
        problem = f"a value does not fit its type ({error}). Put it in quotes."
        raise UserError(f"{path} is not valid YAML: {problem}") from None
    raise UserError(f"{path} {excess}. It {_EXPECTED}.")


def _beyond_limits(root: yaml.Node | None, budget: int) -> str | None:
    """An alias is its anchor's node, so this walk meets a value as often as the aliases repeat it."""
    pending = [(root, 0)] if root else []
    while pending:
        node, depth = pending.pop()
        budget -= len(node.value)
        if depth > MAX_NESTING:
            return TOO_DEEP
        if budget < 0:
            return f"has aliases that expand to over {_MAX_EXPANDED_CHARACTERS:,} characters"
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(item, depth + 1) for pair in node.value for item in pair]
    return None
