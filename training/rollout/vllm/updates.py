"""Gives a server the actor's weights, through a folder that both see, and checks that it has taken them."""

import logging
import math
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from data_utils.batching import pack, predicting
from training.engine.ranks import Ranks
from training.engine.trained_model import TrainedModel
from training.errors import ServerError, UserError, first_line
from training.models.lora.experts import adapted_stacks
from training.models.lora.layers import is_lora, take_lora
from training.models.lora.token_rows import with_token_rows
from training.models.lora.update import Update
from training.models.wrappers import LanguageModel
from training.rollout.protocol import NOT_FINITE
from training.rollout.vllm.agreement import Agreement, Reading
from training.rollout.vllm.files import write_adapter, write_whole
from training.rollout.vllm.server import RefusedError, Server
from training.rollout.vllm.serving import Serving, advising

logger = logging.getLogger(__name__)

_RESET_TRIES = 50
_SECONDS_BETWEEN_TRIES = 0.2
_SECONDS_TO_LEAVE = 5


def on_all(ranks: Ranks, action: Callable[[], Any]) -> list[Any]:
    """`Ranks.each`, with an error that ends the run in a checkpoint."""
    try:
        return ranks.each(action)
    except UserError as error:
        raise ServerError(str(error)) from None


class WeightUpdates:
    """All ranks construct it and call `update` together. `probes` are the token ids of the check."""

    def __init__(
        self, serving: Serving, actor: TrainedModel[LanguageModel], folder: Path, probes: list[Tensor]
    ) -> None:
        self._serving = serving
        self._server = serving.server
        self._actor = actor
        self._folder = folder.resolve()
        self._probes = probes
        own = actor.model.transformer.dtype
        self._dtype = serving.dtype or own
        self._agreement = Agreement(max(torch.finfo(dtype).eps for dtype in (own, serving.dtype or torch.bfloat16)))
        self._run = actor.ranks.on_main(lambda: secrets.token_hex(4))
        self._version: str | None = None  # of the weights that the server has
        self._adapter: str | None = None  # the name of the one that rank 0 has loaded
        obstacle = self._against_adapter()
        self._sends_adapter = obstacle is None
        self.difference = math.nan  # the mean, at the last check
        sent = "the adapter" if obstacle is None else f"all weights{obstacle}"
        logger.info("  rollouts: vLLM's %s, which reads %s from %s", serving.model, sent, self._folder)

    @property
    def model(self) -> str:
        """The name that requests give."""
        return self._version if self._sends_adapter and self._version else self._serving.model

    @torch.no_grad()
    def update(self) -> None:
        """Unless the server is up to date. No request may be under way."""
        actor = self._actor
        version = f"d3rlhf-{self._run}-{actor.updates}"
        if version == self._version:
            return
        with actor.weights.reading() as model:
            rows = [[predicting(ids, torch.arange(1, len(ids)))] for ids in self._probes]
            expected = model(pack(rows), torch.cat([ids[1:] for ids in self._probes])).log_probs.float().cpu()
        if actor.ranks.any(not expected.isfinite().all()):
            raise UserError(NOT_FINITE)
        # The base goes once under an adapter too: the server may have another's weights, or unquantised ones.
        sends_whole = not (self._sends_adapter and self._version)
        copy = actor.weights.on_host(
            as_run=True, wanted=lambda name: sends_whole or is_lora(name), spill_to=self._folder
        )
        self._version = version

        def send() -> float:
            if copy is None:
                return 0.0
            try:
                self._send(copy, version, sends_whole)
            except (OSError, SafetensorError) as error:
                raise ServerError(
                    f"The weights for the vLLM server cannot be written to {self._folder} ({first_line(error)}). "
                    "Check its free space."
                ) from None
            return self._check(expected)

        self.difference = on_all(actor.ranks, send)[0]

    def check_version(self) -> None:
        """After sampling. A second run on the same server would otherwise go unnoticed."""
        info = self._server.ask_if_served("/weight_info")
        if isinstance(info, dict) and info.get("weight_version") != self._version:
            raise ServerError(
                f"{self._server.name} no longer has this run's weights: it was restarted, or another run uses it. "
                "Each run needs a server of its own."
            )

    def close(self) -> None:
        """Leaves no file and no adapter behind."""
        if self._adapter:
            with suppress(ServerError):
                Server(self._server.url, _SECONDS_TO_LEAVE).ask("/v1/unload_lora_adapter", {"lora_name": self._adapter})
        if self._actor.ranks.is_main:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _against_adapter(self) -> str | None:
        """For the log."""
        lora = self._actor.role.lora
        model = self._actor.model
        if not (lora and lora.alone):
            return ", with LoRA merged," if lora else ""
        if with_token_rows(model) or any(map(adapted_stacks, model.modules())):
            return " (its adapters cannot hold our experts or token embeddings)"
        if lora.rank > self._serving.lora_rank:
            return f" (it would take just the adapter if started with `{self._serving.command}`)"
        return None

    def _send(self, copy: LanguageModel, version: str, sends_whole: bool) -> None:
        """Each version has a new path, for the sake of vLLM's caches and those of a network file system."""
        lora = self._actor.role.lora
        update = take_lora(copy) if lora else Update()
        if sends_whole:
            folder = self._folder / f"{version}-whole"
            try:
                write_whole(copy.transformer, Update() if self._sends_adapter else update, self._dtype, folder)
                self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        if lora and self._sends_adapter:
            if self._adapter:
                self._server.ask_if_served("/v1/unload_lora_adapter", {"lora_name": self._adapter})
                shutil.rmtree(self._folder / self._adapter, ignore_errors=True)
            # Its files stay while it is in use, since vLLM may drop it and read it again.
            write_adapter(copy.transformer, update, lora.scale, self._serving.model, self._folder / version)
            self._adapter = version
            self._load("/v1/load_lora_adapter", {"lora_name": version, "lora_path": str(self._folder / version)})
        self._reset_prefix_cache()
        self._server.ask_if_served("/update_weight_version", {"new_version": version})

    def _load(self, route: str, body: dict[str, Any]) -> None:
        try:
            self._server.ask(route, body)
        except RefusedError as error:
            with advising(self._serving.command):
                raise ServerError(
                    f"{error} It must have the actor's architecture, and see {self._folder} under that very path. "
                    "Restart it, as it cannot go on after such a failure."
                ) from None

    def _reset_prefix_cache(self) -> None:
        """vLLM declines while a request holds part of it."""
        for _ in range(_RESET_TRIES):
            answer = self._server.ask("/reset_prefix_cache", {})
            if not isinstance(answer, dict) or answer.get("success", True):
                return
            time.sleep(_SECONDS_BETWEEN_TRIES)
        raise ServerError(f"{self._server.name} is busy with others' requests. The run needs a server of its own.")

    def _check(self, expected: Tensor) -> float:
        # One at a time, so that the same weights give the very same numbers.
        reading = Reading(expected, torch.cat([self._log_probs(ids.tolist()) for ids in self._probes]))
        if fault := self._agreement.fault(reading):
            with advising(self._serving.command):
                raise ServerError(f"{self._server.name} has not taken the actor's weights: {fault}.")
        return float((reading.actor - reading.server).abs().mean())

    def _log_probs(self, ids: list[int]) -> Tensor:
        body = {"model": self.model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        answer = self._server.ask("/v1/completions", body)
        try:
            found = zip(ids[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
            return torch.tensor([entry[str(token)]["logprob"] for token, entry in found])
        except (TypeError, LookupError, ValueError, RuntimeError):
            raise ServerError(f"{self._server.name} gave no log-probs of a prompt. Upgrade vLLM.") from None
