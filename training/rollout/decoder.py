"""Our own rollout, by continuous batching: a finished answer's slot goes straight to a waiting prompt."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from data_utils.batching import shared_prefix_length
from data_utils.collators import pad_rows
from training.models.fast.backends import without_kernels_per_shape
from training.models.fast.decoding import is_worth_kernels, set_up_to_decode
from training.models.wrappers import LanguageModel
from training.rollout.cuda_graphs import CudaGraphs, MultiStep
from training.rollout.kv_cache import CachedAttention, KVCache, ResumedAttention
from training.rollout.protocol import Completion, Request, Sampling
from training.rollout.sampler import Answer, extend
from training.rollout.turns import MultiTurnAnswer, turn_by_turn

_KEPT_SHARE = 0.04  # of a GPU's memory; a rollout with a larger cache is long enough to pay for capturing again
# Replies are taken once so many episodes wait for each that decodes. To take each when it arrives would make the
# passes, and so half precision's rounding, depend on how long the tools took.
_PAUSED_PER_LIVE = 3
_SHORTEST_PREFIX = 128  # a shorter one saves less than the passes of their own that prompts then take


class _Paused(NamedTuple):
    """An episode that waits for its tools. Its keys and values wait with it, so the slots in use stay one slice."""

    answer: MultiTurnAnswer
    states: list[Tensor]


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
        answers = [MultiTurnAnswer(request, sampling) for request in requests]
        if answers:
            model = self._model
            decode = self._decode_packed if model.decodes_packed else self._decode_padded
            with (
                without_kernels_per_shape(model.device, model.transformer.dtype),
                set_up_to_decode(model, sampling.dtype, may_copy=not self._communicates),
            ):
                decode(answers, sampling, batch_size)
        return [answer.completion() for answer in answers]

    def _decode_packed(self, answers: Sequence[MultiTurnAnswer], sampling: Sampling, batch_size: int) -> None:
        model = self._model
        # Longest first, so that neighbouring slots are of a length.
        waiting = deque(sorted(_by_prompt(answers), key=lambda group: -len(group[0].prompt)))
        slots = min(batch_size, len(answers))
        longest = len(waiting[0][0].prompt) + sampling.max_new_tokens
        if sampling.dtype:  # a graph must read this rollout's copies, and end with them
            self._kept = None
        multi_step = self._multi_step(slots, longest, sampling.temperature)
        cache = multi_step.cache if multi_step else KVCache(slots, longest, is_worth_kernels(model))
        live: list[MultiTurnAnswer] = []  # an answer's index here is its slot
        begun: list[MultiTurnAnswer] = []  # those of the last group that found no slot; each has its first token
        paused: deque[_Paused] = deque()
        prefix = _common_prefix(model, cache, [group[0].prompt for group in waiting])
        while live or waiting or paused:
            admitted = _admit(waiting, slots - len(live) - len(paused), model.tokens_per_pass)
            if admitted and prefix:
                _after_prefix(model, cache, live, admitted, prefix, sampling.temperature)
            elif admitted:
                _one_pass(model, cache, live, admitted, sampling.temperature)
            elif len(live) < slots and len(paused) >= _PAUSED_PER_LIVE * len(live):
                while paused and len(live) < slots:
                    _resume(model, cache, live, paused, sampling.temperature)
            elif multi_step:
                multi_step.extend(live, sampling.max_new_tokens, longest, (each.answer for each in paused))
            else:
                _one_pass(model, cache, live, [], sampling.temperature)
            paused += _pause(live, cache)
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

    def _decode_padded(self, answers: Sequence[MultiTurnAnswer], sampling: Sampling, batch_size: int) -> None:
        """For a model that is not packed, or carries a state: its own `generate` and cache, with our sampler."""
        size = batch_size if self._model.masks_left_padding else 1
        with self._model.plain_attention():
            turn_by_turn(answers, size, partial(self._extend_padded, sampling))

    def _extend_padded(self, sampling: Sampling, batch: Sequence[MultiTurnAnswer], tokens: int) -> None:
        model = self._model
        stops = list(sampling.stop_ids)
        config = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=stops or None, pad_token_id=0)
        input_ids, mask = pad_rows([answer.context for answer in batch], fill=0, left=True)
        with model.generating_with(config):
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


def _by_prompt(answers: Sequence[MultiTurnAnswer]) -> Iterator[list[MultiTurnAnswer]]:
    """Neighbours that were given the very same prompt, which is then computed once."""
    return (list(same) for _, same in groupby(answers, key=lambda answer: id(answer.prompt)))


def _admit(waiting: deque[list[MultiTurnAnswer]], free_slots: int, tokens: float) -> list[list[MultiTurnAnswer]]:
    """The last group may have more answers than there are slots left."""
    admitted = []
    while waiting and free_slots > 0 and tokens > 0:
        free_slots -= len(waiting[0])
        tokens -= len(waiting[0][0].prompt)
        admitted.append(waiting.popleft())
    return admitted


def _one_pass(
    model: LanguageModel,
    cache: KVCache,
    live: list[MultiTurnAnswer],
    admitted: Sequence[list[MultiTurnAnswer]],
    temperature: float,
) -> None:
    """A token for each live answer, and the first for the admitted ones, which join them even beyond the last slot."""
    prompts = [group[0].prompt for group in admitted]
    plan = CachedAttention.of(cache, [each.cached_length for each in live], list(map(len, prompts)), model.device)
    newest = torch.tensor([answer.tokens[-1] for answer in live], dtype=torch.long)
    hidden = model.run_packed(torch.cat([newest, *prompts]), plan.positions, plan)
    sources = _join(cache, live, admitted)
    extend(live, model.head.logits(hidden if plan.wanted is None else hidden[plan.wanted[sources]]), temperature)


def _common_prefix(model: LanguageModel, cache: KVCache, prompts: Sequence[Tensor]) -> list[Tensor]:
    """The keys and values of what all prompts start with, such as tools' schemas, if that is most of them."""
    length = shared_prefix_length(prompts)
    if len(prompts) < 2 or length < _SHORTEST_PREFIX or 2 * length * len(prompts) < sum(map(len, prompts)):
        return []
    plan = CachedAttention.of(cache, [], [length], model.device)
    model.run_packed(prompts[0][:length], plan.positions, plan)
    return cache.copy_out(0, length)


