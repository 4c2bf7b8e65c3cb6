"""Measures each rank's peak memory in real runs under the launcher, beside the estimate that the run prints."""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

LORA = "--lora_dim 16 --only_optimize_lora"
PPO_LORA = "--actor_lora_dim 16 --critic_lora_dim 16 --only_optimize_lora"
CASES = {
    **{f"SFT, ZeRO-{stage}": f"sft --zero_stage {stage}" for stage in range(4)},
    "SFT, LoRA": f"sft {LORA}",
    "SFT, LoRA, ZeRO-3": f"sft {LORA} --zero_stage 3",
    "SFT, ZeRO-2, offload": "sft --zero_stage 2 --offload",
    "SFT, checkpointing": "sft --gradient_checkpointing",
    "SFT, D3 on batches": "sft --d3_solver balanced",
    "SFT, pipeline": "sft --pipeline_parallel_size 2",
    "SFT, sequence, ZeRO-1": "sft --sequence_parallel_size 2 --zero_stage 1",
    "Reward, ZeRO-2": "reward --zero_stage 2",
    "PPO, ZeRO-0": "ppo",
    "PPO, ZeRO-3": "ppo --actor_zero_stage 3 --critic_zero_stage 3",
    "PPO, LoRA": f"ppo {PPO_LORA}",
}
PEAKS = "D3RLHF_BENCHMARK_PEAKS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="preference pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    arguments = parser.parse_args()
    print("| Run | Measured, GB | Estimate, GB | Off by |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases:
            measured, estimated = measure(CASES[name].split(), arguments, Path(folder))
            print(
                f"| {name} | {measured / 1e9:.2f} | {estimated / 1e9:.2f} | {estimated / measured - 1:+.0%} |",
                flush=True,
            )


def measure(command: list[str], arguments: argparse.Namespace, folder: Path) -> tuple[int, int]:
    """Two steps, as Adam's state exists only after the first."""
    size, length, output = arguments.batch_size, arguments.length, folder / command[0]
    given = {
        "data_path": arguments.data,
        "data_split": "2,4,4",
        "max_steps": 2,
        "dtype": arguments.dtype,
        "max_eval_rows": 2,
        "output_dir": output,
    }
    if command[0] == "ppo":
        if not (folder / "reward").exists():
            measure(["reward"], arguments, folder)
        given |= {"actor_model_name_or_path": arguments.model, "critic_model_name_or_path": folder / "reward"}
        given |= {"per_device_generation_batch_size": size, "per_device_training_batch_size": size}
        given |= {"max_prompt_seq_len": length - 32, "max_answer_seq_len": 32}
    else:
        given |= {"model_name_or_path": arguments.model, "max_seq_len": length, "per_device_train_batch_size": size}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--master_port", str(port)]
    flags = [part for name, value in given.items() for part in (f"--{name}", str(value))]
    with tempfile.TemporaryDirectory() as peaks:
        done = subprocess.run(
            [*launcher, "--num_accelerators", str(arguments.ranks), __file__, *command, *flags, "--overwrite"],
            env=os.environ | {PEAKS: peaks},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        peak = max(int(path.read_text()) for path in Path(peaks).iterdir())
    return peak, json.loads((output / "summary.json").read_text())["estimated_bytes"]


def run_as_rank() -> None:
    import torch

    from training.cli import main as d3rlhf

    status = d3rlhf()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        peak = total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    Path(os.environ[PEAKS], os.environ["RANK"]).write_text(str(peak))
    sys.exit(status)


if __name__ == "__main__":
    run_as_rank() if PEAKS in os.environ else main()
