"""Samples episodes side by side, with one request for each turn. Only token ids go to and fro, never text."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from training.errors import ServerError
from training.rollout.protocol import Completion, Request, Sampling
from training.rollout.vllm.server import Json, Server

# All that a model's generation_config.json or the server's flags could otherwise put in.
_PLAIN_SAMPLING = {
    "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
    "ignore_eos": True, "watermarking": False,
}  # fmt: skip
_AS_IDS = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}

# It yields what it waits for, and is sent the result.
_Episode = Generator[Future[Any], Any, Completion]


class Turn(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


class Record(NamedTuple):
    """An episode that was sampled elsewhere. All three are as long as its prompt and answer together."""

    tokens: torch.Tensor
    log_probs: torch.Tensor
    action_mask: torch.Tensor

    @classmethod
    def of(cls, request: Request, completion: Completion) -> "Record":
        assert completion.log_probs is not None
        assert completion.action_mask is not None
        before = (len(request.prompt), 0)
        padded = (torch.nn.functional.pad(each, before) for each in (completion.log_probs, completion.action_mask))
        return cls(torch.cat([request.prompt, completion.tokens]), *padded)

    def completion(self, request: Request) -> Completion:
        """The reverse of `of`."""
        return Completion(*(each[len(request.prompt) :] for each in self))

    def turn_after(self, ids: list[int]) -> Turn | None:
        """None unless it began with these very tokens."""
        start = len(ids)
        end = start + sum(takewhile(bool, self.action_mask[start:].tolist()))
        if end == start or self.tokens[:start].tolist() != ids:
            return None
        return Turn(self.tokens[start:end].tolist(), self.log_probs[start:end].tolist())


@dataclass(frozen=True)
class Sampler:
    """An episode whose seed has a record is played again from that, and so its environment gets the same calls."""

    server: Server
    model: str
    sampling: Sampling
    records: Mapping[tuple[int, ...], Record]

    def sample(self, requests: Sequence[Request], batch_size: int) -> list[Completion]:
        """In order, with at most `batch_size` under way."""
        ready: deque[tuple[int, Any]] = deque()
        unbegun = deque(range(len(requests)))
        episodes = [self._episode(request) for request in requests]
        waiting: dict[Future[Any], int] = {}
        completions: dict[int, Completion] = {}
        try:
            while len(completions) < len(requests):
                if ready or (unbegun and len(waiting) < batch_size):
                    place, result = ready.popleft() if ready else (unbegun.popleft(), None)
                    try:
                        waiting[episodes[place].send(result)] = place
                    except StopIteration as end:
                        completions[place] = end.value
                else:
                    ready.extend((waiting.pop(done), done.result()) for done in self.server.first_done(waiting))
        finally:
            if waiting:
                self.server.hang_up()
        return [completions[place] for place in range(len(requests))]

    def _episode(self, request: Request) -> _Episode:
        limit = self.sampling.max_new_tokens
        record = self.records.get(request.seed)
        tokens: list[int] = []
        log_probs: list[float] = []
        mask: list[bool] = []
        turn_start = 0
        while room := limit - len(tokens):
            ids = request.prompt.tolist() + tokens
            turn = record.turn_after(ids) if record else None
            if turn is None:
                answer = yield self.server.send("/v1/completions", self._body(ids, (*request.seed, len(tokens)), room))
                turn = self._turn(answer, room)
            tokens += turn.tokens
            log_probs += turn.log_probs
            mask += [True] * len(turn.tokens)
            if tokens[-1] not in self.sampling.stop_ids:
                continue  # the server may have a lower limit, or more stop tokens
            reply = request.responder.reply(tokens[turn_start:], limit - len(tokens)) if request.responder else None
            if reply is None or not (replied := (yield reply)):
                break
            tokens += replied
            log_probs += [0.0] * len(replied)
            mask += [False] * len(replied)
            turn_start = len(tokens)
        return Completion(torch.tensor(tokens), torch.tensor(log_probs), torch.tensor(mask))

    def _body(self, ids: list[int], seed: tuple[int, ...], room: int) -> dict[str, Json]:
        sampling = self.sampling
        return {
            "model": self.model,
            "prompt": ids,
            "max_tokens": room,
            "seed": int(np.random.default_rng(seed).integers(2**63)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stop_token_ids": list(sampling.stop_ids),
            **_PLAIN_SAMPLING,
            **_AS_IDS,
        }

    def _turn(self, answer: Json, room: int) -> Turn:
        try:
            (choice,) = answer["choices"]
            turn = Turn(list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"])))
        except (TypeError, LookupError, ValueError):
            raise ServerError(f"{self.server.name} gave no token ids with log-probs. Upgrade vLLM.") from None
        is_whole = 0 < len(turn.tokens) == len(turn.log_probs) <= room and np.isfinite(turn.log_probs).all()
        if choice.get("finish_reason") not in ("stop", "length") or not is_whole:
            raise ServerError(f"{self.server.name} has broken off an answer. Its log may say why.")
        return turn
