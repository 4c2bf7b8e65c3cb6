"""Our own rollout, by continuous batching: a finished answer's slot goes straight to a waiting prompt."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from data_utils.collators import pad_rows
from training.models.fast.backends import without_kernels_per_shape
from training.models.fast.decoding import is_worth_kernels, set_up_to_decode
from training.models.wrappers import LanguageModel
from training.rollout.cuda_graphs import CudaGraphs, MultiStep
from training.rollout.kv_cache import CachedAttention, KVCache
from training.rollout.protocol import Completion, Request, Sampling
from training.rollout.sampler import Answer, extend

_KEPT_SHARE = 0.04  # of a GPU's memory; a rollout with a larger cache is long enough to pay for capturing again


class Decoder:
    """`communicates`: a pass of the model talks to other ranks or fetches weights, which a graph cannot replay."""

    def __init__(self, model: LanguageModel, communicates: bool = False) -> None:
        self._model = model
        self._communicates = communicates
        self._kept: MultiStep | None = None

    def set_weights(self, model: LanguageModel) -> None:
        """The decoder runs `model` itself, and any copy of a matrix lasts for one rollout."""
        self._model = model

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling, batch_size: int) -> list[Completion]:
        """An answer depends on its own prompt and seed alone."""
        answers = [Answer(request, sampling) for request in requests]
        if answers:
            model = self._model
            decode = self._decode_packed if model.decodes_packed else self._decode_padded
            with (
                without_kernels_per_shape(model.device, model.transformer.dtype),
                set_up_to_decode(model, sampling.dtype, may_copy=not self._communicates),
            ):
                decode(answers, sampling, batch_size)
        return [answer.completion() for answer in answers]

    def _decode_packed(self, answers: Sequence[Answer], sampling: Sampling, batch_size: int) -> None:
        model = self._model
        # Longest first, so that neighbouring slots are of a length.
        waiting = deque(sorted(_by_prompt(answers), key=lambda group: -len(group[0].prompt)))
        slots = min(batch_size, len(answers))
        longest = len(waiting[0][0].prompt) + sampling.max_new_tokens
        if sampling.dtype:  # a graph must read this rollout's copies, and end with them
            self._kept = None
        multi_step = self._multi_step(slots, longest, sampling.temperature)
        cache = multi_step.cache if multi_step else KVCache(slots, longest, is_worth_kernels(model))
        live: list[Answer] = []  # an answer's index here is its slot
        begun: list[Answer] = []  # those of the last group that found no slot; each has its first token
        while live or waiting:
            admitted = _admit(waiting, slots - len(live), model.tokens_per_pass)
            if multi_step and not admitted:
                multi_step.extend(live, sampling.max_new_tokens, longest)
            else:
                _one_pass(model, cache, live, admitted, sampling.temperature)
                begun += [answer for answer in live[slots:] if not answer.finished]
                del live[slots:]
            _retire_finished(live, begun, cache)
        self._kept = multi_step if cache.nbytes <= _room_to_keep(model.device) and not sampling.dtype else None

    def _multi_step(self, slots: int, longest: int, temperature: float) -> MultiStep | None:
        """The last rollout's, with its graphs, if they still fit."""
        if self._kept and self._kept.suits(self._model, slots, longest, temperature):
            return self._kept
        self._kept = None
        return _new_multi_step(self._model, slots, longest, temperature, self._communicates)

    def _decode_padded(self, answers: Sequence[Answer], sampling: Sampling, batch_size: int) -> None:
        """For a model that is not packed, or carries a state: its own `generate` and cache, with our sampler."""
        model = self._model
        by_length = sorted(answers, key=lambda answer: len(answer.prompt))
        batch_size = batch_size if model.masks_left_padding else 1
        stops = list(sampling.stop_ids)
        config = GenerationConfig(
            max_new_tokens=sampling.max_new_tokens, do_sample=False, eos_token_id=stops or None, pad_token_id=0
        )
        with model.plain_attention(), model.generating_with(config):
            for start in range(0, len(by_length), batch_size):
                batch = by_length[start : start + batch_size]
                input_ids, mask = pad_rows([answer.prompt for answer in batch], fill=0, left=True)
                model.transformer.generate(
                    input_ids=input_ids.to(model.device),
                    attention_mask=mask.to(model.device),
                    logits_processor=LogitsProcessorList([_ForceSampledTokens(batch, sampling.temperature)]),
                )


class _ForceSampledTokens(LogitsProcessor):
    """Leaves greedy search one choice per row: the token that our sampler drew."""

    def __init__(self, answers: Sequence[Answer], temperature: float) -> None:
        self._answers = answers
        self._temperature = temperature

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.zeros_like(scores)
        if live := [row for row, answer in enumerate(self._answers) if not answer.finished]:
            forced[live, extend([self._answers[row] for row in live], scores[live], self._temperature)] = 1
        return forced


def _new_multi_step(
    model: LanguageModel, slots: int, longest: int, temperature: float, communicates: bool
) -> MultiStep | None:
    if model.device.type != "cuda":
        return None
    return MultiStep(model, slots, longest, temperature, None if communicates else CudaGraphs())


def _room_to_keep(device: torch.device) -> float:
    return _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def _by_prompt(answers: Sequence[Answer]) -> Iterator[list[Answer]]:
    """Neighbours that were given the very same prompt, which is then computed once."""
    return (list(same) for _, same in groupby(answers, key=lambda answer: id(answer.prompt)))


def _admit(waiting: deque[list[Answer]], free_slots: int, tokens: float) -> list[list[Answer]]:
    """The last group may have more answers than there are slots left."""
    admitted = []
    while waiting and free_slots > 0 and tokens > 0:
        free_slots -= len(waiting[0])
        tokens -= len(waiting[0][0].prompt)
        admitted.append(waiting.popleft())
    return admitted


def _one_pass(
    model: LanguageModel, cache: KVCache, live: list[Answer], admitted: Sequence[list[Answer]], temperature: float
) -> None:
    """A token for each live answer, and the first for the admitted ones, which join them even beyond the last slot."""
    prompts = [group[0].prompt for group in admitted]
    plan = CachedAttention.of(cache, [each.cached_length for each in live], list(map(len, prompts)), model.device)
    newest = torch.tensor([answer.tokens[-1] for answer in live], dtype=torch.long)
    hidden = model.run_packed(torch.cat([newest, *prompts]), plan.positions, plan)
    first_new = len(live)
    live += [group[0] for group in admitted]
    sources = list(range(len(live)))
    for slot, group in enumerate(admitted, start=first_new):
        for answer in group[1:]:
            if len(live) < cache.slots:
                cache.move(slot, len(live), len(answer.prompt))
            live.append(answer)
            sources.append(slot)
    extend(live, model.head.logits(hidden if plan.wanted is None else hidden[plan.wanted[sources]]), temperature)


def _retire_finished(live: list[Answer], begun: list[Answer], cache: KVCache) -> None:
    """Fill each gap with a begun answer or the last live one, so that the slots in use stay one slice of the cache."""
    for slot in reversed(range(len(live))):
        if live[slot].finished and begun:
            answer = begun.pop()
            # Some slot still has its prompt, as none is given to another while one of its group waits.
            source = next(at for at, other in enumerate(live) if other.prompt is answer.prompt)
            cache.move(source, slot, len(answer.prompt))
            live[slot] = answer
        elif live[slot].finished:
            last = live.pop()
            if slot < len(live):
                cache.move(len(live), slot, last.cached_length)
                live[slot] = last
