"""TRL's trainers for the other preference losses on a tiny model, in a process of their own as trl_program.py is."""

import json
import sys
from pathlib import Path

import transformers
import trl
from datasets import Dataset
from trl.experimental import cpo, orpo


class AnswerOnlyORPOTrainer(orpo.ORPOTrainer):
    """TRL's cross-entropy covers the prompt too, and is a mean over a micro-batch's tokens. This is the paper's."""

    def concatenated_forward(self, model, batch):
        *outputs, _ = super().concatenated_forward(model, batch)
        return *outputs, -outputs[0].mean()


job = json.loads(Path(sys.argv[1]).read_text())
common = {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
common |= {"save_strategy": "no", "logging_steps": 1, "model_init_kwargs": {"dtype": "float32"}}
common |= {"adam_beta2": 0.95, "disable_dropout": True}
Dataset.shuffle = lambda rows, **_: rows  # KTO's come in our order, which decides their partners
tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
found = {}
for name, kind, config in (
    ("ipo", trl.DPOTrainer, trl.DPOConfig(**common, **job["ipo"], loss_type="ipo")),
    ("simpo", cpo.CPOTrainer, cpo.CPOConfig(**common, **job["simpo"], loss_type="simpo", cpo_alpha=0)),
    ("orpo", AnswerOnlyORPOTrainer, orpo.ORPOConfig(**common, **job["orpo"])),
    ("kto", trl.KTOTrainer, trl.KTOConfig(**common, **job["kto"])),
):
    rows = Dataset.from_list(job["answers" if name == "kto" else "pairs"])
    trainer = kind(job["model"], args=config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    found[name] = [line for line in trainer.state.log_history if "loss" in line]
Path(sys.argv[2]).write_text(json.dumps(found))
