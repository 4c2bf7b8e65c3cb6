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
        self.prompt = request.prompt
        self._sampling = sampling
        self.generator = np.random.default_rng(request.seed)
        self.tokens: list[int] = []
        self.log_probs: list[float] = []

    @property
    def finished(self) -> bool:
        stopped = bool(self.tokens) and self.tokens[-1] in self._sampling.stop_ids
        return stopped or len(self.tokens) == self._sampling.max_new_tokens

    @property
    def cached_length(self) -> int:
        """Its newest token has yet to go through the model."""
        return len(self.prompt) + len(self.tokens) - 1

    def append(self, token: int, log_prob: float) -> None:
        if not math.isfinite(log_prob):
            raise UserError(NOT_FINITE)
        self.tokens.append(token)
        self.log_probs.append(log_prob)

    def completion(self) -> Completion:
        return Completion(torch.tensor(self.tokens), torch.tensor(self.log_probs))


def extend(answers: Sequence[Answer], logits: Tensor, temperature: float) -> Tensor:
    """Append a token to each answer from its row of `logits`, [answers, vocabulary], and return those tokens."""
    noise = draw_noise(answers, 1, logits.shape[1])[:, 0].to(logits.device)
    tokens, log_probs = choose(logits, temperature, noise)
    for answer, token, log_prob in zip(answers, tokens.tolist(), log_probs.tolist(), strict=True):
        answer.append(token, log_prob)
    return tokens


def block_size(vocabulary: int) -> int:
    """The side of the smallest square that holds the vocabulary."""
    return math.isqrt(vocabulary - 1) + 1


def draw_noise(answers: Sequence[Answer], steps: int, vocabulary: int) -> Tensor:
    """[answers, steps, 2, block size]: the random numbers of the next tokens, the same however many come at once."""
    draws = np.stack([answer.generator.standard_exponential((steps, 2, block_size(vocabulary))) for answer in answers])
    return torch.from_numpy(draws).float().clamp_(min=1e-30)


def choose(logits: Tensor, temperature: float, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, by two exponential races: for a block of the vocabulary, and for a token in it.

    `logits` is [rows, vocabulary], `noise` is [rows, 2, block size], and both results are [rows].
    The draw is exact, and takes two square roots of the vocabulary in random numbers. Unlike a search of the
    cumulative sum, it is almost never changed by the rounding that differs between batch shapes.
    """
    rows, vocabulary = logits.shape
    side = noise.shape[-1]
    weights = torch.nn.functional.pad(logits.float(), (0, side * side - vocabulary), value=-math.inf)
    weights.sub_(weights.amax(dim=1, keepdim=True))
    if temperature not in (0, 1):
        weights.div_(temperature)
    blocks = weights.exp_().view(rows, side, side)
    sums = blocks.sum(dim=2)
    if temperature:
        block = (sums / noise[:, 0]).argmax(dim=1)
        within = (blocks[torch.arange(rows, device=block.device), block] / noise[:, 1]).argmax(dim=1)
        tokens = (block * side + within).clamp_(max=vocabulary - 1)  # NaN can win anywhere
    else:
        tokens = logits.argmax(dim=1)
    return tokens, (weights.gather(1, tokens[:, None]).squeeze(1) / sums.sum(dim=1)).log_()
