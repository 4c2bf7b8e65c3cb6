"""The one parser. Every flag comes from a field of the command's typed config."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_origin

from training.cli.chat_flags import add_chat_flags, take_chat_flags
from training.cli.settings import given_settings, nearest
from training.config.fields import Values, checked, choices_of, default_of, value_type
from training.errors import UserError

_AS_PEFT = "--lora_dim N --only_optimize_lora trains as PEFT does."
_FROM_TRL = {
    "--use_peft": _AS_PEFT,
    "--lora_r": _AS_PEFT,
    "--lora_target_modules": "Here that is --lora_module_name.",
    "--dataset_name": "Here that is --data_path.",
    "--bf16": "Here that is --dtype bf16.",
    "--report_to": "See --enable_wandb, --enable_tensorboard and --enable_mlflow.",
    "--lora_dropout": "LoRA has no dropout here.",
    "--cpo_alpha": "dpo --loss_type simpo is SimPO alone, which TRL has at --cpo_alpha 0.",
}
_FROM_TRLS_GRPO = {
    "--per_device_train_batch_size": "Batches count prompts here, not answers: see --per_device_training_batch_size.",
    "--importance_sampling_level": "For a ratio by sequence, give --loss_type gspo.",
    "--environment_factory": "Here that is --environment FILE.py:NAME.",
    "--use_vllm": "Here that is --vllm_server URL.",
}
_METAVARS = {int: "N", float: "X", list[float]: "X"}


@dataclass
class Call:
    """A parsed command line."""

    name: str
    config: type
    flags: Values  # only those that were given, so that weaker sources show through
    chat_flags: Values
    yaml_files: list[Path]  # weakest first
    script: Path | None  # the launch script that made the call
    as_json: bool
    verbose: bool

    @cached_property
    def given(self) -> Values:
        """The flags over the YAML files, each converted to its type and checked."""
        declared = {each.name: each for each in fields(self.config)}
        values = given_settings(self.config, self.yaml_files, self.flags)
        return {name: checked(declared[name], value) for name, value in values.items() if value is not None}

    @property
    def colour(self) -> bool:
        """Whether `prepare` marks the trained tokens in colour."""
        return self.name == "prepare" and not self.as_json and sys.stdout.isatty() and not os.environ.get("NO_COLOR")


class Positional(NamedTuple):
    """The setting that a command's first arguments give."""

    setting: str
    metavar: str
    nargs: str | None = None  # as in argparse: exactly one, "?" or "*"
    has_flag: bool = False


class Command(NamedTuple):
    """A command is a typed config, whose docstring is its help, and a function that returns its summary."""

    config: type
    run: Callable[[Call], object]
    positional: Positional | None = None
    has_json: bool = False
    prints_results: Callable[[Call], bool] = lambda call: False  # then the log goes to standard error


def parse(name: str, command: Command, arguments: Sequence[str], script: Path | None) -> Call:
    """Raises UserError for a flag that the command does not have."""
    flags = _Parser(name, command).parse(arguments)
    flags.pop("local_rank", None)
    yaml_files = [script.with_suffix(".yaml")] if script and script.with_suffix(".yaml").exists() else []
    if "config" in flags:
        yaml_files.append(flags.pop("config"))
    chat_flags = take_chat_flags(flags)
    as_json = flags.pop("json", False)
    verbose = flags.pop("verbose", False)
    return Call(name, command.config, flags, chat_flags, yaml_files, script, as_json, verbose)


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, command: Command) -> None:
        self._positional = first = command.positional
        shown = {None: "{} ", "?": "[{}] ", "*": "{}... "}[first.nargs].format(first.metavar) if first else ""
        super().__init__(
            prog=f"d3rlhf {name}",
            usage=f"%(prog)s {shown}[flags]",
            description=command.config.__doc__,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self.add_argument("--config", metavar="FILE.yaml", type=Path, help="settings by the flags' names; flags win")
        self.add_argument("--verbose", action="store_true", help="show the libraries' own logs")
        self.add_argument("--local_rank", help=argparse.SUPPRESS)
        if command.has_json:
            self.add_argument("--json", action="store_true", help="print the summary, alone on standard output")
        for declared in fields(command.config):
            if first and declared.name == first.setting:
                text = f"the same as --{declared.name}" if first.has_flag else declared.metadata["help"]
                self.add_argument("positional", nargs=first.nargs, default=None, metavar=first.metavar, help=text)
                if not first.has_flag:
                    continue
            self._add_flag(declared, command.config)
        add_chat_flags(self, name)

    def _add_flag(self, declared: Field[Any], config: type) -> None:
        others = [other for other, name in getattr(config, "spellings", {}).items() if name == declared.name]
        add = partial(self.add_argument, *(f"--{name}" for name in (*others, declared.name)), dest=declared.name)
        text = declared.metadata["help"]
        kind = value_type(declared)
        is_list = get_origin(kind) is list
        if (default := default_of(declared)) is not None and kind is not bool:
            text += f" (default: {' '.join(default) if is_list else default})"
        if declared.name in getattr(config, "unlisted", ()):
            text = argparse.SUPPRESS
        metavar = "|".join(choices_of(declared)) or _METAVARS.get(kind, "TEXT")
        if kind is bool:
            add(action="store_true", help=text)
        elif is_list or declared.metadata.get("is_words"):
            # A list flag that is given twice adds to itself: keeping only the last would lose a source in silence.
            add(metavar=metavar, help=text, nargs="+", action="extend")
        else:
            add(metavar=metavar, help=text)

    def parse(self, arguments: Sequence[str]) -> Values:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            known = [option[2:] for option in self._option_string_actions if option.startswith("--")]
            advice = (_FROM_TRL | (_FROM_TRLS_GRPO if "samples_per_prompt" in known else {})).get(flag)
            advice = advice or nearest(flag.lstrip("-"), known, "--")
            raise UserError(f"{self.prog} has no flag {flag}. {advice}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag")
        flags = vars(parsed)
        if self._positional and (value := flags.pop("positional")) not in (None, []):
            if self._positional.setting in flags:
                self.error(f"{self._positional.metavar} and --{self._positional.setting} stand for the same. Give one")
            flags[self._positional.setting] = value
        return flags

    def error(self, message: str) -> NoReturn:
        """Raises UserError, where argparse would print its whole usage text."""
        raise UserError(f"{message}. See {self.prog} --help.")
