"""The `d3rlhf` command. Heavy libraries are imported only once the arguments are known to be good."""

import json
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

import training
from data_utils.common.credentials import declare_url
from data_utils.dedup import DedupConfig, deduplicate
from data_utils.errors import DataError
from training.cli import judging
from training.cli.chat_flags import add_chat_flags, take_chat_flags, with_chat_flags
from training.cli.console import say
from training.cli.init import copy_bundled
from training.cli.parser import FlagParser
from training.cli.process import set_up_process
from training.cli.settings import given_settings, refuse_urls, resolve
from training.config.commands import DPOConfig, PPOConfig, PrepareConfig, RewardConfig, SFTConfig, TrainConfig
from training.config.fields import Settings, checked
from training.config.files import full_path, nearest
from training.errors import Interrupted, RankLostError, UserError, first_line, see
from training.folders.saved_runs import saved_run

logger = logging.getLogger(__name__)

COMMANDS: dict[str, type[Settings]] = {
    "train": TrainConfig,
    "sft": SFTConfig,
    "reward": RewardConfig,
    "ppo": PPOConfig,
    "dpo": DPOConfig,
    "prepare": PrepareConfig,
}
_INIT_HELP = "Write launch/ and ds_configs/ into a folder."
_REPORT_HELP = "Write one HTML page about a run, finished or not."
_STAGES = ("sft", "reward", "ppo")
_SECONDS_FOR_RANK_ZERO_TO_REPORT = 10


def main(arguments: Sequence[str] | None = None) -> int:
    return _exit_status(lambda: _dispatch(_own_arguments(sys.argv[1:] if arguments is None else arguments)))


def launch(command: str, script: str) -> int:
    """The entry point of `launch/stageN.sh`: a command, with the defaults in the YAML file beside the script."""
    return _exit_status(lambda: _run(command, _own_arguments(sys.argv[1:]), Path(os.path.relpath(script))))


