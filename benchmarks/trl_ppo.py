"""TRL 1.12's PPO, for gold_reward.py and the speed table. It runs in TRL's environment, without our code."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer


def make_trainer(
    sft: str, reward_model: str, rows: list[dict], settings: dict, callback: TrainerCallback
) -> PPOTrainer:
    # TRL finds the ends of answers by the pad token, so it must differ from EOS, as the reward model's does.
    tokenizer = AutoTokenizer.from_pretrained(reward_model, padding_side="left")
    policy, reference = (AutoModelForCausalLM.from_pretrained(sft, dtype=torch.float32) for _ in range(2))
    reward, value = (AutoModelForSequenceClassification.from_pretrained(reward_model) for _ in range(2))

    def on_the_stop_token(model, ids, pad, prompt_length, plain=ppo_trainer.get_reward):
        """The reward model was trained on EOS, which TRL does not add to an answer that hit the limit."""
        if model is reward:
            has_stopped = (ids[:, prompt_length:] == tokenizer.eos_token_id).any(dim=1, keepdim=True)
            ids = torch.cat([ids, torch.where(has_stopped, pad, tokenizer.eos_token_id)], dim=1)
        return plain(model, ids, pad, prompt_length)

    ppo_trainer.get_reward = on_the_stop_token
    config, prompts = PPOConfig(**settings, stop_token="eos", num_sample_generations=0), Dataset.from_list(rows)
    trainer = PPOTrainer(
        config, tokenizer, policy, reference, reward, prompts, value, None, prompts, callbacks=[callback]
    )
    assert trainer.reward_model is reward
    return trainer


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(job["sft"])

    class Snapshots(TrainerCallback):
        def on_step_end(self, _: object, state: object, *rest: object, **options: object) -> None:
            if state.global_step % job["snapshot_steps"] == 0:
                for each in (trainer.policy_model, tokenizer):
                    each.save_pretrained(folder / f"step-{state.global_step}")

    settings = job["settings"] | {"output_dir": str(folder / "trl"), "bf16": False, "gradient_checkpointing": False}
    settings |= {"use_cpu": not torch.cuda.is_available(), "save_strategy": "no", "report_to": "none"}
    rows = [{"input_ids": tokenizer.encode(prompt)} for prompt in job["prompts"]]
    trainer = make_trainer(job["sft"], job["reward"], rows, settings, Snapshots())
    trainer.train()
    (folder / "summary.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
