"""Times d3-rlhf and its peers in turn, on the same models and rows, and writes the table.

Each side's result is saved in --folder as soon as it is there, with every step's figures and every tuning's trial.
"""

import argparse
import functools
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from logging import getLogger
from pathlib import Path
from typing import Any

import machine
import table
from jobs import ROWS_PER_STEP, SUPERVISED, Job, make_job, run
from meter import ON_GPU
from mistakes import time_mistakes
from peers import peers_of
from transformers import logging

from data_utils.common.output_files import write_atomically
from training.config.data import DEFAULT_MODEL

Result = dict[str, Any]
ROWS = ["mistakes", *ROWS_PER_STEP]


class Results:
    """A file for each side of each row. Those from other hardware or settings are not read."""

    def __init__(self, folder: Path, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.failed = False
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def of(self, row: str) -> dict[str, Result]:
        """By side."""
        found = (json.loads(path.read_text()) for path in sorted(self._folder.glob(f"{row}-*.json")))
        return {result["side"]: result for result in found if result["setup"] == self.setup}

    def forget(self, row: str, sides: str = "*") -> None:
        for path in self._folder.glob(f"{row}-{sides}.json"):
            path.unlink()

    def ensure(self, row: str, side: str, measure: Callable[[], Result]) -> Result:
        """Measures it, unless it is there. A side that is missing or fails leaves its reason, and the run goes on."""
        if (kept := self.of(row).get(side)) and "reason" not in kept:
            return kept
        started = time.perf_counter()
        try:
            result = measure()
            if side not in table.OURS.values():
                self.forget(row, "ours-*")  # ours follows its peers, whose answers it may replay
        except ChildProcessError as error:
            is_missing = side not in table.OURS.values() and str(error).splitlines()[-1].startswith("ModuleNotFound")
            result = {"reason": "skipped, as it is not installed" if is_missing else "it failed"}
            if not is_missing:
                self.failed = True
                print(f"{row}, {side} failed with {error}", file=sys.stderr)
        outcome = result.get("reason", "done")
        print(f"{row}, {side}: {outcome} ({time.perf_counter() - started:.0f} s)", result.get("trials", ""), flush=True)
        result |= {"side": side, "setup": self.setup}
        _write(self._folder / f"{row}-{re.sub(r'[^A-Za-z0-9]+', '-', side)}.json", json.dumps(result))
        return result


def main() -> None:
    arguments = _parse()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    getLogger("DeepSpeed").disabled = True  # saving a model imports it, and it would log into the table
    setup = {"hardware": machine.description(), "on_gpu": ON_GPU, "dtype": machine.default_dtype()}
    setup |= {name: getattr(arguments, name) for name in ("model", "repeats", "scale")}
    results = Results(arguments.folder / "results", setup | {"data": Path(arguments.data_path).name})
    print(setup["hardware"], flush=True)
    for row in () if arguments.resume else arguments.rows:
        results.forget(row)
    text = ""
    for row in arguments.rows:
        _measure_row(row, results, arguments)
        text = table.render(setup, {each: results.of(each) for each in ROWS})
        _write(arguments.folder / "table.md", text)
        if arguments.docs:
            _write(arguments.docs, table.placed(text, arguments.docs.read_text()))
    print(f"\n{text}")
    if results.failed:
        sys.exit("Some sides failed. --resume tries those again.")


def _write(path: Path, text: str) -> None:
    write_atomically(path, text.encode())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", help="preference pairs")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="measure these; the others are kept")
    parser.add_argument("--resume", action="store_true", help="measure only what --folder lacks")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every global batch")
    parser.add_argument("--folder", type=Path, default=Path("output/speed"))
    parser.add_argument("--docs", type=Path, help="the page whose table is replaced")
    arguments = parser.parse_args()
    if arguments.repeats < 3:
        parser.error("A median needs at least three --repeats.")
    if arguments.scale < 1:
        parser.error("--scale must be at least 1.")
    if not Path(arguments.data_path).exists():
        parser.error(f"{arguments.data_path} does not exist.")
    if arguments.docs and not (arguments.docs.is_file() and table.PLACE.search(arguments.docs.read_text())):
        parser.error(f"{arguments.docs} has no place for the table.")
    return arguments


def _measure_row(row: str, results: Results, arguments: argparse.Namespace) -> None:
    dtype = results.setup["dtype"]
    inputs = arguments.model, arguments.data_path
    if row == "mistakes":
        results.ensure(row, table.OURS[dtype], functools.partial(time_mistakes, *inputs, arguments.repeats))
        return
    job = functools.cache(lambda: make_job(row, *inputs, arguments.repeats + 1, arguments.scale, arguments.folder))

    def measured(side: str, python: str, program: str, more: Job, variables: dict[str, str] | None = None) -> Result:
        def measure() -> Result:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
                Path(scratch, "job.json").write_text(json.dumps(job() | more | {"side": side}))
                run([python, str(Path(__file__).with_name(program)), scratch], variables)
                return json.loads(Path(scratch, "result.json").read_text())

        return results.ensure(row, side, measure)

    # On a CPU an iteration of RL is so long that its first one tells the tunings apart.
    steps_to_compare = 1 if row in ("ppo", "grpo") and not ON_GPU else 2
    first_answers = None
    for peer in peers_of(row, dtype, arguments.scale):
        more = {"axes": peer.axes, "steps_to_compare": steps_to_compare}
        result = measured(peer.name, peer.python, peer.program, more, peer.variables)
        first_answers = result["steps"][0]["answers"] if "steps" in result else None
    for ours in dict.fromkeys([dtype, "fp32"] if row in SUPERVISED else [dtype]):
        measured(table.OURS[ours], sys.executable, "side_ours.py", {"dtype": ours, "first_answers": first_answers})


if __name__ == "__main__":
    main()
