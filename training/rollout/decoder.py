"""Continuous batching on the packed path: a finished answer's slot goes straight to a waiting prompt."""

from collections import deque
from collections.abc import Sequence

import torch

from training.models.wrappers import LanguageModel
from training.rollout.kv_cache import CachedAttention, KVCache
from training.rollout.padded import decode_padded
from training.rollout.protocol import Completion, Request, Rollout, Sampling
from training.rollout.sampler import Answer, extend


def rollout_for(model: LanguageModel) -> Rollout:
    return decode_packed if model.packed else decode_padded


@torch.no_grad()
def decode_packed(
    model: LanguageModel, requests: Sequence[Request], sampling: Sampling, batch_size: int
) -> list[Completion]:
    answers = [Answer(request, sampling) for request in requests]
    longest_prompt = max((len(answer.prompt) for answer in answers), default=0)
    cache = KVCache(min(batch_size, len(answers)), longest_prompt + sampling.max_new_tokens)
    waiting = deque(answers)
    live: list[Answer] = []  # an answer's index here is its slot
    while live or waiting:
        admitted = [waiting.popleft() for _ in range(min(batch_size - len(live), len(waiting)))]
        prompts = [answer.prompt for answer in admitted]
        plan = CachedAttention(cache, list(map(_cached_length, live)), list(map(len, prompts)), model.device)
        newest = torch.tensor([answer.tokens[-1] for answer in live], dtype=torch.long)
        hidden = model.run_packed(torch.cat([newest, *prompts]), plan.positions, plan)
        live += admitted
        extend(live, model.head.logits(hidden[plan.last_tokens]), sampling.temperature)
        _retire_finished(live, cache)
    return [answer.completion() for answer in answers]


def _cached_length(answer: Answer) -> int:
    return len(answer.prompt) + len(answer.tokens) - 1


def _retire_finished(live: list[Answer], cache: KVCache) -> None:
    """Fill each gap with the last live answer, so that the slots in use stay one slice of the cache."""
    for slot in reversed(range(len(live))):
        if live[slot].finished:
            last = live.pop()
            if slot < len(live):
                cache.move(len(live), slot, _cached_length(last))
                live[slot] = last
