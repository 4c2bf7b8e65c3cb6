"""Kills each stage with SIGKILL at random moments, resumes it, and compares the end with an unbroken run's."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file

SUPERVISED = "--per_device_train_batch_size 4 --learning_rate 1e-4"
STAGES = {
    "sft": f"{SUPERVISED} --data_order d3 --d3_window 8",
    "reward": f"{SUPERVISED} --zero_stage 2",
    "ppo": "--per_device_generation_batch_size 4 --per_device_training_batch_size 2 --max_answer_seq_len 8 "
    "--enable_ema --target_kl 0.1 --kl_horizon 50",
}
SHARE_AIMED_AT_SAVES = 1 / 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--kills", type=int, default=20, help="for each stage")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    arguments = parser.parse_args()
    generator, lost = random.Random(arguments.seed), False
    print(
        "| Stage | Steps | Kills | In a save | Steps taken again | Metrics | Weights |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as name:
        root, steps = Path(name), 4 * arguments.kills
        starts = {
            "sft": ["--model_name_or_path", arguments.model],
            "reward": ["--model_name_or_path", f"{root}/sft"],
            "ppo": ["--actor_model_name_or_path", f"{root}/sft", "--critic_model_name_or_path", f"{root}/reward"],
        }
        for stage, flags in STAGES.items():
            command = [sys.executable, "-m", "training", stage, *starts[stage], *flags.split()]
            if stage == "ppo":  # it takes two failed evaluations to stop early, and the second is then the last
                command += ["--eval_interval", str(steps // 2)]
            command += f"--max_steps {steps} --max_eval_rows 8 --save_steps 2 --resume --output_dir".split()
            unbroken, broken = root / stage, root / f"{stage}-killed"
            subprocess.run([*command, unbroken], check=True, stdout=subprocess.DEVNULL)
            step_seconds = json.loads((unbroken / "summary.json").read_text())["seconds"] / steps
            in_a_save = repeated = 0
            for target in sorted(generator.sample(range(1, steps - 6), arguments.kills)):
                in_a_save += kill_once([*command, str(broken)], broken, target, step_seconds, generator)
                saved = [int(path.name.split("-")[1]) for path in broken.glob("checkpoints/step-*")]
                repeated += steps_logged(broken) - max(saved, default=0)
            subprocess.run([*command, broken], check=True, stdout=subprocess.DEVNULL)
            same = [logs(broken) == logs(unbroken), same_weights(broken, unbroken)]
            verdicts = " | ".join("identical" if each else "DIFFERENT" for each in same)
            print(f"| {stage} | {steps} | {arguments.kills} | {in_a_save} | {repeated} | {verdicts} |", flush=True)
            lost |= not all(same)
    sys.exit(lost)


def kill_once(command: list[str], folder: Path, step: int, step_seconds: float, generator: random.Random) -> bool:
    """At a random time after `step` is logged, or a few milliseconds into the next save. True if it hit a save."""
    started = time.time()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:

        def wait_until(condition: Callable[[], bool]) -> None:
            while not condition():
                if process.poll() is not None:
                    raise SystemExit(f"The run ended by itself, with status {process.returncode}: {command}")
                time.sleep(0.002)

        wait_until(lambda: steps_logged(folder, since=started) >= step)
        if generator.random() < SHARE_AIMED_AT_SAVES:
            wait_until(lambda: is_saving(folder, started))
            time.sleep(generator.uniform(0, 0.1))
        else:
            time.sleep(generator.uniform(0, step_seconds))
        os.kill(process.pid, signal.SIGKILL)
    return is_saving(folder, started)


def is_saving(folder: Path, since: float) -> bool:
    """An earlier kill may have left an unfinished save."""
    try:
        return (folder / "checkpoints/.saving/loop").stat().st_mtime > since
    except FileNotFoundError:
        return False


def steps_logged(folder: Path, since: float = 0) -> int:
    try:
        path = folder / "metrics.jsonl"
        return path.read_text().count('"loss"') if path.stat().st_mtime > since else 0
    except FileNotFoundError:
        return 0


def logs(folder: Path) -> list[dict[str, object]]:
    lines = (line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines())
    return [json.loads(line) | {"seconds": None} for line in lines]


def same_weights(folder: Path, expected: Path) -> bool:
    paths = list(expected.rglob("model.safetensors"))
    pairs = [(load_file(path), load_file(folder / path.relative_to(expected))) for path in paths]
    return bool(pairs) and all(a.keys() == b.keys() and all(a[name].equal(b[name]) for name in a) for a, b in pairs)


if __name__ == "__main__":
    main()