def _exit_status(action: Callable[[], None]) -> int:
    try:
        action()
    except Interrupted as interruption:
        if os.environ.get("RANK", "0") == "0":
            say(interruption, sys.stderr)
        return interruption.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (UserError, DataError, RankLostError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Usually every rank meets the same fault. Rank 0 reports it, and the launcher then ends the others.
            time.sleep(_SECONDS_FOR_RANK_ZERO_TO_REPORT)
        say(f"error: {error}", sys.stderr)
        return 1 if isinstance(error, RankLostError) else 2
    return 0


def _own_arguments(arguments: Sequence[str]) -> list[str]:
    """The launcher puts --local_rank first; the same number is in the environment."""
    for argument in arguments:
        declare_url(argument)  # before any message can quote it
    return [argument for argument in arguments if not argument.startswith("--local_rank=")]


def _dispatch(arguments: list[str]) -> None:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        descriptions = {name: kind.__doc__ for name, kind in COMMANDS.items()}
        descriptions |= judging.HELP | {"report": _REPORT_HELP, "dedup": DedupConfig.__doc__, "init": _INIT_HELP}
        print("usage: d3rlhf COMMAND [flags]\n")
        print(*(f"  {name:<8} {text}" for name, text in descriptions.items()), sep="\n")
        print("\nd3rlhf COMMAND --help lists a command's flags.")
    elif command == "--version":
        print(metadata.version("d3-rlhf"))
    elif command == "init":
        _init(arguments[1:])
    elif command == "dedup":
        _dedup(arguments[1:])
    elif command == "report":
        _report(arguments[1:])
    elif command in judging.HELP:
        with _pointing_to_help():
            judging.run(command, arguments[1:])
    elif command in COMMANDS:
        _run(command, arguments[1:])
    else:
        known = [*COMMANDS, *judging.HELP, "report", "dedup", "init"]
        raise UserError(f"d3rlhf has no command {command}. {nearest(command, known)}")


def _init(arguments: list[str]) -> None:
    parser = FlagParser("init", _INIT_HELP, "DIR [--overwrite]")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--overwrite", action="store_true", help="replace files that were edited")
    parsed = parser.parse(arguments)
    refuse_urls({"DIR": arguments})
    copy_bundled(parsed.folder, parsed.overwrite)
    say(f"Wrote launch/ and ds_configs/ into {parsed.folder.resolve()}")
    print("Next, in that folder: deepspeed launch/stage1.sh")


def _report(arguments: list[str]) -> None:
    parser = FlagParser("report", _REPORT_HELP, "RUN [--output FILE]")
    parser.add_argument("run", metavar="RUN", type=Path, help="the --output_dir of a stage or of train")
    parser.add_argument("--output", metavar="FILE", type=Path, help="where to (default: report.html in RUN)")
    parsed = parser.parse(arguments)
    refuse_urls({"RUN or --output": [argument.removeprefix("--output=") for argument in arguments]})
    from training.reporting.report import write_report

    say(f"Wrote {write_report(parsed.run, parsed.output)}")


def _dedup(arguments: list[str]) -> None:
    parser = FlagParser("dedup", DedupConfig.__doc__, "INPUT... --output FILE [flags]")
    parser.add_argument("--config", metavar="FILE.yaml", type=Path, help="settings by the flags' names; flags win")
    parser.add_argument("--verbose", action="store_true", help="show the libraries' own logs")
    parser.add_argument("--json", action="store_true", help="print the summary, alone on standard output")
    parser.add_settings(DedupConfig, positional="inputs")
    flags = vars(parser.parse(arguments))
    as_json, config_file = flags.pop("json"), flags.pop("config")
    set_up_process(sys.stderr if as_json else sys.stdout, flags.pop("verbose"))
    given = given_settings(DedupConfig, [config_file] if config_file else [], flags)
    if not given.get("inputs") or not given.get("output"):
        parser.error("Give the inputs first, and then --output FILE")
    declared = {each.name: each for each in fields(DedupConfig)}
    values = {name: checked(declared[name], value) for name, value in given.items() if value is not None}
    if config_file and full_path(str(config_file)) in (
        full_path(values.get(name, ".")) for name in ("output", "removed")
    ):
        raise UserError(f"The run would replace --config {config_file}, and an input is never written.")
    summary = deduplicate(DedupConfig(**values))
    if as_json:
        print(json.dumps(summary))


def _run(command: str, arguments: list[str], script: Path | None = None) -> None:
    kind = COMMANDS[command]
    parser = FlagParser(command, kind.__doc__)
    parser.add_argument("--config", metavar="FILE.yaml", type=Path, help="settings by the flags' names; flags win")
    parser.add_argument("--verbose", action="store_true", help="show the libraries' own logs")
    parser.add_argument("--local_rank", metavar="N", help="set by the launcher")
    if command == "prepare":
        parser.add_argument("--json", action="store_true", help="print one JSON object, alone on standard output")
    parser.add_settings(kind)
    add_chat_flags(parser, command)
    flags = vars(parser.parse(arguments))
    del flags["local_rank"]
    as_json, config_file = flags.pop("json", False), flags.pop("config")
    colour = command == "prepare" and not as_json and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    set_up_process(sys.stderr if as_json else sys.stdout, flags.pop("verbose"), colour)

    yaml_files = [script.with_suffix(".yaml")] if script and script.with_suffix(".yaml").exists() else []
    chat_flags = take_chat_flags(flags)
    config = with_chat_flags(
        resolve(kind, [*yaml_files, config_file] if config_file else yaml_files, flags), chat_flags
    )
    refuse_urls({f"--{name}": value for name, value in vars(config).items()})
    if command == "prepare":
        from training.stages.prepare import FORMAT_VERSION, manage_caches, run_prepare

        report = manage_caches(config) if config.list_caches or config.clear_caches else run_prepare(config, colour)
        if as_json:
            print(json.dumps({"format_version": FORMAT_VERSION, **report}))
        return
    with _pointing_to_help():
        getattr(training, "run_pipeline" if command == "train" else f"run_{command}")(config)
    if not config.save_adapter_only:
        logger.info("Next: %s", _next_command(command, config, script))


@contextmanager
def _pointing_to_help() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{error} {see('data-that-will-not-load')}") from None
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
            raise
        logger.debug("Memory ran out", exc_info=True)
        raise UserError(f"Memory ran out ({first_line(error)[:200]}). {see('running-out-of-memory')}") from None


def _next_command(command: str, config: Any, script: Path | None) -> str:
    output = Path(config.output_dir)
    last_stages = {"dpo": ".", "ppo": "actor", "train": "ppo/actor"}
    if (run := saved_run(config.output_dir)) and run.data().get("left_to_other_stages") == 0:
        last_stages["sft"] = "."
    if subfolder := last_stages.get(command):
        return shlex.join(["d3rlhf", "chat", "--model_name_or_path", str(output / subfolder)])
    stage = _STAGES.index(command) + 1
    if command == "sft":
        values = {"model_name_or_path": str(output)}
    else:
        values = {"actor_model_name_or_path": config.model_name_or_path, "critic_model_name_or_path": str(output)}
    values["output_dir"] = str(output.with_name(_STAGES[stage]) if output.name == command else output / _STAGES[stage])
    defaults = COMMANDS[_STAGES[stage]]()
    flags = [
        part for name, value in values.items() if value != getattr(defaults, name) for part in (f"--{name}", value)
    ]
    start = ["deepspeed", str(script.with_name(f"stage{stage + 1}.sh"))] if script else ["d3rlhf", _STAGES[stage]]
    return shlex.join(start + flags)
