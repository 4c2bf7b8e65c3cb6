"""Decoding on a GPU, where the host must neither wait for each token nor launch each kernel.

Several steps run in a row with their tokens left on the device, and each replays a CUDA graph. An answer that ends
among them runs on in its own slot, and those tokens are dropped.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from training.algorithms.nucleus import word_count
from training.errors import first_line
from training.models.wrappers import LanguageModel
from training.rollout.kv_cache import CachedAttention, KVCache, Span
from training.rollout.sampler import Answer, Draws, block_size, choose, draw_noise
from training.rollout.turns import MultiTurnAnswer

logger = logging.getLogger(__name__)

Step = Callable[[], None]
Capture = Callable[[Step], Step]
STEPS_PER_READ = 16
# A graph has fixed shapes, so there is one for each step of the cache's width and each doubling of its rows.
_WIDTH_STEP = 256
_FEWEST_ROWS = 16
_REPLAY_TOLERANCE = 1e-2


class _Shape(NamedTuple):
    rows: int
    width: int  # the cached positions that attention reads
    top_p: float


class CudaGraphs:
    """Captures steps that never run at the same time, and so can share their memory.

    Not with `torch.cuda.graph`, which empties the allocator's cache for each, and keeps its stream after a failure.
    """

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # frees the last rollout's pool, which a capture itself could not do
        self._pool = torch.cuda.graph_pool_handle()
        # Its own: the end of a graph may free the cuBLAS workspace of its stream, which that stream's graphs all use.
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                # A warm-up, in which a layer that waits for the device fails before it can spoil a capture.
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")
                step()
                torch.cuda.set_sync_debug_mode(mode)
                # NCCL's watchdog makes CUDA calls on a thread of its own.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
        return graph.replay


class MultiStep:
    """A KV cache, and the graphs that decode in it. They outlast a rollout, as training updates weights in place."""

    def __init__(
        self, model: LanguageModel, slots: int, longest: int, temperature: float, capture: Capture | None
    ) -> None:
        self.cache = KVCache(slots, graph_width(longest))
        self._model = model
        self._recorded = _what_a_graph_records(model)
        self._temperature = temperature
        self._capture = capture
        self._vocabulary = len(model.head.weight)
        # What a graph reads and writes: [slots], but the nuclei [slots, words] and the noise [slots, 2, block size].
        self._slots = torch.arange(slots, device=model.device)
        self._tokens = torch.zeros_like(self._slots)
        self._positions = torch.zeros_like(self._slots)
        self._last_position = torch.zeros_like(self._slots[0])
        self._log_probs = torch.zeros(slots, device=model.device)
        self._words = torch.zeros(slots, word_count(self._vocabulary), dtype=torch.int32, device=model.device)
        self._noise = torch.ones(slots, 2, block_size(self._vocabulary), device=model.device)
        self._replays: dict[_Shape, Step] = {}

    def suits(self, model: LanguageModel, slots: int, longest: int, temperature: float) -> bool:
        """Whether it would compute the very numbers that a new one would."""
        is_same_model = model is self._model and _what_a_graph_records(model) == self._recorded
        has_room = slots == self.cache.slots and longest <= self.cache.capacity
        return is_same_model and has_room and temperature == self._temperature

    def extend(
        self, live: Sequence[Answer], max_new_tokens: int, longest: int, paused: Iterable[MultiTurnAnswer]
    ) -> None:
        """Add up to `STEPS_PER_READ` tokens to each live answer. No position reaches `longest`."""
        count = min(STEPS_PER_READ, max_new_tokens - min(len(answer.tokens) for answer in live))
        reach = max(answer.cached_length for answer in live) + count
        rows = min(self.cache.slots, max(_FEWEST_ROWS, 1 << (len(live) - 1).bit_length()))
        shape = _Shape(rows, graph_width(min(reach, longest)), live[0].top_p)
        self._last_position.fill_(longest - 1)
        run = self._replays.get(shape) or self._prepared(shape, live, paused)
        self._upload(live)
        noise = draw_noise(live, count, self._vocabulary).to(self._model.device)
        tokens = []
        log_probs = []
        words = []
        for index in range(count):
            self._noise[: len(live)] = noise[:, index]
            run()
            tokens.append(self._tokens[: len(live)].clone())
            log_probs.append(self._log_probs[: len(live)].clone())
            if shape.top_p < 1:
                words.append(self._words[: len(live)].clone())
        draws = Draws(torch.cat(tokens), torch.cat(log_probs), torch.cat(words) if words else None)
        for answer, draw in zip(list(live) * count, draws.read(), strict=True):
            if not answer.finished:
                answer.append(*draw)

    def _upload(self, live: Sequence[Answer]) -> None:
        idle = [0] * (self.cache.slots - len(live))
        self._tokens.copy_(torch.tensor([answer.tokens[-1] for answer in live] + idle))
        self._positions.copy_(torch.tensor([answer.cached_length for answer in live] + idle))

    def _step(self, rows: int, width: int, top_p: float) -> None:
        tokens = self._tokens[:rows]
        positions = self._positions[:rows]
        plan = CachedAttention(self.cache, self._slots[:rows], positions, [Span(slice(0, rows), width)])
        logits = self._model.head.logits(self._model.run_packed(tokens, positions, plan))
        draws = choose(logits, self._temperature, self._noise[:rows], top_p)
        tokens.copy_(draws.tokens)
        self._log_probs[:rows] = draws.log_probs
        if draws.words is not None:
            self._words[:rows] = draws.words
        positions.add_(1).clamp_(max=self._last_position)

    def _prepared(self, shape: _Shape, live: Sequence[Answer], paused: Iterable[MultiTurnAnswer]) -> Step:
        """The graph, if it repeats a plain step. What the trials leave in the cache is overwritten unread."""

        def trial(run: Step) -> torch.Tensor:
            self._upload(live)
            self._log_probs.zero_()
            run()
            return self._log_probs[: len(live)].clone()

        step = functools.partial(self._step, *shape)  # never stored: the cycle would keep the cache alive
        if self._capture is None:
            return step
        for answer in paused:  # while we capture, a tool that uses the GPU would fail
            answer.wait_for_reply()
        expected = trial(step)
        try:
            replay = self._capture(step)
            if torch.allclose(trial(replay), expected, rtol=0, atol=_REPLAY_TOLERANCE, equal_nan=True):
                self._replays[shape] = replay
                return replay
            _warn_once("its replay differs from a plain step")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _warn_once(f"the capture fails ({first_line(error)[:120]})")
        self._capture = None
        self._replays.clear()  # they share a stream with the graph that failed
        return step


def graph_width(width: int) -> int:
    """The cached positions that a graph reads, for rows of at most `width`."""
    return -(-width // _WIDTH_STEP) * _WIDTH_STEP


def _what_a_graph_records(model: LanguageModel) -> list[int]:
    """Where the weights lie, and whether LoRA's adapters are on."""
    addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    return [*addresses, model.lora_is_off]


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("Decoding launches each kernel by itself, which is slower than a captured graph: %s.", reason)
