"""Decoding on a GPU, where the host must neither wait for each token nor launch each kernel.

A burst is several steps whose tokens stay on the device. Each step replays a captured graph. An answer that ends
within a burst runs on to its end in its own slot, and those tokens are dropped.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence

import torch

from training.errors import first_line
from training.models.wrappers import LanguageModel
from training.rollout.kv_cache import CachedAttention, KVCache, Span
from training.rollout.protocol import Sampling
from training.rollout.sampler import Answer, block_size, choose, draw_waits

logger = logging.getLogger(__name__)

Step = Callable[[], None]
Capture = Callable[[Step], Step]
STEPS_PER_BURST = 16
# A graph has fixed shapes, so there is one for each step of the cache's width and each doubling of its rows.
_WIDTH_STEP, _FEWEST_ROWS = 256, 16
_REPLAY_TOLERANCE = 1e-2


class CudaGraphs:
    """Captures steps that never run at the same time, and so can share their memory.

    Not with `torch.cuda.graph`, which empties the allocator's cache for each, and keeps its stream after a failure.
    """

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # frees the last rollout's pool, which a capture itself could not do
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(_capture_stream()):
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


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for good, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


class Bursts:
    def __init__(self, model: LanguageModel, cache: KVCache, sampling: Sampling, capture: Capture | None) -> None:
        self._model, self._cache, self._sampling, self._capture = model, cache, sampling, capture
        self._vocabulary = len(model.head.weight)
        self._slots = torch.arange(cache.slots, device=model.device)
        self._tokens, self._positions = torch.zeros_like(self._slots), torch.zeros_like(self._slots)
        self._log_probs = torch.zeros(cache.slots, device=model.device)
        self._waits = torch.ones(cache.slots, 2, block_size(self._vocabulary), device=model.device)
        self._replays: dict[tuple[int, int], Step] = {}

    def extend(self, live: Sequence[Answer]) -> None:
        count = min(STEPS_PER_BURST, self._sampling.max_new_tokens - min(len(answer.tokens) for answer in live))
        reach = max(answer.cached_length for answer in live) + count
        rows = min(self._cache.slots, max(_FEWEST_ROWS, 1 << (len(live) - 1).bit_length()))
        shape = rows, min(self._cache.capacity, -(-reach // _WIDTH_STEP) * _WIDTH_STEP)
        run = self._replays.get(shape) or self._prepared(shape, live)
        self._upload(live)
        waits, tokens, log_probs = draw_waits(live, count, self._vocabulary).to(self._model.device), [], []
        for index in range(count):
            self._waits[: len(live)] = waits[:, index]
            run()
            tokens.append(self._tokens.clone())
            log_probs.append(self._log_probs.clone())
        for step in zip(torch.stack(tokens).tolist(), torch.stack(log_probs).tolist(), strict=True):
            for answer, token, log_prob in zip(live, *step, strict=False):
                if not answer.finished:
                    answer.append(token, log_prob)

    def _upload(self, live: Sequence[Answer]) -> None:
        idle = [0] * (self._cache.slots - len(live))
        self._tokens.copy_(torch.tensor([answer.tokens[-1] for answer in live] + idle))
        self._positions.copy_(torch.tensor([answer.cached_length for answer in live] + idle))

    def _step(self, rows: int, width: int) -> None:
        tokens, positions = self._tokens[:rows], self._positions[:rows]
        plan = CachedAttention(self._cache, self._slots[:rows], positions, [Span(slice(0, rows), width)])
        logits = self._model.head.logits(self._model.run_packed(tokens, positions, plan))
        chosen, log_probs = choose(logits, self._sampling.temperature, self._waits[:rows])
        tokens.copy_(chosen)
        self._log_probs[:rows] = log_probs
        positions.add_(1).clamp_(max=self._cache.capacity - 1)

    def _prepared(self, shape: tuple[int, int], live: Sequence[Answer]) -> Step:
        """The graph, if it repeats a plain step. What the trials leave in the cache is overwritten unread."""

        def trial(run: Step) -> torch.Tensor:
            self._upload(live)
            self._log_probs.zero_()
            run()
            return self._log_probs[: len(live)].clone()

        step = functools.partial(self._step, *shape)  # never stored: the cycle would keep the cache alive
        if self._capture is None:
            return step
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
        return step


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("Decoding launches each kernel by itself, which is slower than a captured graph: %s.", reason)
