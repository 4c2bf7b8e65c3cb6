"""TRL's own trainers on a tiny model, in a process of their own: importing them changes Transformers."""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset
from safetensors.torch import load_file, save_file

job = json.loads(Path(sys.argv[1]).read_text())
rows, rewards = Dataset.from_list(job["rows"]), job["rewards"]
common = {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
common |= {"save_strategy": "no", "logging_steps": 1, "model_init_kwargs": {"dtype": "float32"}}

config = trl.DPOConfig(**common, **job["dpo"], adam_beta2=0.95, disable_dropout=True)
trainer = trl.DPOTrainer(job["model"], args=config, train_dataset=rows)
trainer.train()
found = {"dpo": [line for line in trainer.state.log_history if "loss" in line]}


def given(completions, **_):
    return [reward for group in rewards for reward in group]


sizes = {"num_generations": len(rewards[0]), "per_device_train_batch_size": len(rewards) * len(rewards[0])}
prompts = rows.select_columns("prompt")
runs = {scale: (trl.GRPOTrainer, trl.GRPOConfig, {"scale_rewards": scale}) for scale in ("group", "batch", "none")}
for name, (kind, settings, own) in (runs | {"rloo": (trl.RLOOTrainer, trl.RLOOConfig, {})}).items():
    config = settings(**common, **sizes, **own, beta=0, max_completion_length=2, max_steps=1)
    trainer = kind(job["model"], given, args=config, train_dataset=prompts)
    trainer.train()
    found[name] = list(trainer._logs["advantages"])

for name, case in job["losses"].items():
    config = trl.GRPOConfig(**common, **sizes, **case["settings"])
    trainer = trl.GRPOTrainer(case["model"], given, args=config, train_dataset=prompts)
    loss = trainer.compute_loss(trainer.model.eval(), load_file(case["inputs"]))  # no dropout
    loss.backward()
    found[f"loss/{name}"] = loss.item()
    save_file({key: each.grad for key, each in trainer.model.named_parameters()}, f"{name}.safetensors")
Path(sys.argv[2]).write_text(json.dumps(found))
