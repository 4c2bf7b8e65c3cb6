"""The three stages with default settings on people's preferences, judged by a reward model that the run never saw.

Seeds alternate between the two folds, and judge each other. DPO, best-of-n and a reward model without negatives run
on the first seed, and so do the `variants` of PPO's settings, if asked. Started again, it goes on where it stopped.
"""

import argparse
import operator
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from folds import write_folds
from tables import BEST_OF, PLACE, VARIANTS, page, read

from training.config.data import DEFAULT_MODEL
from training.engine.precision import bf16_is_faster
from training.folders.layout import LAST

_SIDE_BY_SIDE = 2
_USUAL_PARTS = ("reward", "ppo", "ablation", "others")
_PARTS = (*_USUAL_PARTS, "variants")


@dataclass(frozen=True)
class Seed:
    arguments: argparse.Namespace
    number: int

    @property
    def folder(self) -> Path:
        return Path(self.arguments.folder, f"seed{self.number}")

    def reward(self) -> None:
        self._train("sft", "sft", "--model_name_or_path", self.arguments.model, "--data_path", self._own("sft"))
        self._train("reward", "reward", *self._pairs)

    def reward_without_negatives(self) -> None:
        self._train("reward", "reward_without_negatives", *self._pairs, "--negative_weight", 0)

    def ppo(self, name: str = "ppo", *changes: str) -> None:
        models = (
            "--actor_model_name_or_path",
            self.folder / "sft",
            "--critic_model_name_or_path",
            self.folder / "reward",
        )
        self._train("ppo", name, *models, "--data_path", self._own("prompts"), "--data_split", "0,0,1", *changes)
        # The starting model could only tie with itself, so the actor that was turned down is judged in its place.
        is_kept = read(self.folder / name / "summary.json")["chosen"]["step"] > 0
        self._judge(name, name if is_kept else f"{name}/{LAST}", self.arguments.judged_prompts)

    def dpo(self) -> None:
        """With PPO's steps and rate. Its own default is for billions of weights, and would hardly move this model."""
        rate = read(self.folder / "ppo" / "identity.json")["settings"]["actor_learning_rate"]
        steps = read(self.folder / "ppo" / "summary.json")["steps"]
        self._train("dpo", "dpo", *self._pairs, "--max_eval_rows", 16, "--learning_rate", rate, "--max_steps", steps)
        self._judge("dpo", "dpo", self.arguments.other_prompts)

    def best_of_n(self) -> None:
        self._judge("best_of_n", "sft", self.arguments.other_prompts, "--best_of", BEST_OF)

    @property
    def _test(self) -> Path:
        return Path(self.arguments.folder, "data", "test.jsonl")

    @property
    def _pairs(self) -> tuple[object, ...]:
        start = ("--model_name_or_path", self.folder / "sft")
        return *start, "--data_path", self._own("train"), self._test, "--data_split", "0,1,0"

    def _own(self, name: str) -> Path:
        return self._test.with_name(f"fold{self.number % 2}") / f"{name}.jsonl"

    def _train(self, command: str, name: str, *flags: object) -> None:
        if not (self.folder / name / "summary.json").exists():
            self._run(name, command, *flags, "--output_dir", self.folder / name, "--resume")

    def _judge(self, name: str, model: str, prompts: int, *flags: object) -> None:
        result = self.folder / f"{name}.json"
        judge = Seed(self.arguments, self.number ^ 1).folder / "reward"
        flags += ("--data_path", self._test, "--all_rows", "--max_eval_rows", prompts, "--judge", judge)
        if not result.exists():
            flags += ("--per_device_eval_batch_size", 64, "--output", result)
            self._run(f"{name}_eval", "eval", self.folder / model, *flags)

    def _run(self, name: str, *arguments: object) -> None:
        log = self.folder / f"{name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        print(f"seed {self.number}: {name}; see {log}\n", end="", flush=True)
        threads = str(max(1, len(os.sched_getaffinity(0)) // _SIDE_BY_SIDE))
        command = [sys.executable, "-m", "training", *map(str, arguments), "--seed", str(self.number)]
        with log.open("a") as file:
            ended = subprocess.run(command, stdout=file, stderr=file, env=os.environ | {"OMP_NUM_THREADS": threads})
        if ended.returncode:
            raise SystemExit(f"That has failed. See {log}.")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("pairs", type=Path, help="JSON Lines of prompt, chosen and rejected, as hh-rlhf writes them")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="to start from")
    parser.add_argument("--seeds", type=int, default=2, choices=(2, 4, 6), help="how many")
    parser.add_argument("--prompt_characters", type=int, default=1000, help="longer dialogues are left out")
    parser.add_argument("--ppo_prompts", type=int, default=576, help="those that PPO holds out included")
    parser.add_argument("--judged_prompts", type=int, default=300, help="of the test set, for PPO")
    parser.add_argument("--other_prompts", type=int, default=100, help="for DPO and best-of-n")
    parser.add_argument(
        "--parts", nargs="*", choices=_PARTS, default=_USUAL_PARTS, help="with none, it only writes the tables"
    )
    parser.add_argument("--folder", type=Path, default=Path("output/real"), help="for the runs")
    parser.add_argument("--docs", type=Path, help="the page to write the tables into")
    return parser.parse_args()


def refuse_other_settings(arguments: argparse.Namespace) -> None:
    """Finished parts are kept, so they must be of the same benchmark and precision."""
    names = ("model", "prompt_characters", "ppo_prompts", "judged_prompts")
    wanted = " ".join(f"--{name} {getattr(arguments, name)}" for name in names)
    wanted += f" and pairs of {arguments.pairs.stat().st_size} bytes"
    has_bf16 = bf16_is_faster(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    wanted += f", on hardware {'with' if has_bf16 else 'without'} bf16"
    record = arguments.folder / "settings.txt"
    if record.exists() and record.read_text() != wanted:
        raise SystemExit(f"{arguments.folder} was begun with {record.read_text()}. Give those, or another --folder.")
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(wanted)


def main() -> None:
    arguments = parse()
    if not arguments.pairs.is_file():
        raise SystemExit(f"{arguments.pairs} is no file.")
    refuse_other_settings(arguments)
    write_folds(arguments.pairs, arguments.folder / "data", arguments.prompt_characters, arguments.ppo_prompts)
    seeds = [Seed(arguments, number) for number in range(arguments.seeds)]
    jobs: dict[str, Sequence[Callable[[], None]]] = {
        "reward": [seed.reward for seed in seeds],
        "ppo": [seed.ppo for seed in seeds],
        "ablation": [seeds[0].reward_without_negatives],
        "others": [seeds[0].best_of_n, seeds[0].dpo],
        "variants": [partial(seeds[0].ppo, name, *flags.split()) for name, flags in VARIANTS.items()],
    }
    for part in filter(arguments.parts.__contains__, _PARTS):
        with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
            list(pool.map(operator.call, jobs[part]))
    text = page(arguments.model, [seed.folder for seed in seeds])
    print(text)
    if arguments.docs:
        arguments.docs.write_text(PLACE.sub(lambda _: f"\n{text}\n\n", arguments.docs.read_text()))


if __name__ == "__main__":
    main()
