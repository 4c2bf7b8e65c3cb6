"""Generation through DeepSpeed's `HybridEngineRollout`, on the fastest path that gives the plain model's tokens."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from data_utils.collators import pad_rows
from training.engine import kernels
from training.engine.runtime import rollout_library, seeded
from training.engine.trained_model import TrainedModel
from training.errors import UserError, first_line
from training.models.overriding import overriding
from training.models.wrappers import LanguageModel
from training.rollout.protocol import NOT_FINITE, Completion, Request, Sampling
from training.rollout.turns import MultiTurnAnswer, turn_by_turn

logger = logging.getLogger(__name__)

_KERNELS = "injected kernels"
_GRAPH = "a captured graph"
_PLAIN = "the model's own layers"
_PROBE_LENGTHS = (9, 4)
_PROBE_TOKENS = 8
# How far below the plain model's best a greedy token may be, as a share of the spread of its logits.
_LARGEST_GAP = 0.1


class HybridRollout:
    """Its sampling is seeded by batch and not by row, so an answer depends on the prompts beside it."""

    def __init__(self, actor: TrainedModel[LanguageModel], has_environment: bool) -> None:
        assert actor.config.hybrid is not None
        self._actor = actor
        self._has_environment = has_environment
        self._model = actor.model
        self._settings = actor.config.hybrid
        self._rollout: Any = None
        self._graph_width = 0
        self.path = _PLAIN
        passed_over = []
        for path in (_KERNELS, *([_GRAPH] if self._settings.get("enable_graph_capture") else [])):
            reasons = actor.ranks.each(lambda path=path: self._obstacle(path) or self._fault(path))  # type: ignore[misc]
            if not any(reasons):
                self.path = path
                break
            passed_over.append(f"not {path}: {next(filter(None, reasons))}")
            kernels.withdraw(actor.engine)
            self._rollout = None
        logger.info("  rollouts: the Hybrid Engine, on %s", "; ".join([self.path, *passed_over]))

    def set_weights(self, model: LanguageModel) -> None:
        """The actor's own model, or its unsharded copy. The kernels read the engine's weights, which are the same."""
        self._model = model

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling, batch_size: int) -> list[Completion]:
        """DeepSpeed returns no log-probs."""
        model = self._model
        size = batch_size if model.decodes_packed or model.masks_left_padding else 1
        answers = [MultiTurnAnswer(request, sampling) for request in requests]
        with self._generating(model, sampling, self.path):
            turn_by_turn(answers, size, partial(self._extend, sampling))
        if self._settings["release_inference_cache"]:
            self._rollout = None
            gc.collect()
            torch.cuda.empty_cache()
        return [answer.completion()._replace(log_probs=None) for answer in answers]

    def _extend(self, sampling: Sampling, batch: Sequence[MultiTurnAnswer], tokens: int) -> None:
        requests = [
            Request(each.context, (*each.request.seed, len(each.tokens))) if each.tokens else each.request
            for each in batch
        ]
        for answer, turn in zip(batch, self._generate(requests, replace(sampling, max_new_tokens=tokens)), strict=True):
            for token in turn[: answer.room].tolist():
                answer.append(token, 0.0)

    def _obstacle(self, path: str) -> str | None:
        actor = self._actor
        if path == _KERNELS and not kernels.kernels_exist():
            return f"DeepSpeed cannot build them for this {actor.ranks.device.type}"
        if path == _KERNELS and self._has_environment:
            return "their room is fixed, and an environment may add to a prompt"
        if path == _GRAPH and actor.ranks.device.type != "cuda":
            return "that needs CUDA"
        if actor.model.has_window or not actor.model.decodes_packed:  # a short trial would not reach a window's end
            return "the model's attention is not the usual one"
        if actor.config.stage == 3 or actor.ranks.tensor_size > 1:
            return "the weights are sharded"
        return "LoRA's layers would be left out" if path == _KERNELS and actor.role.lora else None

    @torch.no_grad()
    def _fault(self, path: str) -> str | None:
        """Decodes greedily on `path`, and has the plain model judge every token."""
        model = self._actor.model
        sampling = Sampling(_PROBE_TOKENS, [], temperature=0)
        vocabulary = model.transformer.get_input_embeddings().num_embeddings
        generator = torch.Generator().manual_seed(0)
        prompts = [torch.randint(vocabulary, (length,), generator=generator) for length in _PROBE_LENGTHS]
        try:
            if path == _KERNELS and not kernels.inject(self._actor.engine):
                return f"DeepSpeed has none for {model.config.model_type} models"
            with self._generating(model, sampling, path):
                answers = self._generate([Request(prompt, (0,)) for prompt in prompts], sampling)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the kernels were written for older models, and fail in many ways
            logger.debug("The trial of %s failed", path, exc_info=True)
            return f"a trial failed ({first_line(error)[:120]})"
        with model.plain_attention():
            for prompt, answer in zip(prompts, answers, strict=True):
                ids = torch.cat([prompt, answer]).to(model.device)
                logits = model.transformer(ids[None, :-1]).logits[0, len(prompt) - 1 :].float()
                gaps = logits.amax(dim=1) - logits.gather(1, ids[len(prompt) :, None]).squeeze(1)
                if not (gaps <= _LARGEST_GAP * logits.std(dim=1)).all():
                    return "in a trial, the tokens differed from the plain model's"
        return None

    @contextmanager
    def _generating(self, model: LanguageModel, sampling: Sampling, path: str) -> Iterator[None]:
        stops = list(sampling.stop_ids)
        with ExitStack() as stack:
            stack.enter_context(model.plain_attention())
            stack.enter_context(model.generating_with(GenerationConfig(eos_token_id=stops or None)))
            if path == _KERNELS:
                stack.enter_context(kernels.kernels_running(self._actor.engine))
            if self._rollout is None:  # it is kept for its captured graph
                library = rollout_library()
                pad_only = SimpleNamespace(pad_token_id=0, eos_token_id=None)
                options = library.HybridEngineRolloutConfig(use_graph_capture=path == _GRAPH)
                self._rollout = library.HybridEngineRollout(self._actor.engine, pad_only, options)
            if path != _KERNELS:
                # `model` has its weights at hand, so the rollout need not keep ranks in step as it would under ZeRO-3.
                view = SimpleNamespace(module=model.transformer, autotp_size=lambda: 1)
                stack.enter_context(overriding(self._rollout, "engine", view))
            yield

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Tensor]:
        library = rollout_library()
        ranks = self._actor.ranks
        ids, mask = pad_rows([request.prompt for request in requests], fill=0, left=True)
        if self.path == _GRAPH:  # each new width is captured anew
            self._graph_width = max(self._graph_width, ids.shape[1])
            ids, mask = (torch.nn.functional.pad(each, (self._graph_width - each.shape[1], 0)) for each in (ids, mask))
        options = library.SamplingConfig(
            sampling.max_new_tokens, temperature=sampling.temperature, top_p=sampling.top_p
        )
        try:
            with seeded([number for request in requests for number in request.seed], ranks):
                batch = self._rollout.generate(
                    library.RolloutRequest(ids.to(ranks.device), mask.to(ranks.device)), options
                )
        except RuntimeError as error:
            if "probability tensor contains" not in str(error):
                raise
            raise UserError(NOT_FINITE) from None
        # Not by the returned mask, which takes every sampled pad token for padding.
        return [_up_to_stop(row, sampling) for row in batch.input_ids[:, ids.shape[1] :].cpu()]


def _up_to_stop(tokens: Tensor, sampling: Sampling) -> Tensor:
    stops = (place for place, token in enumerate(tokens.tolist()) if token in sampling.stop_ids)
    return tokens[: next(stops, len(tokens)) + 1].clone()
