"""TRL's side of the training rows. It runs in TRL's own environments."""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import trl
from datasets import Dataset
from meter import DEVICE, DTYPES, ON_GPU, Meter
from reward_function import distinct_words
from search import run_at_its_best
from transformers import AutoTokenizer, TrainerCallback


class Timing(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.answers: list[list[int]] = []  # of the step in progress
        self.log_probs: list[float] = []  # the reference's, of each answer

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.answers.clear()
        self.log_probs.clear()
        self.meter.start()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.meter.stop(answers=self.answers[:])

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        sampled = {"reward": logs["reward"], "log_prob": fmean(self.log_probs)} if self.answers else None
        self.meter.steps[-1]["check"] = sampled or {"loss": logs["loss"]}
        self.meter.finish_if_done()


class Iterations(TrainerCallback):
    """PPO's trainer announces no step's beginning, and logs before its end."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.answers: list[list[int]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.meter.start()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        logs = state.log_history[-1]
        check = {"reward": logs["objective/scores"], "log_prob": -logs["objective/entropy"]}
        self.meter.stop(answers=self.answers[:], check=check)
        self.answers.clear()
        self.meter.finish_if_done()
        self.meter.start()


def settings_of(meter: Meter) -> dict[str, Any]:
    job = meter.job
    rows_per_step = len(job["steps"][0]) * job.get("samples", 1)
    settings = {
        "output_dir": str(meter.folder / "trl"),
        "per_device_train_batch_size": rows_per_step,
        "learning_rate": job["learning_rate"],
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": not ON_GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    } | job["tuning"]
    settings["gradient_accumulation_steps"] = rows_per_step // settings["per_device_train_batch_size"]
    weights = DTYPES[settings.pop("weights")]
    if job["work"] != "ppo":
        settings |= {"model_init_kwargs": {"dtype": weights}, "max_steps": len(job["steps"])}
    return settings


def in_order(job: dict[str, Any]) -> Dataset:
    """A step keeps its rows. Within it they go by length, or for packing each long one beside a short one."""
    rows = []
    for step in job["steps"]:
        ordered = sorted(step, key=lambda row: sum(map(len, row.values())))
        if job["tuning"].get("padding_free"):
            ordered = [row for pair in zip(ordered, ordered[::-1], strict=True) for row in pair][: len(step)]
        rows += ordered
    return Dataset.from_list(rows)


def supervised(meter: Meter, trainer_class: Any, config_class: Any) -> Any:
    job = meter.job
    config = config_class(**settings_of(meter), max_length=None, train_sampling_strategy="sequential")
    trainer = trainer_class(job["model"], args=config, train_dataset=in_order(job), callbacks=[Timing(meter)])
    trl.trainer.utils.disable_dropout_in_model(trainer.model)
    return trainer


def dpo(meter: Meter) -> Any:
    class GivenTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    return supervised(meter, GivenTokens, trl.DPOConfig)


def grpo(meter: Meter) -> Any:
    job = meter.job
    timing = Timing(meter)

    class Recording(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            timing.log_probs += (batch["ref_per_token_logps"].float() * batch["completion_mask"]).sum(dim=1).tolist()
            return batch

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        timing.answers += completion_ids
        return distinct_words(completions)

    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = Dataset.from_list([{"prompt": tokenizer.decode(row["prompt"])} for step in job["steps"] for row in step])
    sampling = {"num_generations": job["samples"], "max_completion_length": job["new_tokens"], "beta": job["kl_coef"]}
    config = trl.GRPOConfig(**settings_of(meter), **sampling, shuffle_dataset=False, disable_dropout=True)
    return Recording(job["model"], reward, args=config, train_dataset=rows, callbacks=[timing])


def ppo(meter: Meter) -> Any:
    sys.path.append(str(Path(__file__).parents[1]))
    from trl.experimental.ppo import ppo_trainer
    from trl_ppo import make_trainer

    job = meter.job
    timing = Iterations(meter)

    def recording(stop: int, pad: int, responses: Any, plain: Any = ppo_trainer.truncate_response) -> Any:
        timing.answers += [row[: row.index(stop) + 1] if stop in row else row for row in responses.tolist()]
        return plain(stop, pad, responses)

    ppo_trainer.truncate_response = recording
    steps = [[{"input_ids": row["prompt"]} for row in step] for step in job["steps"]]
    settings = settings_of(meter) | {"response_length": job["new_tokens"], "kl_coef": job["kl_coef"]}
    settings |= {"temperature": 1.0, "num_ppo_epochs": 1, "total_episodes": sum(map(len, steps))}
    trainer = make_trainer(job["model"], job["reward_model"], [row for step in steps for row in step], settings, timing)
    weights = DTYPES[job["tuning"]["weights"]]
    frozen = DTYPES["bf16"] if settings["bf16"] else weights  # it gives these no autocast
    for model, dtype in ((trainer.model, weights), (trainer.ref_model, frozen), (trainer.reward_model, frozen)):
        for parameter in model.parameters():  # not the buffers: as when loading, rotary frequencies stay fp32
            parameter.data = parameter.data.to(dtype)
    trainer.dataloader = [trainer.data_collator(step).to(DEVICE) for step in steps]  # its own always shuffles
    return trainer


TRAINERS = {
    "sft": lambda meter: supervised(meter, trl.SFTTrainer, trl.SFTConfig),
    "reward": lambda meter: supervised(meter, trl.RewardTrainer, trl.RewardConfig),
    "dpo": dpo,
    "grpo": grpo,
    "ppo": ppo,
}


def side(meter: Meter) -> None:
    TRAINERS[meter.job["work"]](meter).train()


if __name__ == "__main__":
    # TRL imports lazily. Here it does so once for all tunings, and a release without this trainer fails at once.
    if json.loads(Path(sys.argv[1], "job.json").read_text())["work"] == "ppo":
        import trl.experimental.ppo
    else:
        from trl import DPOTrainer, GRPOTrainer, RewardTrainer, SFTTrainer  # noqa: F401
    run_at_its_best(side, trl.__version__)
