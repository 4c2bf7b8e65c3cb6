"""What episodes of several turns are tested with: an environment, a model that calls it, and a plain responder."""

from pathlib import Path

import tiny
import torch
import transformers

from data_utils.common.time_limit import in_background

COUNTER = """
import random, time

class Counter:
    def reset(self, goal, **_):
        self.goal, self.total = goal + random.randrange(3), 0
        return f" {self.goal}"

    def add(self, n: int):
        time.sleep(random.SystemRandom().random() / 200)
        self.total += 12 // n
        return f"<b>{self.total}</b>"

    async def get_reward(self):
        return -abs(self.total - self.goal) / 10

def counted(prompts, completions, environments, **_):
    for prompt, messages, counter in zip(prompts, completions, environments, strict=True):
        assert prompt[-1]["content"].endswith(f" {counter.goal}")
        assert messages[0]["role"] == messages[-1]["role"] == "assistant"
    return [sum(each["role"] == "tool" for each in messages) for messages in completions]
"""


def save_caller(folder):
    """An actor and a reward model. Their vocabulary has whole calls, so the actor makes them by chance."""
    tokenizer = tiny.make_tokenizer("qwen2", folder)
    tokenizer.add_tokens(
        [f'<tool_call>{{"name": "add", "arguments": {{"n": {n}}}}}</tool_call>' for n in range(-9, 30)]
    )
    config = tiny.make_config("qwen2", tokenizer)
    config.max_position_embeddings = 1024
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = list(range(0, 340, 7))
    config.num_labels = 1
    for name, each in (
        ("actor", model),
        ("reward", transformers.AutoModelForSequenceClassification.from_config(config)),
    ):
        each.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def counting_settings(caller):
    """For `troubles.start`. It writes its files into the working folder."""
    Path("counter.py").write_text(COUNTER)
    rows = [{"prompt": f"Count to goal {number}:", "goal": number % 9} for number in range(40)]
    return {
        "stage": "grpo", "actor_model_name_or_path": str(caller / "actor"), "environment": "counter.py:Counter",
        "data_path": [tiny.write_rows(Path("rows.jsonl"), rows)], "reward_function": ["counter.py:counted"],
        "samples_per_prompt": 4, "per_device_generation_batch_size": 2, "per_device_training_batch_size": 2,
        "max_answer_seq_len": 160, "max_steps": 2, "ppo_epochs": 2, "actor_learning_rate": 1e-3, "eval_fraction": 0.2,
    }  # fmt: skip


class Echo:
    """Its reply follows from the turn, and ends with a stop token now and then."""

    def __init__(self, wait=lambda: None):
        self.turns, self.replies, self._wait = [], [], wait

    def reply(self, turn, room):
        self.turns.append(list(turn))
        if len(self.turns) == 4:
            return None
        ids = [5 + (sum(turn) + step) % 300 for step in range(1 + len(turn) % 5)]
        self.replies.append(ids if len(ids) < room else [])
        return in_background(lambda ids=self.replies[-1]: (self._wait(), ids)[1])
