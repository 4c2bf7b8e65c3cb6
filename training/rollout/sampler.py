"""Draws each row's next token from that row's own random stream."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from training.algorithms.nucleus import as_nuclei, as_words, by_position, in_nucleus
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
        self.top_p = sampling.top_p if sampling.temperature else 1.0
        self._nuclei: list[Tensor] = []

    @property
    def finished(self) -> bool:
        stopped = bool(self.tokens) and self.tokens[-1] in self._sampling.stop_ids
        return stopped or len(self.tokens) == self._sampling.max_new_tokens

    @property
    def cached_length(self) -> int:
        """Its newest token has yet to go through the model."""
        return len(self.prompt) + len(self.tokens) - 1

    def append(self, token: int, log_prob: float, nucleus: Tensor | None = None) -> None:
        if not math.isfinite(log_prob):
            raise UserError(NOT_FINITE)
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if nucleus is not None:
            self._nuclei.append(nucleus)

    def completion(self) -> Completion:
        nuclei = torch.cat(self._nuclei) if self._nuclei else None
        return Completion(torch.tensor(self.tokens), torch.tensor(self.log_probs), nuclei=nuclei)


class Draws(NamedTuple):
    """Of some rows, on the device."""

    tokens: Tensor  # [rows]
    log_probs: Tensor  # [rows]
    words: Tensor | None  # [rows, words]: the nuclei, if top_p is below 1

    def read(self) -> list[tuple[int, float, Tensor | None]]:
        """What `Answer.append` takes, for each row."""
        nuclei = [None] * len(self.tokens) if self.words is None else by_position(as_nuclei(self.words))
        return list(zip(self.tokens.tolist(), self.log_probs.tolist(), nuclei, strict=True))


def extend(answers: Sequence[Answer], logits: Tensor, temperature: float) -> Tensor:
    """Append a token to each answer from its row of `logits`, [answers, vocabulary], and return those tokens."""
    noise = draw_noise(answers, 1, logits.shape[1])[:, 0].to(logits.device)
    draws = choose(logits, temperature, noise, answers[0].top_p)
    for answer, draw in zip(answers, draws.read(), strict=True):
        answer.append(*draw)
    return draws.tokens


def block_size(vocabulary: int) -> int:
    """The side of the smallest square that holds the vocabulary."""
    return math.isqrt(vocabulary - 1) + 1


def draw_noise(answers: Sequence[Answer], steps: int, vocabulary: int) -> Tensor:
    """[answers, steps, 2, block size]: the random numbers of the next tokens, the same however many come at once."""
    draws = np.stack([answer.generator.standard_exponential((steps, 2, block_size(vocabulary))) for answer in answers])
    return torch.from_numpy(draws).float().clamp_(min=1e-30)


def choose(logits: Tensor, temperature: float, noise: Tensor, top_p: float = 1.0) -> Draws:
    """Tokens and their log-probs, by two exponential races: for a block of the vocabulary, and for a token in it.

    `logits` is [rows, vocabulary], and `noise` is [rows, 2, block size].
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
    words = None
    if top_p < 1:
        inside = in_nucleus(weights[:, :vocabulary], top_p)
        weights[:, :vocabulary].mul_(inside)
        words = as_words(inside)
    sums = blocks.sum(dim=2)
    if temperature:
        block = (sums / noise[:, 0]).argmax(dim=1)
        within = (blocks[torch.arange(rows, device=block.device), block] / noise[:, 1]).argmax(dim=1)
        tokens = (block * side + within).clamp_(max=vocabulary - 1)  # NaN can win anywhere
    else:
        tokens = logits.argmax(dim=1)
    return Draws(tokens, (weights.gather(1, tokens[:, None]).squeeze(1) / sums.sum(dim=1)).log_(), words)
