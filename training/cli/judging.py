"""The command lines of eval, score and chat. Heavy libraries are imported only once the arguments are good."""

import io
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from training.cli.parser import FlagParser
from training.cli.process import set_up_process
from training.cli.settings import given_settings, refuse_urls
from training.config.evaluation import DEFAULT_REWARD_MODEL, ChatConfig, EvalConfig, ScoreConfig
from training.config.fields import checked
from training.config.files import full_path
from training.errors import UserError
from training.evaluation.defaults import eval_settings, model_folder
from training.evaluation.output_file import check_output

CONFIGS: dict[str, Any] = {"eval": EvalConfig, "score": ScoreConfig, "chat": ChatConfig}
HELP: dict[str, str] = {command: kind.__doc__ for command, kind in CONFIGS.items()}
_USAGE = {"eval": "[MODEL] [flags]", "score": "INPUT... [flags]", "chat": "[MODEL] [flags]"}


def run(command: str, arguments: list[str]) -> None:
    flags = _parse(command, arguments)
    as_json, verbose, config_file = flags.pop("json", False), flags.pop("verbose"), flags.pop("config")
    declared = {each.name: each for each in fields(CONFIGS[command])}
    given = given_settings(CONFIGS[command], [config_file] if config_file else [], flags)
    if type(given.get("reward_label")) is int:  # as YAML reads a label's number
        given["reward_label"] = str(given["reward_label"])
    given = {name: checked(declared[name], value) for name, value in given.items() if value is not None}
    refuse_urls({f"--{name}": value for name, value in given.items()})

    if config_file and given.get("output") and full_path(given["output"]) == full_path(str(config_file)):
        raise UserError(f"--output {given['output']} would replace an input. Choose another name.")
    prints_rows = command == "score" and not (given.get("output") or given.get("audit"))
    if prints_rows and as_json:
        raise UserError("--json needs standard output for itself, where the rows would go. Add --output or --audit.")
    set_up_process(sys.stderr if as_json or prints_rows or command == "chat" else sys.stdout, verbose)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        summary = {"eval": _eval, "score": _score, "chat": _chat}[command](given)
        if as_json:
            print(json.dumps(summary))
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would meet it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(command: str, arguments: list[str]) -> dict[str, Any]:
    parser = FlagParser(command, HELP[command], _USAGE[command])
    if command == "score":
        parser.add_argument("named", nargs="*", metavar="INPUT", help="the same as --data_path")
    else:
        parser.add_argument("named", nargs="?", metavar="MODEL", help="the same as --model_name_or_path")
    parser.add_argument("--config", metavar="FILE.yaml", type=Path, help="settings by the flags' names; flags win")
    parser.add_argument("--verbose", action="store_true", help="show the libraries' own logs")
    if command != "chat":
        parser.add_argument("--json", action="store_true", help="print the summary, alone on standard output")
    parser.add_settings(CONFIGS[command])
    flags = vars(parser.parse(arguments))
    if named := flags.pop("named"):
        name = "data_path" if command == "score" else "model_name_or_path"
        if name in flags:
            parser.error(f"{named[0] if command == 'score' else named} and --{name} stand for the same. Give one")
        flags[name] = named
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(f"d3rlhf {command} runs in one process. Start it without the launcher.")
    return flags


def _eval(given: dict[str, Any]) -> dict[str, Any]:
    config, provenance = eval_settings(given)
    check_output(config, config.data_path, (".json",))
    from training.evaluation.evaluate import run_eval

    with redirect_stdout(sys.stderr):  # what a reward function prints must not land before the JSON
        return run_eval(config, provenance)


def _score(given: dict[str, Any]) -> dict[str, Any]:
    if not given.get("reward_function"):
        given = {"reward_model_name_or_path": DEFAULT_REWARD_MODEL} | given
    config = ScoreConfig(**given)
    check_output(config, config.data_path or (), (".jsonl", ".ndjson", ".jsonl.gz", ".jsonl.zst"))
    from training.evaluation.score import run_score

    return run_score(config)


def _chat(given: dict[str, Any]) -> None:
    config = ChatConfig(**given)
    config.model_name_or_path = model_folder(config.model_name_or_path)
    from training.evaluation.chat import run_chat

    run_chat(config)