def _after_prefix(
    model: LanguageModel,
    cache: KVCache,
    live: list[MultiTurnAnswer],
    admitted: Sequence[list[MultiTurnAnswer]],
    prefix: Sequence[Tensor],
    temperature: float,
) -> None:
    """The first token for the admitted answers, from a pass over the rest of their prompts."""
    first = len(live)
    length = prefix[0].shape[1]
    for slot in range(first, first + len(admitted)):
        cache.copy_in(slot, prefix)
    hidden = _continued(model, cache, first, [length] * len(admitted), [group[0].prompt[length:] for group in admitted])
    sources = [slot - first for slot in _join(cache, live, admitted)[first:]]
    extend(live[first:], model.head.logits(hidden[sources]), temperature)


def _continued(model: LanguageModel, cache: KVCache, first: int, starts: list[int], pieces: list[Tensor]) -> Tensor:
    """The last hidden state of each piece, [pieces, width]. They go to the slots from `first` on, at their `starts`."""
    plan = ResumedAttention(cache, first, starts, list(map(len, pieces)), model.device)
    return model.run_packed(torch.cat(pieces), plan.positions, plan)[plan.wanted]


def _join(cache: KVCache, live: list[MultiTurnAnswer], admitted: Sequence[list[MultiTurnAnswer]]) -> list[int]:
    """Each group's first has its prompt in the next slot. Returns the slot whose output each live answer takes."""
    first_new = len(live)
    live += [group[0] for group in admitted]
    sources = list(range(len(live)))
    for slot, group in enumerate(admitted, start=first_new):
        for answer in group[1:]:
            if len(live) < cache.slots:
                cache.move(slot, len(live), len(answer.prompt))
            live.append(answer)
            sources.append(slot)
    return sources


def _pause(live: Sequence[MultiTurnAnswer], cache: KVCache) -> Iterator[_Paused]:
    """Those whose turn has ended with a call. One beyond the last slot has only its prompt cached, in its group's."""
    for slot, answer in enumerate(live):
        if answer.finished and answer.ask():
            source = slot if slot < cache.slots else _slot_with_prompt(live, answer)
            yield _Paused(answer, cache.copy_out(source, answer.cached_length))


def _resume(
    model: LanguageModel, cache: KVCache, live: list[MultiTurnAnswer], paused: deque[_Paused], temperature: float
) -> None:
    """One pass over the replies of the episodes that have waited longest, which gives each its next token."""
    first = len(live)
    starts = []
    pieces = []
    tokens = 0
    while paused and len(live) < cache.slots and tokens < model.tokens_per_pass:
        answer, states = paused.popleft()
        start = answer.cached_length
        stop = answer.tokens[-1]
        if reply := answer.take_reply():
            cache.copy_in(len(live), states)
            live.append(answer)
            starts.append(start)
            pieces.append(torch.tensor([stop, *reply]))
            tokens += len(pieces[-1])
    if pieces:
        extend(live[first:], model.head.logits(_continued(model, cache, first, starts, pieces)), temperature)


def _slot_with_prompt(live: Sequence[Answer], answer: Answer) -> int:
    return next(slot for slot, other in enumerate(live) if other.prompt is answer.prompt)


def _retire_finished(live: list[MultiTurnAnswer], begun: list[MultiTurnAnswer], cache: KVCache) -> None:
    """Fill each gap with a begun answer or the last live one, so that the slots in use stay one slice of the cache."""
    for slot in reversed(range(len(live))):
        if live[slot].finished and begun:
            answer = begun.pop()
            # Some slot still has its prompt, as none is given to another while one of its group waits.
            cache.move(_slot_with_prompt(live, answer), slot, len(answer.prompt))
            live[slot] = answer
        elif live[slot].finished:
            last = live.pop()
            if slot < len(live):
                cache.move(len(live), slot, last.cached_length)
                live[slot] = last
