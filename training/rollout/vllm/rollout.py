"""The `Rollout` that asks a vLLM server, at once or ahead of time."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor

from data_utils.common.time_limit import in_background
from training.config.commands import PPOConfig
from training.engine.ranks import Ranks
from training.engine.trained_model import TrainedModel
from training.folders.layout import FOR_VLLM
from training.models.loading import ModelSource
from training.models.wrappers import LanguageModel
from training.rollout.protocol import Completion, Request, Sampling
from training.rollout.vllm.agreement import probe_ids
from training.rollout.vllm.serving import Serving, connect
from training.rollout.vllm.turns import Record, Sampler
from training.rollout.vllm.updates import WeightUpdates, on_all

_AHEAD_FILE = "sampled_ahead.safetensors"

Records = dict[tuple[int, ...], Record]  # by the seeds of their requests


class _Ahead(NamedTuple):
    requests: Sequence[Request]
    completions: Future[list[Completion]]


class VLLMRollout:
    """All ranks call its methods together, and outside `Weights.reading`. Each replica's first rank asks the server."""

    def __init__(
        self, serving: Serving, actor: TrainedModel[LanguageModel], folder: Path, probes: list[Tensor]
    ) -> None:
        self._server = serving.server
        self._ranks = actor.ranks
        self._asks = actor.ranks.part == 0
        self._updates = WeightUpdates(serving, actor, folder, probes)
        self._ahead: _Ahead | None = None
        self._resumed: Records = {}

    @property
    def figures(self) -> dict[str, float]:
        """For a step's metrics."""
        return {"vllm/logp_difference": self._updates.difference}

    def set_weights(self, model: LanguageModel) -> None:
        """`model` is the actor's. Every rank's requests end first, so that no answer has tokens of two policies."""
        on_all(self._ranks, lambda: bool(self._ahead and self._ahead.completions.result()))
        self._updates.update()

    def start(self, requests: Sequence[Request], sampling: Sampling, batch_size: int) -> None:
        """Sample in the background, with the weights that the server has. `generate` hands the answers out."""
        self._resumed = {}
        if self._asks:
            self._ahead = _Ahead(requests, in_background(lambda: self._sample(requests, sampling, batch_size, {})))

    def generate(self, requests: Sequence[Request], sampling: Sampling, batch_size: int) -> list[Completion]:
        """The log-probs are the server's, and of the weights that it had then."""
        ahead = self._ahead
        completions: list[Completion] = []

        def sample() -> None:
            if ahead and [each.seed for each in ahead.requests] == [each.seed for each in requests]:
                completions.extend(ahead.completions.result())
            elif self._asks:
                completions.extend(self._sample(requests, sampling, batch_size, self._resumed))

        on_all(self._ranks, sample)
        if self._ranks.parts == 1:
            return completions
        # A replica's ranks need the very same tokens, and each has environments of its own to take through them.
        records = _as_records(self._ranks.merge(_as_tensors(_records_of(requests, completions))))
        on_all(self._ranks, lambda: self._asks or bool(self._sample(requests, sampling, batch_size, records)))
        return [records[request.seed].completion(request) for request in requests]

    def save_state(self, folder: Path) -> None:
        """Waits for what is sampled ahead, as its weights will be gone on --resume. What has failed is left out."""
        records = self._resumed
        if ahead := self._ahead:
            wait([ahead.completions])
            records = {} if ahead.completions.exception() else _records_of(ahead.requests, ahead.completions.result())
        tensors = self._ranks.merge(_as_tensors(records))
        if tensors and self._ranks.is_main:
            save_file(tensors, folder / _AHEAD_FILE)

    def load_state(self, folder: Path) -> None:
        """A run that was not asynchronous has left nothing."""
        if (folder / _AHEAD_FILE).exists():
            self._resumed = _as_records(load_file(folder / _AHEAD_FILE))

    def close(self) -> None:
        """It needs no other rank."""
        self._server.close()
        self._updates.close()

    def _sample(
        self, requests: Sequence[Request], sampling: Sampling, batch_size: int, records: Records
    ) -> list[Completion]:
        completions = Sampler(self._server, self._updates.model, sampling, records).sample(requests, batch_size)
        self._updates.check_version()
        return completions


def connected(
    config: PPOConfig, source: ModelSource, longest: int, run_folder: Path, ranks: Ranks
) -> Callable[[TrainedModel[LanguageModel]], VLLMRollout]:
    """Every rank checks the server, before the actor is loaded. The result makes the rollout once it is."""
    found: list[Serving] = []
    ranks.each(lambda: found.append(connect(config, source, longest)))
    return partial(VLLMRollout, found[0], folder=run_folder / FOR_VLLM, probes=probe_ids(source.tokenizer, longest))


def _records_of(requests: Sequence[Request], completions: Sequence[Completion]) -> Records:
    return {request.seed: Record.of(request, each) for request, each in zip(requests, completions, strict=False)}


def _as_tensors(records: Records) -> dict[str, Tensor]:
    return {
        f"{','.join(map(str, seed))}/{name}": tensor
        for seed, record in records.items()
        for name, tensor in record._asdict().items()
    }


def _as_records(tensors: Mapping[str, Tensor]) -> Records:
    seeds = {name.partition("/")[0] for name in tensors}
    return {
        tuple(map(int, seed.split(","))): Record(*(tensors[f"{seed}/{name}"] for name in Record._fields))
        for seed in seeds
    }
