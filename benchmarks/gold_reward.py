"""Trains on a model-labelled set of pairs, and judges unseen prompts with the labelling classifier itself.

What is finished in --folder is not run again, so --methods and --seeds can be spread over several processes.
With --precisions it compares only PPO in fp32, in bf16, and in bf16 with int8 rollouts, on half the answers.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
from gold_data import GOLD, GOLD_LABEL, NEW_TOKENS, build

from training import DPOConfig, PPOConfig, RewardConfig, SFTConfig, run_dpo, run_ppo, run_reward, run_sft
from training.cli import main as d3rlhf
from training.folders.layout import LAST
from training.trainer.rl.held_out import HeldOut

BATCH, LEARNING_RATE, KL_COEF, SNAPSHOTS = 32, 1e-5, 0.2, 3
RATES = {"actor_learning_rate": LEARNING_RATE, "critic_learning_rate": LEARNING_RATE}
WITH_CRITIC = {
    "ppo": RATES,
    # Reuse takes four times the steps, so it is also compared with steps four times as large.
    "large_steps": dict.fromkeys(RATES, 4 * LEARNING_RATE),
    "reuse": RATES | {"generation_batches": 4, "ppo_epochs": 4},
    "reuse_wide": RATES | {"generation_batches": 4, "ppo_epochs": 4, "cliprange": 0.9},
}
ONLINE = WITH_CRITIC | {"grpo": {"actor_learning_rate": LEARNING_RATE, "advantage": "grpo", "samples_per_prompt": 4}}
PRECISIONS = {
    "fp32": RATES | {"dtype": "fp32"},
    "bf16": RATES | {"dtype": "bf16"},
    "int8": RATES | {"dtype": "bf16", "rollout_dtype": "int8"},
}
METHODS = [*ONLINE, "dpo", "trl"]
HEADER = "| Method | Seed | Win rate | 95% interval | Gold reward | KL | Distinct 2-grams | Tokens | Stop |"
SMOOTHED_OVER = 256  # answers
OPENINGS = ("The hotel near the station", "After reading the first chapter", "Our team spent the week")
_ENVIRONMENT = dict(os.environ)  # before DeepSpeed sets LOCAL_RANK, which TRL would take for a launcher's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="English documents in the column text of a .jsonl.gz")
    parser.add_argument("--folder", type=Path, default=Path("output/gold"))
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--samples", type=int, help="answers that each method learns from (default: 2304)")
    parser.add_argument("--precisions", action="store_true", help="compare those, and not the methods")
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="the later ones run only ppo (default: 1 2 3; --precisions: 1)"
    )
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--peer_python", default=".venv-trl-ppo/bin/python", help="an environment with TRL 1.12")
    arguments = parser.parse_args()
    if not (arguments.folder / "unseen.jsonl").exists():
        build(arguments.text, arguments.model, arguments.folder)
    arguments.samples = arguments.samples or (1152 if arguments.precisions else 2304)
    if arguments.precisions:
        for seed in arguments.seeds or [1]:
            Trial(arguments, seed).compare_precisions()
        return
    trials = [Trial(arguments, seed) for seed in arguments.seeds or [1, 2, 3]]
    runs = [(trials[0], method) for method in arguments.methods]
    runs += [(trial, "ppo") for trial in trials[1:] if "ppo" in arguments.methods]
    rows = [trial.row(method) for trial, method in runs]
    print(HEADER, "|---" * 9 + "|", *rows, sep="\n")
    for trial in trials:
        accuracy = json.loads((trial.folder / "reward/summary.json").read_text())["after"]["eval_accuracy"]
        print(
            f"Seed {trial.seed}: the reward model ranks {accuracy:.1%} of its held-out pairs as the gold reward does."
        )
    if set(WITH_CRITIC) <= set(arguments.methods):
        trials[0].compare_reuse()
    if {"ppo", "trl"} <= set(arguments.methods):
        trials[0].compare_at_equal_kl()
    if "ppo" in arguments.methods:
        trials[0].show_answers()


class Trial:
    def __init__(self, arguments: argparse.Namespace, seed: int) -> None:
        self.seed, self.root, self.folder = seed, arguments.folder, arguments.folder / f"seed{seed}"
        self._samples, self._peer_python = arguments.samples, arguments.peer_python
        self._steps = arguments.samples // BATCH
        self._pairs = {"data_path": self.root / "pairs.jsonl", "data_split": "1,9,0", "per_device_train_batch_size": 16}
        run_sft(
            SFTConfig(model_name_or_path=self.root / "base", learning_rate=2e-5, **self._pairs, **self._into("sft"))
        )
        self._pairs["model_name_or_path"] = self.folder / "sft"
        run_reward(RewardConfig(learning_rate=1e-4, num_train_epochs=2, **self._pairs, **self._into("reward")))

    def row(self, method: str) -> str:
        result = self._judged(model := self._trained(method))
        (low, high), sides = result["win_rate_interval"], (result["baseline"], result["model"])
        name = f"{method}, not handed back" if model.name == LAST else method
        cells = [name, str(self.seed), f"{result['win_rate']:.1%}", f"{low:.0%} to {high:.0%}"]
        cells += [" → ".join(f"{side['reward']:.2f}" for side in sides), f"{result['kl']:.1f}"]
        cells += [" → ".join(f"{side['distinct_2']:.2f}" for side in sides), f"{sides[1]['answer_length']:.1f}"]
        cells += [" → ".join(f"{side['eos_rate']:.0%}" for side in sides)]
        return f"| {' | '.join(cells)} |"

    def compare_precisions(self) -> None:
        rows = []
        for method in PRECISIONS:
            row, steps = self.row(method), self._steps_of(method)
            mismatch = fmean(line.get("sampling/sampling_logp_difference/mean", 0) for line in steps)
            truncated = fmean(line.get("sampling/frac_modified_importance_sampling_ratio", 0) for line in steps)
            rows.append(f"{row} {mismatch:.3f} | {truncated:.2%} |")
        print(f"{HEADER} Mismatch | Weights truncated |", "|---" * 11 + "|", *rows, sep="\n")

    def compare_reuse(self) -> None:
        curves = {method: self._rewards_by_samples(method) for method in WITH_CRITIC}
        start, highest = curves["ppo"][SMOOTHED_OVER], min(max(curve.values()) for curve in curves.values())
        for goal in np.arange(np.ceil(2 * start) / 2, highest, 0.5):
            needed = {name: min(end for end in curve if curve[end] >= goal) for name, curve in curves.items()}
            print(f"Samples until the training reward is {goal:.1f}: {needed}")

    def compare_at_equal_kl(self) -> None:
        curves = {}
        for method in ("ppo", "trl"):
            steps = range(self._steps // SNAPSHOTS, self._steps, self._steps // SNAPSHOTS)
            models = [*(self.folder / method / f"step-{step}" for step in steps), self._trained(method)]
            results = [self._judged(model) for model in models]
            start = (0.0, results[0]["baseline"]["reward"])
            curves[method] = [start, *sorted((result["kl"], result["model"]["reward"]) for result in results)]
            print(f"{method}, KL and gold reward:", "; ".join(f"{kl:.1f}, {gold:.2f}" for kl, gold in curves[method]))
        kl = min(curve[-1][0] for curve in curves.values())
        for method, curve in curves.items():
            print(f"At KL {kl:.1f}, {method} has a gold reward of {np.interp(kl, *zip(*curve, strict=True)):.2f}.")

    def show_answers(self) -> None:
        (self.root / "openings.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in OPENINGS))
        for row in self._judged(self._trained("ppo"), "openings")["answers"]:
            cells = row["prompt"], row["baseline"]["text"], row["model"]["text"]
            print(f"| {' | '.join(' '.join(cell.split()) for cell in cells)} |")

    def _into(self, name: str) -> dict[str, Any]:
        return {"output_dir": self.folder / name, "seed": self.seed, "resume": True, "dtype": "fp32"}

    def _trained(self, method: str) -> Path:
        if method == "trl":
            return self._trained_by_trl()
        if method == "dpo":
            steps = {"max_steps": self._steps, "lr_scheduler_type": "constant"}
            run_dpo(DPOConfig(learning_rate=LEARNING_RATE, **steps, **self._pairs, **self._into(method)))
            return self.folder / method
        own = (ONLINE | PRECISIONS)[method]
        steps, prompts = self._steps // own.get("generation_batches", 1), BATCH // own.get("samples_per_prompt", 1)
        config = PPOConfig(
            actor_model_name_or_path=self.folder / "sft",
            critic_model_name_or_path=self.folder / "reward",
            data_path=self.root / "prompts.jsonl",
            data_split="0,0,1",
            eval_fraction=0.02,
            max_answer_seq_len=NEW_TOKENS,
            per_device_generation_batch_size=prompts,
            per_device_training_batch_size=prompts,
            lr_scheduler_type="constant",
            kl_coef=KL_COEF,
            max_steps=steps,
            eval_interval=steps if method in PRECISIONS else steps // SNAPSHOTS,
            **self._into(method) | own,
        )

        def with_snapshot(held_out: HeldOut, evaluate: Any = HeldOut.evaluate) -> dict[str, float]:
            if 0 < (step := held_out.run.steps_done) < steps:
                held_out.actors.save(name := f"step-{step}")
                held_out.run.folder.model_folder(name).rename(held_out.run.folder.path / name)
            return evaluate(held_out)

        with mock.patch.object(HeldOut, "evaluate", with_snapshot):
            run_ppo(config)
        # Methods are compared after the same answers, also where the run's checks would hand back an earlier actor.
        last = self.folder / method / LAST
        return last if last.exists() else last.with_name("actor")

    def _trained_by_trl(self) -> Path:
        folder, ours = self.folder / "trl", PPOConfig()
        if not (folder / "summary.json").exists():
            settings = {name: getattr(ours, name) for name in ("temperature", "adam_beta2", "lam", "gamma")}
            settings |= {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "kl_coef": KL_COEF}
            settings |= {"total_episodes": self._samples, "per_device_train_batch_size": BATCH, "num_ppo_epochs": 1}
            settings |= {"response_length": NEW_TOKENS, "seed": self.seed}
            prompts = [json.loads(line)["prompt"] for line in (self.root / "prompts.jsonl").read_text().splitlines()]
            job = {"sft": str(self.folder / "sft"), "reward": str(self.folder / "reward"), "prompts": prompts}
            folder.mkdir(exist_ok=True)
            job |= {"settings": settings, "snapshot_steps": self._steps // SNAPSHOTS}
            (folder / "job.json").write_text(json.dumps(job))
            program = Path(__file__).with_name("trl_ppo.py")
            subprocess.run([self._peer_python, program, folder], check=True, stdout=sys.stderr, env=_ENVIRONMENT)
        return folder / f"step-{self._steps}"

    def _judged(self, model: Path, prompts: str = "unseen") -> dict[str, Any]:
        output = self.folder / f"{'-'.join(model.relative_to(self.folder).parts)}-{prompts}.json"
        flags = {"model_name_or_path": model, "baseline_model_name_or_path": self.folder / "sft", "output": output}
        flags |= {"reward_model_name_or_path": GOLD, "reward_label": GOLD_LABEL, "reward_model_input": "answer"}
        flags |= {"data_path": self.root / f"{prompts}.jsonl", "max_answer_seq_len": NEW_TOKENS, "seed": self.seed}
        flags |= {"per_device_eval_batch_size": 64, "dtype": "fp32"}
        command = ["eval", "--all_rows", *(part for name, value in flags.items() for part in (f"--{name}", str(value)))]
        if not output.exists() and d3rlhf(command):
            raise SystemExit(f"{model} could not be judged.")
        return json.loads(output.read_text())

    def _steps_of(self, method: str) -> list[dict[str, Any]]:
        lines = map(json.loads, (self.folder / method / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "loss" in line]

    def _rewards_by_samples(self, method: str) -> dict[int, float]:
        rewards = [line["reward"] for line in self._steps_of(method) for _ in range(line["answers"])]
        ends = range(SMOOTHED_OVER, len(rewards) + 1, SMOOTHED_OVER // 2)
        return {end: fmean(rewards[end - SMOOTHED_OVER : end]) for end in ends}


if __name__ == "__main__":
    main()
