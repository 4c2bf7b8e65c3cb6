"""Our side: the command itself, with the judge called after each step."""

import json
import sys
from pathlib import Path

from sums import ANSWER_TOKENS, PROMPTS_PER_STEP, SAMPLES, Judge, problems

from training.cli import main
from training.trainer.rl.learner import PPOLearner

job = json.loads(sys.argv[1])
judge = Judge(job)
plain_step = PPOLearner.step


def judged_step(learner: PPOLearner, step: int, indexes: list[int]) -> dict[str, float]:
    metrics = plain_step(learner, step, indexes)
    judge.after_step(learner.maker.actor.model.transformer, metrics)
    return metrics


PPOLearner.step = judged_step
data = Path(job["folder"], "sums.jsonl")
data.write_text("".join(json.dumps(row) + "\n" for row in problems()[0]))
settings = {
    "model_name_or_path": job["model"],
    "data_path": data,
    "data_output_path": data.with_name("cache"),
    "output_dir": data.with_name("run"),
    "eval_fraction": 0,
    "seed": job["seed"],
    "max_steps": job["steps"],
    "learning_rate": job["learning_rate"],
    "num_generations": SAMPLES,
    "per_device_generation_batch_size": PROMPTS_PER_STEP,
    "max_completion_length": ANSWER_TOKENS,
} | job["tuning"]
sys.exit(main(["grpo", "--overwrite", *(f"--{name}={value}" for name, value in settings.items())]))
