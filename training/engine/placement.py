"""Loads a model to where its weights will live: whole on the device, sharded, in stages, or in host memory."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from data_utils.tokenization.chat_format import ChatFormat
from training.config.roles import Role
from training.engine.ds_config import EngineConfig, tensor_parallel_section
from training.engine.precision import DTYPE_NAMES
from training.engine.ranks import Ranks
from training.engine.runtime import initialize, without_prints
from training.engine.sequence_parallel import split_sequences
from training.engine.staged_weights import staged
from training.engine.tensor_parallel import check_split
from training.engine.weights import Model, Weights
from training.models.blocks import recompute_in_backward
from training.models.lora.layers import add_lora
from training.models.lora.token_rows import add_token_rows, tokens_to_train
from training.models.passes import tokens_per_pass
from training.models.self_check import adopt_path, choose_path
from training.models.shards import is_sharded
from training.models.stored_weights import forget_stored_weights, narrow_the_rest
from training.models.wrappers import LanguageModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    dtype: torch.dtype
    longest: int
    seed: int
    gathers_whole: bool  # there is room for a whole model beside the shards
    pass_limit: float = math.inf  # the tokens that memory holds

    def trainable(
        self,
        load: Callable[[], Model],
        name: str,
        role: Role,
        config: EngineConfig,
        chat_format: ChatFormat,
        unpinned: bool = False,
    ) -> Weights[Model]:
        """Ready for an engine, which splits it for tensor parallelism and shards the adapters."""
        with self._sharding(config, config.offloads("param")):
            model = load()
        self._as_in_an_engine(model, config)
        if lora := role.lora:
            if lora.alone and not lora.linear_only and isinstance(model, LanguageModel):
                self._add_token_rows(model, chat_format, config.stage < 3, unpinned)
            add_lora(model, lora, f"--{role.prefix}lora_module_name", self.seed)
        if not self.ranks.is_main:
            forget_stored_weights(model.transformer)
        weights = self._checked(model, name, config.stage < 3, unpinned)
        if self.ranks.sequence_size > 1:
            split_sequences(weights, name, self.ranks)
        self._limit_passes(weights, config.communicates_each_pass)
        if role.gradient_checkpointing:
            for each in (weights.model, weights.unsharded):
                recompute_in_backward(each.transformer)
        return weights

    def frozen(self, load: Callable[[], Model], name: str, like: EngineConfig, offload: bool) -> Weights[Model]:
        """Sharded or split as the trained model that it was the start of."""
        with self._sharding(like, offload or like.offloads("param")):
            model = load().requires_grad_(False)
        self._as_in_an_engine(model, like)
        forget_stored_weights(model.transformer)
        weights = self._checked(model, name, like.stage < 3 and not offload, unpinned=False, quiet=True)
        self._limit_passes(weights, weights.by_block and self.ranks.pipeline_size == 1)
        if self.ranks.tensor_size > 1 and not offload:
            split = {"tensor_parallel": tensor_parallel_section(self.ranks.tensor_size)}
            initialize(model, self._base_config() | split).destroy()  # the split layers stay
            check_split(weights, name, self.ranks)
        return weights

    def _as_in_an_engine(self, model: Model, config: EngineConfig) -> None:
        """Only ZeRO-3 on the device keeps some parameters in fp32. A reference must round as its policy does."""
        if config.stage < 3 or config.offloads("param"):
            narrow_the_rest(model.transformer, self.dtype)

    def _add_token_rows(self, model: LanguageModel, chat_format: ChatFormat, in_place: bool, unpinned: bool) -> None:
        with torch.no_grad(), self._placed(model, in_place, unpinned).gathered() as unsharded:
            found = tokens_to_train(unsharded, chat_format)
        if tokens := self.ranks.on_main(lambda: found):
            add_token_rows(model, tokens)

    def _placed(self, model: Model, in_place: bool, unpinned: bool) -> Weights[Model]:
        is_staged = self.ranks.pipeline_size > 1
        whole_here = in_place and self.ranks.tensor_size == 1 and not is_staged
        for module in model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(self.ranks.device))
        if whole_here:
            model.to(self.ranks.device)
        return Weights(
            model, self.ranks, in_place, not whole_here and (unpinned or is_staged or not self.gathers_whole)
        )

    def _checked(self, model: Model, name: str, in_place: bool, unpinned: bool, quiet: bool = False) -> Weights[Model]:
        weights = self._placed(model, in_place, unpinned)
        with torch.no_grad(), weights.gathered() as unsharded:
            choose_path(unsharded, self.longest, name, quiet)
        adopt_path(model, unsharded)
        if self.ranks.pipeline_size > 1:
            return staged(weights, name, self.ranks, self.dtype)
        sharded = any(map(is_sharded, model.parameters()))
        logger.debug("%s is loaded %s.", name, "sharded" if sharded else "whole")
        return weights

    def _limit_passes(self, weights: Weights[Model], fetches_or_reduces: bool) -> None:
        useful = tokens_per_pass(weights.model.config, self.ranks.device, self.dtype, fetches_or_reduces)
        limit = min(self.pass_limit, useful)
        weights.model.tokens_per_pass = weights.unsharded.tokens_per_pass = limit

    def _base_config(self) -> dict[str, Any]:
        half = {} if self.dtype == torch.float32 else {DTYPE_NAMES[self.dtype]: {"enabled": True}}
        return {"train_micro_batch_size_per_gpu": 1, **half}

    @contextmanager
    def _sharding(self, config: EngineConfig, on_host: bool) -> Iterator[None]:
        """While this holds, Transformers builds each layer sharded and fills it from rank 0."""
        if config.stage < 3 and self.ranks.pipeline_size == 1:
            yield
            return
        from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

        zero = dict(config.values["zero_optimization"]) if config.stage == 3 else {"stage": 3}
        if on_host:
            zero.setdefault("offload_param", {"device": "cpu"})
        announced = HfDeepSpeedConfig(self._base_config() | {"zero_optimization": zero})
        try:
            with without_prints():
                yield
        finally:
            del announced  # Transformers holds it only by a weak reference
            unset_hf_deepspeed_config()
