"""Draws each row's next token from that row's own random stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from training.errors import UserError
from training.rollout.protocol import NOT_FINITE, Completion, Request, Sampling


class Answer:
    """An answer in progress."""

    def __init__(self, request: Request, sampling: Sampling) -> None:
        self.prompt, self._sampling = request.prompt, sampling
        self.generator = np.random.default_rng(request.seed)
        self.tokens: list[int] = []
        self.log_probs: list[float] = []

    @property
    def finished(self) -> bool:
        stopped = bool(self.tokens) and self.tokens[-1] in self._sampling.stop_ids
        return stopped or len(self.tokens) == self._sampling.max_new_tokens

    def completion(self) -> Completion:
        return Completion(torch.tensor(self.tokens), torch.tensor(self.log_probs))


def extend(answers: Sequence[Answer], logits: Tensor, temperature: float) -> Tensor:
    """Append a token to each answer from its row of `logits`, and return those tokens."""
    log_probs = torch.log_softmax(logits.float() / (temperature or 1), dim=-1)
    tokens = _draw(log_probs.exp(), answers) if temperature else log_probs.argmax(dim=-1)
    picked = log_probs.gather(1, tokens.clamp(max=logits.shape[1] - 1)[:, None]).squeeze(1)
    for answer, token, log_prob in zip(answers, tokens.tolist(), picked.tolist(), strict=True):
        if not math.isfinite(log_prob):
            raise UserError(NOT_FINITE)
        answer.tokens.append(token)
        answer.log_probs.append(log_prob)
    return tokens


def _draw(probabilities: Tensor, answers: Sequence[Answer]) -> Tensor:
    """An exact draw in two exponential races: one for a block of the vocabulary, one for a token in it.

    That takes two square roots of the vocabulary in random numbers. Unlike a search of the cumulative sum, it is
    almost never changed by the rounding that differs between batch shapes.
    """
    rows, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = torch.nn.functional.pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
    draws = np.stack([answer.generator.standard_exponential((2, side)) for answer in answers])
    waits = torch.from_numpy(draws).float().clamp_(min=1e-30).to(probabilities.device)
    block = (blocks.sum(dim=2) / waits[:, 0]).argmax(dim=1)
    within = (blocks[torch.arange(rows, device=block.device), block] / waits[:, 1]).argmax(dim=1)
    return block * side + within
