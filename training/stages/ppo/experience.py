"""Prompts in, scored answers out. Each rank works on its share, and all end up with every episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import PackedBatch, last_token, pack, predicting
from training.config.commands import PPOConfig
from training.engine.trained_model import TrainedModel
from training.models.wrappers import LanguageModel, ScalarModel
from training.rollout.decoder import rollout_for
from training.rollout.protocol import Request, Sampling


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
    reference: LanguageModel
    reward_model: ScalarModel
    stop_ids: list[int]  # the first is the one that the reward model was trained to read
    position_limit: float

    @torch.no_grad()
    def collect(self, prompts: Sequence[Tensor], step: int, with_values: bool = True) -> list[Episode]:
        ranks = self.actor.ranks
        own = range(ranks.rank, len(prompts), ranks.size)
        episodes = self._sample([Request(prompts[row], (self.config.seed, step, row)) for row in own])
        self._fill(episodes, "reference_log_probs", lambda batch: self._log_probs(self.reference, batch))
        self._fill(episodes, "score", self._scores)
        if with_values:
            with self.critic.whole() as critic:
                self._fill(episodes, "values", lambda batch: critic(pack_actions(batch)))
        names = [field.name for field in fields(Episode)]
        merged = ranks.merge(
            {
                f"{row}/{name}": getattr(episode, name)
                for row, episode in zip(own, episodes, strict=True)
                for name in names
            }
        )
        return [Episode(*(merged[f"{row}/{name}"] for name in names)) for row in range(len(prompts))]

    def _sample(self, requests: Sequence[Request]) -> list[Episode]:
        sampling = Sampling(self.config.max_answer_seq_len, self.stop_ids, self.config.temperature)
        unset = torch.empty(0)
        with self.actor.whole() as actor:
            completions = rollout_for(actor)(actor, requests, sampling, self.config.per_device_generation_batch_size)
            episodes = [
                Episode(request.prompt, completion.tokens, completion.log_probs, unset, unset, unset)
                for request, completion in zip(requests, completions, strict=True)
            ]
            # Only there do the decoder's log-probs match the trainer's closely enough for the ratio to start at 1.
            if not (actor.packed and actor.transformer.dtype == torch.float32):
                self._fill(episodes, "log_probs", lambda batch: self._log_probs(actor, batch))
        return episodes

    def _log_probs(self, model: LanguageModel, episodes: Sequence[Episode]) -> Tensor:
        return model(pack_actions(episodes), actions(episodes), self.config.temperature)[0]

    def _scores(self, episodes: Sequence[Episode]) -> Tensor:
        return self.reward_model(pack([[last_token(self._as_scored(episode))] for episode in episodes]))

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
