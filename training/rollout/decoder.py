"""Continuous batching on the packed path: a finished answer's slot goes straight to a waiting prompt."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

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
    waiting = deque(_by_prompt(answers, batch_size))
    live: list[Answer] = []  # an answer's index here is its slot
    while live or waiting:
        admitted, free = [], batch_size - len(live)
        while waiting and len(waiting[0]) <= free:
            free -= len(waiting[0])
            admitted.append(waiting.popleft())
        prompts = [group[0].prompt for group in admitted]
        plan = CachedAttention(cache, list(map(_cached_length, live)), list(map(len, prompts)), model.device)
        newest = torch.tensor([answer.tokens[-1] for answer in live], dtype=torch.long)
        hidden = model.run_packed(torch.cat([newest, *prompts]), plan.positions, plan)
        first_new = len(live)
        live += [group[0] for group in admitted]
        sources = list(range(len(live)))
        for slot, group in enumerate(admitted, start=first_new):
            for answer in group[1:]:
                cache.move(slot, len(live), len(answer.prompt))
                live.append(answer)
                sources.append(slot)
        extend(live, model.head.logits(hidden[plan.last_tokens[sources]]), sampling.temperature)
        _retire_finished(live, cache)
    return [answer.completion() for answer in answers]


def _by_prompt(answers: Sequence[Answer], most: int) -> Iterator[list[Answer]]:
    """Neighbours that were given the very same prompt, which is then computed once."""
    for _, same in groupby(answers, key=lambda answer: id(answer.prompt)):
        group = list(same)
        yield from (group[start : start + most] for start in range(0, len(group), most))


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
