"""The `d3rlhf` command: it parses the arguments, sets the process up, runs one command and gives an exit status."""

import json
import os
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from data_utils.common.user_code import was_loaded
from data_utils.errors import DataError, declare_url
from training.cli.commands import COMMANDS
from training.cli.console import say
from training.cli.parser import parse
from training.cli.process import ending_quietly_on_a_closed_pipe, set_up_process
from training.cli.settings import nearest
from training.errors import Interrupted, RankLostError, UserError
from training.launcher import place

_SECONDS_FOR_RANK_ZERO_TO_REPORT = 10


def main(arguments: Sequence[str] | None = None, script: Path | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit status."""
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments, script)
    except Interrupted as interruption:
        if place().rank == 0:
            say(interruption, sys.stderr)
        return interruption.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (UserError, DataError, RankLostError) as error:
        if place().local_rank:
            # Usually every rank meets the same fault. Rank 0 reports it, and the launcher then ends the others.
            time.sleep(_SECONDS_FOR_RANK_ZERO_TO_REPORT)
        say(f"error: {error}", sys.stderr)
        return 1 if isinstance(error, RankLostError) else 2
    return 0


def launch(command: str, script: str) -> int:
    """The entry point of `train.py` and `launch/stageN.sh`: a command, with the defaults in the YAML file beside it."""
    if was_loaded(Path(script)):
        raise UserError('It starts a run when it is imported. Put its launch() under `if __name__ == "__main__":`.')
    return main([command, *sys.argv[1:]], Path(os.path.relpath(script)))


def _dispatch(arguments: Sequence[str], script: Path | None) -> None:
    for argument in arguments:
        declare_url(argument)  # so that its password is masked in any message that quotes it
    # The launcher puts --local_rank before the command. The same number is in the environment.
    name, *rest = [argument for argument in arguments if not argument.startswith("--local_rank=")] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: d3rlhf COMMAND [flags]\n")
        for each, command in COMMANDS.items():
            print(f"  {each:<8} {command.config.__doc__}")
        print("\nd3rlhf COMMAND --help lists a command's flags.")
    elif name == "--version":
        print(metadata.version("d3-rlhf"))
    elif name in COMMANDS:
        command = COMMANDS[name]
        call = parse(name, command, rest, script)
        needs_stdout = call.as_json or command.prints_results(call)
        set_up_process(sys.stderr if needs_stdout else sys.stdout, call.verbose, call.colour)
        summary = command.run(call)
        if call.as_json:
            with ending_quietly_on_a_closed_pipe():
                print(json.dumps(summary))
    else:
        raise UserError(f"d3rlhf has no command {name}. {nearest(name, COMMANDS)}")
