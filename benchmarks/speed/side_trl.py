"""TRL's side of the training rows. It runs in TRL's own environments."""

import sys
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from meter import DEVICE, DTYPES, ON_GPU, Meter
from reward_function import distinct_words
from transformers import AutoTokenizer, TrainerCallback

meter = Meter()
job = meter.job
tuning = dict(job["tuning"])
rows_per_step = len(job["steps"][0]) * job.get("samples", 1)
rows_per_pass = tuning.pop("per_device_train_batch_size", rows_per_step)
common = {
    "output_dir": str(meter.folder / "trl"),
    "per_device_train_batch_size": rows_per_pass,
    "gradient_accumulation_steps": rows_per_step // rows_per_pass,
    "learning_rate": job["learning_rate"],
    "lr_scheduler_type": "constant",
    "adam_beta2": 0.95,
    "bf16": job["dtype"] == "bf16",
    "gradient_checkpointing": False,
    "use_cpu": not ON_GPU,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
FROM_NAME = {"model_init_kwargs": {"dtype": torch.float32}, "max_steps": len(job["steps"])}
answers: list[list[int]] = []  # of the step in progress


class Timing(TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        meter.start()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        meter.stop(answers=answers[:])
        answers.clear()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        meter.steps[-1]["check"] = {name: logs[name] for name in ("loss", "reward") if name in logs}
        meter.finish_if_done()


def in_order() -> Dataset:
    """A step keeps its rows. Within it they go by length, or for packing each long one beside a short one."""
    rows = []
    for step in job["steps"]:
        ordered = sorted(step, key=lambda row: sum(map(len, row.values())))
        if tuning.get("padding_free"):
            ordered = [row for pair in zip(ordered, ordered[::-1], strict=True) for row in pair][: len(step)]
        rows += ordered
    return Dataset.from_list(rows)


def supervised(trainer_class: Any, config_class: Any) -> Any:
    config = config_class(**common, **FROM_NAME, **tuning, max_length=None, train_sampling_strategy="sequential")
    trainer = trainer_class(job["model"], args=config, train_dataset=in_order(), callbacks=[Timing()])
    trl.trainer.utils.disable_dropout_in_model(trainer.model)
    return trainer


def dpo() -> Any:
    class GivenTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    return supervised(GivenTokens, trl.DPOConfig)


def grpo() -> Any:
    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        answers.extend(completion_ids)
        return distinct_words(completions)

    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = Dataset.from_list([{"prompt": tokenizer.decode(row["prompt"])} for step in job["steps"] for row in step])
    sampling = {"num_generations": job["samples"], "max_completion_length": job["new_tokens"], "beta": job["kl_coef"]}
    config = trl.GRPOConfig(**common, **FROM_NAME, **tuning, **sampling, shuffle_dataset=False, disable_dropout=True)
    return trl.GRPOTrainer(job["model"], reward, args=config, train_dataset=rows, callbacks=[Timing()])


def ppo() -> Any:
    sys.path.append(str(Path(__file__).parents[1]))
    from trl.experimental.ppo import ppo_trainer
    from trl_ppo import make_trainer

    class Iterations(TrainerCallback):
        """This trainer announces no step's beginning, and logs before its end."""

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            meter.start()

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            logs = state.log_history[-1]
            check = {"reward": logs["objective/scores"], "log_prob": -logs["objective/entropy"]}
            meter.stop(answers=answers[:], check=check)
            answers.clear()
            meter.finish_if_done()
            meter.start()

    def recording(stop: int, pad: int, responses: Any, plain: Any = ppo_trainer.truncate_response) -> Any:
        answers.extend(row[: row.index(stop) + 1] if stop in row else row for row in responses.tolist())
        return plain(stop, pad, responses)

    ppo_trainer.truncate_response = recording
    steps = [[{"input_ids": row["prompt"]} for row in step] for step in job["steps"]]
    settings = {"response_length": job["new_tokens"], "kl_coef": job["kl_coef"], "temperature": 1.0}
    settings |= {"num_ppo_epochs": 1, "total_episodes": sum(map(len, steps))}
    rows = [row for step in steps for row in step]
    trainer = make_trainer(job["model"], job["reward_model"], rows, common | settings | tuning, Iterations())
    for frozen in (trainer.ref_model, trainer.reward_model):  # it gives these no autocast
        frozen.to(DTYPES[job["dtype"]])
    trainer.dataloader = [trainer.data_collator(step).to(DEVICE) for step in steps]  # its own always shuffles
    return trainer


TRAINERS = {
    "sft": lambda: supervised(trl.SFTTrainer, trl.SFTConfig),
    "reward": lambda: supervised(trl.RewardTrainer, trl.RewardConfig),
    "dpo": dpo,
    "grpo": grpo,
    "ppo": ppo,
}
TRAINERS[job["work"]]().train()
