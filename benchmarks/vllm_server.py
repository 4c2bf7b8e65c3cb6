"""Short GRPO runs on a real vLLM server on loopback: how its log-probs agree with the actor's, as the weights move.

The server runs in an environment of its own, which `make bench-vllm` fills with a third party's CPU build.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from unittest import mock

from transformers import AutoModelForCausalLM

from training import GRPOConfig, run_grpo
from training.errors import ServerError
from training.rollout.vllm.agreement import Agreement
from training.rollout.vllm.server import Server

VARIABLES = {
    # Unless told, it finds its address by a route to a public host, and reports its use.
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}  # fmt: skip
FLAGS = "--logprobs-mode processed_logprobs --enable-lora --enforce-eager --max-model-len 256 --max-num-seqs 16"
RUNS = {
    "all weights": {"actor_learning_rate": 1e-4},
    "LoRA's adapter": {"actor_lora_dim": 8, "only_optimize_lora": True, "actor_lora_learning_rate": 5e-3},
    "all weights, `--async_rollouts`": {"actor_learning_rate": 1e-4, "async_rollouts": True},
}
THINGS = ("a cat", "the sea", "a train", "winter", "bread", "a violin", "the moon", "a city", "rain", "a garden")
ASKS = ("Describe {}.", "Write a line about {}.", "What do you think of {}?", "Tell me a fact about {}.")
REWARD = "def capitals(completions, **_):\n    return [sum(map(str.isupper, text)) for text in completions]\n"
START_SECONDS = 600


@contextmanager
def serving(python: str, model: str) -> Iterator[str]:
    """Yields the URL. The module is what `vllm serve` runs; that command does not start in the CPU build."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [python, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model, *FLAGS.split()]
    command += ["--host", "127.0.0.1", "--port", str(port), "--kv-cache-memory-bytes", str(150 * 10**6)]

    def is_ready() -> bool:
        with suppress(ServerError):
            return bool(Server(url, 60).ask("/v1/models"))
        return False

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(command, env=os.environ | VARIABLES, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"vLLM did not start:\n{log.read()[-3000:]}")
                time.sleep(1)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # its engine too


def measure(config: GRPOConfig, start: dict) -> list[str]:
    """One run's cells of the table."""
    with mock.patch.object(Agreement, "fault", autospec=True, side_effect=Agreement.fault) as check:
        summary = run_grpo(config)
    first, *later = (call.args[1] for call in check.call_args_list)
    differences = [float((each.actor - each.server).abs().mean()) for each in (first, *later)]
    lines = [json.loads(line) for line in Path(config.output_dir, "metrics.jsonl").read_text().splitlines()]
    mismatch = fmean(line["sampling/sampling_logp_difference/mean"] for line in lines if "loss" in line)
    end = AutoModelForCausalLM.from_pretrained(Path(config.output_dir, "actor")).state_dict()
    moved = sum(float((end[name].float() - weight.float()).square().sum()) for name, weight in start.items())
    size = sum(float(weight.float().square().sum()) for weight in start.values())
    return [
        f"{(moved / size) ** 0.5:.3%}",
        f"{(later[-1].actor - first.actor).abs().mean():.2f}",
        f"{differences[0]:.3f}",
        f"{min(differences[1:]):.3f} to {max(differences[1:]):.3f}",
        f"{mismatch:.3f}",
        f"{summary['before']['eval_reward']:.2f} → {summary['after']['eval_reward']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm_python", default=".venv-vllm/bin/python")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    start = AutoModelForCausalLM.from_pretrained(arguments.model).state_dict()  # the server then finds it offline
    table = [
        "| Sent | Weights moved | Log-probs moved | Difference at first | After updates | On the answers | Reward |",
        "|---|---|---|---|---|---|---|",
    ]
    with tempfile.TemporaryDirectory() as name, serving(arguments.vllm_python, arguments.model) as url:
        folder = Path(name)
        rows = [{"prompt": ask.format(thing)} for thing in THINGS for ask in ASKS]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "reward.py").write_text(REWARD)
        for number, (title, settings) in enumerate(RUNS.items()):
            config = GRPOConfig(
                actor_model_name_or_path=arguments.model,
                data_path=[str(folder / "rows.jsonl")],
                data_output_path=str(folder / "cache"),
                output_dir=str(folder / f"run{number}"),
                reward_function=[f"{folder / 'reward.py'}:capitals"],
                vllm_server=url,
                max_steps=arguments.steps,
                eval_fraction=0.3,
                eval_interval=0,
                per_device_generation_batch_size=2,
                per_device_training_batch_size=2,
                samples_per_prompt=4,
                max_answer_seq_len=16,
                temperature=0.8,
                **settings,
            )
            table.append(f"| {' | '.join([title, *measure(config, start)])} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
