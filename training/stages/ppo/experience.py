"""Prompts in, scored answers out. Each rank works on its share, and all end up with every episode."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import PackedBatch, last_token, pack, predicting
from training.config.commands import PPOConfig
from training.engine.trained_model import TrainedModel
from training.models.wrappers import LanguageModel, ScalarModel
from training.rollout.protocol import Request, Rollout, Sampling


@dataclass
class Episode:
    """A prompt and one sampled answer. Per-token tensors have an entry for each sampled token and no more."""

    prompt: Tensor
    answer: Tensor
    log_probs: Tensor
    reference_log_probs: Tensor
    values: Tensor
    score: Tensor  # one number, centred as the reward model was saved

    @property
    def kl(self) -> float:
        return float((self.log_probs - self.reference_log_probs).sum())


def as_tensors(episodes: dict[int, Episode]) -> dict[str, Tensor]:
    return {f"{row}/{name}": tensor for row, episode in episodes.items() for name, tensor in vars(episode).items()}


def as_episodes(tensors: dict[str, Tensor], count: int) -> list[Episode]:
    return [Episode(*(tensors[f"{row}/{field.name}"] for field in fields(Episode))) for row in range(count)]


def pack_actions(episodes: Sequence[Episode]) -> PackedBatch:
    """A batch whose wanted positions are those at which the answers' tokens were chosen."""
    sequences = [(torch.cat([episode.prompt, episode.answer]), len(episode.prompt)) for episode in episodes]
    return pack([[predicting(ids, torch.arange(start, len(ids)))] for ids, start in sequences])


def actions(episodes: Sequence[Episode]) -> Tensor:
    return torch.cat([episode.answer for episode in episodes])


@dataclass
class ExperienceMaker:
    config: PPOConfig
    actor: TrainedModel[LanguageModel]
    critic: TrainedModel[ScalarModel]
    reference: Callable[[], AbstractContextManager[LanguageModel]]
    reward_model: Callable[[], AbstractContextManager[ScalarModel]]
    rollout: Rollout
    stop_ids: list[int]  # the first is the one that the reward model was trained to read
    position_limit: float

    @torch.no_grad()
    def collect(self, prompts: Sequence[Tensor], step: int, with_values: bool = True) -> list[Episode]:
        ranks = self.actor.ranks
        own = range(ranks.replica, len(prompts), ranks.replicas)
        episodes = self._sample([Request(prompts[row], (self.config.seed, step, row)) for row in own])
        with self.reference() as reference:
            self._fill(episodes, "reference_log_probs", lambda batch: self._log_probs(reference, batch))
        with self.reward_model() as reward_model:
            self._fill(episodes, "score", lambda batch: self._scores(reward_model, batch))
        if with_values:
            with self.critic.weights.reading() as critic:
                self._fill(episodes, "values", lambda batch: critic(pack_actions(batch)))
        return as_episodes(ranks.merge(as_tensors(dict(zip(own, episodes, strict=True)))), len(prompts))

    def _sample(self, requests: Sequence[Request]) -> list[Episode]:
        sampling = Sampling(self.config.max_answer_seq_len, self.stop_ids, self.config.temperature)
        unset = torch.empty(0)
        with self.actor.weights.reading() as actor:
            completions = self.rollout(actor, requests, sampling, self.config.per_device_generation_batch_size)
            # Only there do the decoder's log-probs match the trainer's closely enough for the ratio to start at 1.
            trusted = actor.packed and actor.transformer.dtype == torch.float32
            episodes = [
                Episode(request.prompt, tokens, log_probs if trusted and log_probs is not None else unset, *[unset] * 3)
                for request, (tokens, log_probs) in zip(requests, completions, strict=True)
            ]
            lacking = [episode for episode in episodes if episode.log_probs is unset]
            self._fill(lacking, "log_probs", lambda batch: self._log_probs(actor, batch))
        return episodes

    def _log_probs(self, model: LanguageModel, episodes: Sequence[Episode]) -> Tensor:
        return model(pack_actions(episodes), actions(episodes), self.config.temperature)[0]

    def _scores(self, model: ScalarModel, episodes: Sequence[Episode]) -> Tensor:
        return model(pack([[last_token(self._as_scored(episode))] for episode in episodes]))

    def _as_scored(self, episode: Episode) -> Tensor:
        """The sequence as stage 2 would have encoded it: ending in the stop token, even if the answer was cut off."""
        text = episode.answer[:-1] if int(episode.answer[-1]) in self.stop_ids else episode.answer
        ids = torch.cat([episode.prompt, text])
        return torch.cat([ids[: int(min(len(ids), self.position_limit - 1))], torch.tensor(self.stop_ids[:1])])

    def _fill(self, episodes: Sequence[Episode], name: str, compute: Callable[[Sequence[Episode]], Any]) -> None:
        """Set one field of every episode, in batches of similar length."""
        ordered = sorted(episodes, key=lambda episode: len(episode.prompt) + len(episode.answer), reverse=True)
        size = self.config.per_device_training_batch_size
        for start in range(0, len(ordered), size):
            batch = ordered[start : start + size]
            results = compute(batch).cpu()
            parts = results if name == "score" else results.split([len(episode.answer) for episode in batch])
            for episode, part in zip(batch, parts, strict=True):
                setattr(episode, name, part)
