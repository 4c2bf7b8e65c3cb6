"""An answer of several turns, between which its request's `Responder` has the word."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from training.rollout.protocol import Completion, Request, Sampling
from training.rollout.sampler import Answer


class MultiTurnAnswer(Answer):
    """It is `finished` at the end of each turn. Without a responder, that is its end."""

    def __init__(self, request: Request, sampling: Sampling) -> None:
        super().__init__(request, sampling)
        self.request = request
        self._turn_start = 0
        self._replies: list[slice] = []
        self._pending: Future[list[int]] | None = None

    @property
    def finished(self) -> bool:
        return len(self.tokens) > self._turn_start and super().finished

    @property
    def room(self) -> int:
        return self._sampling.max_new_tokens - len(self.tokens)

    @property
    def context(self) -> Tensor:
        """The prompt and all that has followed it."""
        return torch.cat([self.prompt, torch.tensor(self.tokens, dtype=torch.long)])

    def ask(self) -> bool:
        """Hand the finished turn over, without waiting. Returns whether a reply is under way."""
        responder = self.request.responder
        if responder and self.tokens[-1] in self._sampling.stop_ids:
            self._pending = responder.reply(self.tokens[self._turn_start :], self.room)
        return self._pending is not None

    def wait_for_reply(self) -> None:
        """Without taking it."""
        if self._pending:
            self._pending.result()

    def take_reply(self) -> list[int]:
        """Wait for it, and append it. Unless it is empty, a new turn begins."""
        ids = self._pending.result() if self._pending else []
        self._pending = None
        if ids:
            self._replies.append(slice(len(self.tokens), len(self.tokens) + len(ids)))
            self.tokens += ids
            self.log_probs += [0.0] * len(ids)
            self._turn_start = len(self.tokens)
            # A stream for each turn, since a GPU draws ahead by a number of tokens that depends on the batch.
            turn = np.random.SeedSequence(self.request.seed, spawn_key=(len(self._replies),))
            self.generator = np.random.default_rng(turn)
        return ids

    def completion(self) -> Completion:
        if not self._replies:
            return super().completion()
        mask = torch.ones(len(self.tokens), dtype=torch.bool)
        for reply in self._replies:
            mask[reply] = False
        return super().completion()._replace(action_mask=mask)


def turn_by_turn(
    answers: Sequence[MultiTurnAnswer], batch_size: int, extend: Callable[[Sequence[MultiTurnAnswer], int], None]
) -> None:
    """For a generator that keeps no cache between its calls. `extend` adds up to so many tokens to some turns."""
    longest = max((len(answer.prompt) + answer.room for answer in answers), default=0)
    going_on = list(answers)
    while going_on:
        going_on.sort(key=lambda answer: len(answer.prompt) + len(answer.tokens))
        for start in range(0, len(going_on), batch_size):
            batch = going_on[start : start + batch_size]
            # A row that has ended is computed on, and must stay within the model's positions.
            extend(batch, min(max(answer.room for answer in batch), longest - len(batch[-1].context)))
            for answer in batch:
                if answer.finished:
                    answer.ask()
        going_on = [answer for answer in going_on if not answer.finished or answer.take_reply()]
