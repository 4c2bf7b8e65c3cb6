"""TRL's side of step_speed.py. It runs in TRL's own environment and imports nothing of ours."""

import json
import sys
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *arguments: object, **options: object) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *arguments: object, **options: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    trainer_class, config_class = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "reward": (trl.RewardTrainer, trl.RewardConfig),
    }[job["phase"]]
    config = config_class(
        output_dir=str(folder / "trl"),
        **{name: job[name] for name in ("per_device_train_batch_size", "learning_rate", "max_steps")},
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        adam_beta2=0.95,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    stopwatch, rows = Stopwatch(), Dataset.from_list(job["rows"])
    trainer = trainer_class(job["model_name_or_path"], args=config, train_dataset=rows, callbacks=[stopwatch])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    steps = [{"loss": loss, "seconds": seconds} for loss, seconds in zip(losses, stopwatch.seconds, strict=True)]
    (folder / "trl.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
