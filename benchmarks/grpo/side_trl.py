"""TRL's side, with the same rows, reward, loss and optimizer."""

import json
import sys
from typing import Any

import torch
import trl
from datasets import Dataset
from sums import ANSWER_TOKENS, PROMPTS_PER_STEP, SAMPLES, Judge, Row, chat, is_right, problems
from transformers import TrainerCallback

job = json.loads(sys.argv[1])
judge = Judge(job)


class Judging(TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, Any], model: torch.nn.Module, **__: Any) -> None:
        judge.after_step(model, {"reward": logs["reward"], "answer_length": logs["completions/mean_length"]})


def reward(completions: list[list[dict[str, str]]], row: list[Row], **_: Any) -> list[float]:
    return [float(is_right(turns[0]["content"], each)) for turns, each in zip(completions, row, strict=True)]


config = trl.GRPOConfig(
    output_dir=job["folder"],
    seed=job["seed"],
    max_steps=job["steps"],
    learning_rate=job["learning_rate"],
    lr_scheduler_type="constant",
    adam_beta2=0.95,
    num_generations=SAMPLES,
    max_completion_length=ANSWER_TOKENS,
    gradient_accumulation_steps=PROMPTS_PER_STEP * SAMPLES // job["tuning"]["per_device_train_batch_size"],
    gradient_checkpointing=False,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    **job["tuning"],
)
rows = Dataset.from_list([{"prompt": chat(row), "row": row} for row in problems()[0]])
trl.GRPOTrainer(job["model"], reward, args=config, train_dataset=rows, callbacks=[Judging()]).train()
