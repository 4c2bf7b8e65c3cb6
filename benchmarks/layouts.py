"""What a rank holds under pipeline and under sequence parallelism, as a share of what one rank holds alone."""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

FIGURES = "D3RLHF_BENCHMARK_FIGURES"
WORDS = ("river", "stone", "cloud", "green", "quick", "bright", "tree", "bird")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staged", nargs="*", default=["HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--split", nargs="*", default=["HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--length", type=int, default=4096, help="of the rows that are split")
    parser.add_argument("--dtype", default="fp32")
    arguments = parser.parse_args()
    print("| Model | Layout | Memory | One rank, GB | The larger of two, GB | Share |\n|---|---|---|---|---|---|")
    cases = [(model, "pipeline", 64, "weights and optimizer") for model in arguments.staged]
    cases += [(model, "sequence", arguments.length, "activations") for model in arguments.split]
    for model, layout, length, figure in cases:
        flags = ["--model_name_or_path", model, "--dtype", arguments.dtype]
        alone = measure(1, flags, length)
        both = measure(2, [*flags, f"--{layout}_parallel_size", "2"], length)
        for name in (figure, "peak in training"):
            sizes = f"{alone[name] / 1e9:.2f} | {both[name] / 1e9:.2f} | {both[name] / alone[name]:.0%}"
            print(f"| {model.rpartition('/')[2]} | {layout} | {name} | {sizes} |", flush=True)


def measure(ranks: int, flags: list[str], length: int) -> dict[str, int]:
    """Of the second step of SFT on one row, as Adam's state exists only after the first."""
    draw = random.Random(0)
    rows = [{"prompt": f"Go on {at}.", "chosen": " ".join(draw.choices(WORDS, k=2 * length))} for at in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        given = {"data_path": folder / "rows.jsonl", "data_split": "1,0,0", "eval_fraction": 0, "max_seq_len": length}
        given |= {"per_device_train_batch_size": 1, "output_dir": folder / "run", "data_output_path": folder / "cache"}
        flags = [*flags, *(part for key, value in given.items() for part in (f"--{key}", str(value)))]
        launcher = [str(Path(sys.executable).with_name("deepspeed")), "--master_port", str(port)]
        command = [*launcher, "--num_accelerators", str(ranks), __file__, "sft", *flags]
        done = subprocess.run(command, env=os.environ | {FIGURES: name}, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        found = [json.loads(path.read_text()) for path in folder.glob("rank*.json")]
    return {figure: max(each[figure] for each in found) for figure in found[0]}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def run_as_rank() -> None:
    from data_utils.common.allocator import release_freed_memory
    from training.cli import main as d3rlhf
    from training.engine.trained_model import TrainedModel

    train_on = TrainedModel.train_on

    def measuring(trained: TrainedModel[Any], passes: Any) -> None:
        """Activations are what the passes add to the resident memory, at their peak."""
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        before = resident("VmRSS")
        train_on(trained, passes)
        adam = trained.engine.basic_optimizer
        masters = [each for group in adam.param_groups for each in group["params"]]
        moments = [value for state in adam.state.values() for value in state.values()]
        storages = (each.untyped_storage() for each in (*trained.model.parameters(), *masters, *moments))
        figures = {
            "weights and optimizer": sum({each.data_ptr(): each.nbytes() for each in storages}.values()),
            "activations": resident("VmHWM") - before,
            "peak in training": resident("VmHWM"),
        }
        Path(os.environ[FIGURES], f"rank{trained.ranks.rank}.json").write_text(json.dumps(figures))

    with mock.patch.object(TrainedModel, "train_on", measuring):
        sys.exit(d3rlhf())


if __name__ == "__main__":
    run_as_rank() if FIGURES in os.environ else main()
