"""Prompts in, scored answers out. Each rank works on its share, and all end up with every episode."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import TokenRow, last_token
from training.config.commands import PPOConfig
from training.engine.trained_model import TrainedModel
from training.models.passes import passes_alone
from training.models.wrappers import LanguageModel, ScalarModel
from training.reporting.stopwatch import Stopwatch
from training.rollout.episodes import (
    Episode,
    as_episodes,
    as_tensors,
    at_actions,
    group_tokens,
    in_groups,
    joined,
    pack_groups,
)
from training.rollout.hybrid import HybridRollout
from training.rollout.protocol import Request, Rollout, Sampling
from training.rollout.scoring import Scorer

Groups = Sequence[Sequence[Episode]]


@dataclass
class ExperienceMaker:
    config: PPOConfig
    actor: TrainedModel[LanguageModel]
    critic: TrainedModel[ScalarModel] | None
    reference: Callable[[], AbstractContextManager[LanguageModel]]
    reward_model: Callable[[], AbstractContextManager[ScalarModel]] | None  # one that reads the actor's token ids
    scorer: Scorer
    rollout: Rollout
    stop_ids: list[int]  # the first is the one that the reward model was trained to read
    position_limit: float
    stopwatch: Stopwatch

    @property
    def reference_can_sample(self) -> bool:
        """Not where the rollout is fitted to the actor's own engine or shards."""
        is_sharded = self.config.actor_zero_stage == 3 or self.actor.ranks.tensor_size > 1
        return not (is_sharded or isinstance(self.rollout, HybridRollout))

    @torch.no_grad()
    def collect(
        self,
        rows: Sequence[Mapping[str, Any]],
        step: int,
        to_learn: bool = True,
        with_values: bool = False,
        by_reference: bool = False,
    ) -> list[Episode]:
        """The answers to one prompt follow each other. An evaluation has one for each."""
        ranks, size = self.actor.ranks, self.config.group_size if to_learn else 1
        own = [row * size + each for row in range(ranks.replica, len(rows), ranks.replicas) for each in range(size)]
        requests = [Request(rows[place // size]["prompt"], (self.config.seed, step, place)) for place in own]
        with self.stopwatch.timing("generating"):
            episodes = self._sample(requests, size, by_reference)
        with self.stopwatch.timing("scoring"):
            groups = in_groups(episodes, size)
            with self.reference() as reference:
                self._fill(groups, "reference_log_probs", reference, self._log_probs)
            if self.reward_model:
                with self.reward_model() as reward_model:
                    self._fill(groups, "score", reward_model, self._scores)
            self.scorer.score([rows[place // size] for place in own], episodes)
            if self.critic and with_values:
                with self.critic.weights.reading() as critic:
                    self._fill(groups, "values", critic, lambda model, batch: model(pack_groups(batch, at_actions)))
        return as_episodes(ranks.merge(as_tensors(dict(zip(own, episodes, strict=True)))), len(rows) * size)

    def _sample(self, requests: Sequence[Request], size: int, by_reference: bool) -> list[Episode]:
        config = self.config
        sampling = Sampling(config.answer_limit, self.stop_ids, config.temperature)
        with self.reference() if by_reference else self.actor.weights.reading() as actor:
            slots = config.per_device_generation_batch_size * config.group_size
            completions = self.rollout(actor, requests, sampling, slots)
            # Only there do the decoder's log-probs match the trainer's closely enough for the ratio to start at 1.
            trusted = actor.packed and actor.transformer.dtype == torch.float32
            episodes = [
                Episode(request.prompt, tokens, log_probs if trusted and log_probs is not None else torch.empty(0))
                for request, (tokens, log_probs) in zip(requests, completions, strict=True)
            ]
            lacking = [group for group in in_groups(episodes, size) if not len(group[0].log_probs)]
            self._fill(lacking, "log_probs", actor, self._log_probs)
        return episodes

    def _log_probs(self, model: LanguageModel, groups: Groups) -> Tensor:
        return model(pack_groups(groups, at_actions), joined(groups, "answer"), self.config.temperature)[0]

    def _scores(self, model: ScalarModel, groups: Groups) -> Tensor:
        return model(pack_groups(groups, self._as_scored))

    def _as_scored(self, episode: Episode) -> TokenRow:
        """The sequence as stage 2 would have encoded it: ending in the stop token, even if the answer was cut off."""
        text = episode.answer[:-1] if int(episode.answer[-1]) in self.stop_ids else episode.answer
        ids = torch.cat([episode.prompt, text])
        kept = ids[: int(min(len(ids), self.position_limit - 1))]
        return last_token(torch.cat([kept, torch.tensor(self.stop_ids[:1])]))

    def _fill(self, groups: Groups, name: str, model: Any, compute: Callable[[Any, Groups], Tensor]) -> None:
        """Set one field of every episode, in passes like those of training."""
        for batch in passes_alone(groups, group_tokens, self.config.per_device_training_batch_size, model):
            episodes, results = [episode for group in batch for episode in group], compute(model, batch).cpu()
            parts = results if name == "score" else results.split([len(episode.answer) for episode in episodes])
            for episode, part in zip(episodes, parts, strict=True):
                setattr(episode, name, part)
