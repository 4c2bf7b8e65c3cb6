"""The task, and the judge that stops a side once it is good enough."""

import json
import os
import random
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from training.models.loading import ModelSource
from training.rewards.maths import is_same_answer
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

PROMPTS_PER_STEP = 8
SAMPLES = 8
ANSWER_TOKENS = 32
_TRAINING_ROWS = 96
_HELD_OUT_ROWS = 128
_JUDGED_SAMPLES = 2
_STEPS_BETWEEN_JUDGEMENTS = 3

Row = dict[str, str]


def problems() -> tuple[list[Row], list[Row]]:
    """Those to train on and the held-out ones: sums, differences and products, from easy to too hard."""
    generator = random.Random(0)
    found: dict[tuple[str, int, int], Row] = {}
    while len(found) < _TRAINING_ROWS + _HELD_OUT_ROWS:
        sign = generator.choice("+-*")
        largest = generator.choice((12, 25) if sign == "*" else (20, 99, 300))
        low, high = sorted(generator.randint(2, largest) for _ in range(2))
        answer = {"+": high + low, "-": high - low, "*": high * low}[sign]
        found[sign, high, low] = {"problem": f"What is {high} {sign} {low}?", "answer": str(answer)}
    rows = list(found.values())
    generator.shuffle(rows)
    return rows[:_TRAINING_ROWS], rows[_TRAINING_ROWS:]


class Judge:
    """It samples with a copy of a side's weights, and its own time is taken off the side's clock."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._paused = 0.0
        self._model: Any = None
        self.steps: list[dict[str, Any]] = []

    def seconds(self) -> float:
        """Since the side's process was started."""
        return time.time() - self._job["started"] - self._paused

    def after_step(self, transformer: torch.nn.Module, figures: dict[str, float]) -> None:
        """Ends the process once the side has reached the target, or is out of steps or time."""
        job = self._job
        began = time.time()
        line = {"seconds": self.seconds(), **figures}
        self.steps.append(line)
        is_last = len(self.steps) >= job["steps"] or line["seconds"] > job["limit"]
        if is_last or len(self.steps) % _STEPS_BETWEEN_JUDGEMENTS == 0:
            line["accuracy"] = self.accuracy(transformer)
        Path(job["folder"], "steps.json").write_text(json.dumps(self.steps))
        if is_last or line.get("accuracy", 0) >= job["target"]:
            os._exit(0)  # neither side's saving is timed
        self._paused += time.time() - began

    def accuracy(self, transformer: Any = None) -> float:
        """Held-out pass@1. Of the starting model, if no other is given."""
        source = ModelSource(self._job["model"], "--model")
        if self._model is None:
            dtype, device = (transformer.dtype, transformer.device) if transformer else (torch.float32, "cpu")
            self._model = source.language_model(dtype, torch.device(device), 128)
        if transformer:
            self._model.transformer.load_state_dict(transformer.state_dict())
        tokenizer = source.tokenizer
        rows = problems()[1]
        texts = [tokenizer.apply_chat_template(chat(row), add_generation_prompt=True, tokenize=False) for row in rows]
        prompts = [torch.tensor(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
        requests = [Request(prompt, (at, each)) for at, prompt in enumerate(prompts) for each in range(_JUDGED_SAMPLES)]
        completions = Decoder(self._model).generate(requests, Sampling(ANSWER_TOKENS, [tokenizer.eos_token_id]), 128)
        answers = [tokenizer.decode(each.tokens, skip_special_tokens=True) for each in completions]
        return fmean(is_right(text, rows[at // _JUDGED_SAMPLES]) for at, text in enumerate(answers))


def is_right(text: str, row: Row) -> bool:
    """As the reward `math` has it."""
    return is_same_answer(text, row["answer"], row["problem"])


def chat(row: Row) -> list[dict[str, str]]:
    return [{"role": "user", "content": row["problem"]}]
