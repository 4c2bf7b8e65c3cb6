"""Continuous batching on the packed path: a finished answer's slot goes straight to a waiting prompt."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch

from training.models.fast.few_rows import with_few_rows
from training.models.wrappers import LanguageModel
from training.rollout.cuda_graphs import Bursts, CudaGraphs
from training.rollout.kv_cache import CachedAttention, KVCache
from training.rollout.padded import decode_padded
from training.rollout.protocol import Completion, Request, Rollout, Sampling
from training.rollout.sampler import Answer, extend


def rollout_for(model: LanguageModel, communicates: bool = False) -> Rollout:
    """`communicates`: a pass of the model talks to other ranks or fetches weights, which a graph cannot replay."""
    return partial(decode_packed, communicates=communicates) if model.packed else decode_padded


@torch.no_grad()
def decode_packed(
    model: LanguageModel, requests: Sequence[Request], sampling: Sampling, batch_size: int, communicates: bool = False
) -> list[Completion]:
    answers = [Answer(request, sampling) for request in requests]
    # Longest first, so that neighbouring slots are of a length.
    waiting = deque(sorted(_by_prompt(answers, batch_size), key=lambda group: -len(group[0].prompt)))
    longest_prompt = max((len(answer.prompt) for answer in answers), default=0)
    cache = KVCache(min(batch_size, len(answers)), longest_prompt + sampling.max_new_tokens)
    bursts = _bursts(model, cache, sampling, communicates)
    live: list[Answer] = []  # an answer's index here is its slot
    with with_few_rows(model):
        while live or waiting:
            admitted = _admit(waiting, batch_size - len(live), model.tokens_per_pass)
            if bursts and not admitted:
                bursts.extend(live)
            else:
                _one_pass(model, cache, live, admitted, sampling.temperature)
            _retire_finished(live, cache)
    return [answer.completion() for answer in answers]


def _bursts(model: LanguageModel, cache: KVCache, sampling: Sampling, communicates: bool) -> Bursts | None:
    if model.device.type != "cuda":
        return None
    return Bursts(model, cache, sampling, None if communicates else CudaGraphs())


def _by_prompt(answers: Sequence[Answer], most: int) -> Iterator[list[Answer]]:
    """Neighbours that were given the very same prompt, which is then computed once."""
    for _, same in groupby(answers, key=lambda answer: id(answer.prompt)):
        group = list(same)
        yield from (group[start : start + most] for start in range(0, len(group), most))


def _admit(waiting: deque[list[Answer]], free_slots: int, tokens: float) -> list[list[Answer]]:
    admitted = []
    while waiting and len(waiting[0]) <= free_slots and tokens > 0:
        free_slots, tokens = free_slots - len(waiting[0]), tokens - len(waiting[0][0].prompt)
        admitted.append(waiting.popleft())
    return admitted


def _one_pass(
    model: LanguageModel, cache: KVCache, live: list[Answer], admitted: Sequence[list[Answer]], temperature: float
) -> None:
    """A token for each live answer, and the first for the admitted ones, which join them."""
    prompts = [group[0].prompt for group in admitted]
    plan = CachedAttention.of(cache, [each.cached_length for each in live], list(map(len, prompts)), model.device)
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
    extend(live, model.head.logits(hidden if plan.wanted is None else hidden[plan.wanted[sources]]), temperature)


def _retire_finished(live: list[Answer], cache: KVCache) -> None:
    """Fill each gap with the last live answer, so that the slots in use stay one slice of the cache."""
    for slot in reversed(range(len(live))):
        if live[slot].finished:
            last = live.pop()
            if slot < len(live):
                cache.move(len(live), slot, last.cached_length)
                live[slot] = last
