"""Runs the GPU tests and the speed table with what is installed, and no network.

Each part has under ten minutes and leaves its results in --folder. A part that has passed on this hardware is not run
again.
"""

import argparse
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import machine
import psutil
from compare import ROWS
from huggingface_hub import try_to_load_from_cache
from meter import ON_GPU
from stand_ins import SMOLLM2_135M, write_model, write_pairs

from training.config.data import DEFAULT_MODEL

_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
_RUNS = "tests/gpu/test_runs_on_cuda.py"
_PRECISION = "tests/gpu/test_bf16_on_cuda.py"
_RL = "tests/gpu/test_rl_on_cuda.py"
_COMMAND = "test_the_command_runs"
_PIPELINE = "test_the_pipeline_trains_stops_and_resumes"
_SECONDS_PER_PART = 540
# A whole run starts processes of its own, so those tests are spread over several parts.
TEST_PARTS = {
    "kernels": ["tests/gpu", "--ignore", _RUNS, "--ignore", _PRECISION, "--ignore", _RL],
    "precision": [_PRECISION],
    "command": [_RUNS, "-k", _COMMAND],
    "fp16-and-offload": [_RUNS, "-k", f"{_PIPELINE} and (fp16 or offload)"],
    "lora-and-two-gpus": [_RUNS, "-k", f"{_PIPELINE} and not (fp16 or offload)"],
    "rl": [_RUNS, "-k", f"not {_COMMAND} and not {_PIPELINE}"],
    "tools-and-losses": [_RL],
}


def main() -> None:
    parts = [*TEST_PARTS, *ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, metavar="PART", help=", ".join(parts))
    parser.add_argument("--data_path", help="preference pairs (default: synthetic ones)")
    parser.add_argument("--model", help=f"default: {DEFAULT_MODEL} if cached, or else random weights of its shape")
    parser.add_argument("--scale", type=int, default=8 if ON_GPU else 1, help="multiplies every global batch")
    parser.add_argument("--folder", type=Path, default=Path("output/gpu"))
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not ON_GPU:
        print("There is no CUDA device: the GPU tests will skip, and the table will be the CPU's.")
    setup = str([machine.description(), arguments.model, arguments.data_path, arguments.scale])
    unfinished = []
    for part in arguments.parts:
        passed = folder / f"{part}.passed"
        log = folder / f"{part}.log"
        if not (passed.exists() and passed.read_text() == setup):
            if run_part(_command(part, arguments, folder), log, _SECONDS_PER_PART):
                passed.write_text(setup)
            else:
                unfinished.append(part)
        outcome = log.read_text().strip().splitlines()[-1:] if part in TEST_PARTS else []
        print(f"{part}: {'FAILED' if part in unfinished else 'done'}, see {log}", *outcome, flush=True)
    if (folder / "table.md").exists():
        print(f"\n{(folder / 'table.md').read_text()}")
    if unfinished:
        sys.exit(
            f"These parts failed or ran out of time, and the same command goes on with them: {' '.join(unfinished)}"
        )


def _command(part: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    if part in TEST_PARTS:
        return [sys.executable, "-m", "pytest", "--verbose", f"--junitxml={folder / part}.xml", *TEST_PARTS[part]]
    data = arguments.data_path or write_pairs(folder / "synthetic-pairs.jsonl", 1500 * arguments.scale)
    is_cached = all(isinstance(try_to_load_from_cache(DEFAULT_MODEL, name), str) for name in _MODEL_FILES)
    model = arguments.model or (DEFAULT_MODEL if is_cached else write_model(folder / "random-135M", SMOLLM2_135M))
    flags = ["--model", model, "--rows", part, "--scale", str(arguments.scale), "--folder", str(folder), "--resume"]
    return [sys.executable, str(Path(__file__).with_name("compare.py")), data, *flags]


def run_part(command: list[str], log: Path, seconds: float) -> bool:
    """Whether it passed in time."""
    with log.open("a") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=os.environ | _OFFLINE)
        try:
            return process.wait(seconds) == 0
        except psutil.TimeoutExpired:
            for each in [process, *process.children(recursive=True)]:  # or they would keep the GPU
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
            print(f"\nStopped after {seconds} s.", file=file)
            return False


if __name__ == "__main__":
    main()
