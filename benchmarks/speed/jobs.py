"""The work of each row of the table: its models and its rows."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from arithmetic import needed_flops
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from data_utils import create_prompt_dataset
from data_utils.batching import shared_prefix_length
from data_utils.phases.splits import PIPELINE_SPLIT, Phase
from training.config.data import SplitSettings
from training.trainer.loop import StepPlan

Job = dict[str, Any]
SETTINGS = {"seed": 1234, "learning_rate": 1e-5, "kl_coef": 0.05}
SETTINGS |= {"row_tokens": 512, "prompt_tokens": 256, "new_tokens": 64, "greedy_tokens": 8}
SUPERVISED = ("sft", "reward", "dpo")
ROWS_PER_STEP = {"sft": 8, "reward": 4, "dpo": 4, "ppo": 8, "generation": 64, "grpo": 4}
_GREEDY_PROMPTS, _GRPO_SAMPLES = 8, 4


def make_job(work: str, model: str, data_path: str, steps: int, scale: int, folder: Path) -> Job:
    """`folder` keeps the models that are made from `model`."""
    folder /= re.sub(r"\W+", "-", model)
    job = SETTINGS | {"work": work, "model": model, "data_path": data_path}
    if work == "reward":
        job["model"] = _with_score_head(model, folder / "scorer")
    if work in ("generation", "ppo", "grpo"):
        job["model"] = _taught_to_stop(model, data_path, folder / "sft")
    if work == "ppo":
        job["reward_model"] = _with_score_head(job["model"], folder / "sft-scorer")
    if work == "grpo":
        job["samples"] = _GRPO_SAMPLES
    job["steps"] = _rows_by_step(job, ROWS_PER_STEP[work] * scale, steps)
    if work == "generation":
        del job["steps"][0][_GREEDY_PROMPTS:]
    if work in SUPERVISED:
        job["flops"] = [needed_flops(model, work, rows) for rows in job["steps"]]
    return job


def run(command: list[str], environment: dict[str, str] | None = None) -> None:
    # Given several GPUs, TRL would take a batch for each.
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    variables = os.environ | first_gpu | (environment or {})
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    if result.returncode:
        raise ChildProcessError(f"status {result.returncode}\n{result.stdout}{result.stderr}")


def _taught_to_stop(model: str, data_path: str, folder: Path) -> str:
    """A base model never ends its answers, so generation starts from a short SFT, as it does in practice."""
    if not (folder / "summary.json").exists():
        flags = (
            "--max_steps 40 --per_device_train_batch_size 4 --max_seq_len 256 --learning_rate 2e-4 --eval_fraction 0"
        )
        places = ["--model_name_or_path", model, "--data_path", data_path, "--output_dir", str(folder)]
        run([sys.executable, "-m", "training", "sft", *flags.split(), *places, "--overwrite"])
    return str(folder)


def _with_score_head(model: str, folder: Path) -> str:
    """A random head. With the zero head that stage 2 would add, any two first losses would agree."""
    torch.manual_seed(int(SETTINGS["seed"]))
    tokenizer = AutoTokenizer.from_pretrained(model)
    scorer = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype=torch.float32)
    # TRL finds a row's end by the pad token, which must therefore be one that no text has.
    tokenizer.pad_token = tokenizer.tokenize("\x01")[-1]
    scorer.config.pad_token_id = tokenizer.pad_token_id
    scorer.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _rows_by_step(job: Job, size: int, steps: int) -> list[list[dict[str, list[int]]]]:
    """The rows that our stage will take, as token ids under TRL's names."""
    phase = {"sft": Phase.SFT, "reward": Phase.REWARD, "dpo": Phase.REWARD}.get(job["work"], Phase.PPO)
    split, tokenizer = SplitSettings(), AutoTokenizer.from_pretrained(job["model"])
    limit = job["prompt_tokens" if phase is Phase.PPO else "row_tokens"]
    train, _ = create_prompt_dataset(
        -1, job["data_path"], PIPELINE_SPLIT, None, phase, split.data_seed, tokenizer, limit, eval_fraction=0
    )

    def converted(row: dict[str, Any]) -> dict[str, list[int]]:
        if phase is not Phase.REWARD:
            return {
                name: row[name].tolist() for name in (["prompt"] if phase is Phase.PPO else ["input_ids", "labels"])
            }
        chosen, rejected = row["chosen"].tolist(), row["rejected"].tolist()
        if job["work"] == "reward":
            return {"chosen_ids": chosen, "rejected_ids": rejected}
        start = shared_prefix_length([chosen, rejected])
        # Our DPO leaves out the stop token of an answer that was cut.
        chosen, rejected = (ids[: max(min(len(ids), limit - 1), start + 1)] for ids in (chosen, rejected))
        return {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}

    return [[converted(train[row]) for row in step] for step in StepPlan(len(train), size, job["seed"], steps)]
