"""Prompts in, scored episodes out. Each rank works on its share, and all end up with every episode."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from data_utils.batching import TokenRow, last_token, pack
from training.algorithms.nucleus import NucleusFinder
from training.config.commands import PPOConfig
from training.engine.trained_model import TrainedModel
from training.environments.session import Sessions
from training.models.passes import passes_alone
from training.models.wrappers import LanguageModel, ScalarModel, WrappedModel
from training.reporting.stopwatch import Stopwatch
from training.rewards.scorer import Prompts, ScoredAnswer, Scorer, as_rewards, as_tensor
from training.rollout.episodes import (
    Episode,
    EpisodeBatch,
    Group,
    PerToken,
    as_episodes,
    as_tensors,
    group_tokens,
    in_groups,
)
from training.rollout.hybrid import HybridRollout
from training.rollout.protocol import Completion, Request, Rollout, Sampling
from training.rollout.requests import group_requests, sample_of
from training.rollout.vllm.rollout import VLLMRollout

ROLLOUT_DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8}


@dataclass
class ExperienceMaker:
    config: PPOConfig
    actor: TrainedModel[LanguageModel]
    reference: Callable[[], AbstractContextManager[LanguageModel]] | None
    reward_model: Callable[[], AbstractContextManager[ScalarModel]] | None  # one that reads the actor's token ids
    scorer: Scorer
    rollout: Rollout
    stop_ids: list[int]  # the first is the one that the reward model was trained to read
    position_limit: float
    stopwatch: Stopwatch
    sessions: Sessions | None = None  # with an environment

    def __post_init__(self) -> None:
        self.server = self.rollout if isinstance(self.rollout, VLLMRollout) else None
        self._ahead: dict[int, dict[int, Request]] = {}  # those that the server has begun, by step

    @property
    def reference_can_sample(self) -> bool:
        """Not where the rollout is fitted to the actor's own engine or shards."""
        is_sharded = self.config.actor_zero_stage == 3 or self.actor.ranks.tensor_size > 1
        return self.reference is not None and not (is_sharded or isinstance(self.rollout, HybridRollout | VLLMRollout))

    @property
    def passes_must_match(self) -> bool:
        """In half precision a number depends on the shape of its pass, by as much as a small update changes it."""
        return self.actor.model.transformer.dtype != torch.float32

    @property
    def rollout_dtype(self) -> torch.dtype | None:
        """None if it is the actor's own."""
        dtype = ROLLOUT_DTYPES.get(self.config.rollout_dtype)
        return None if dtype == self.actor.model.transformer.dtype else dtype

    @property
    def _slots(self) -> int:
        return self.config.per_device_generation_batch_size * self.config.group_size

    def requests(self, rows: Prompts, step: int, size: int, first: int = 0) -> dict[int, Request]:
        """This replica's share of `size` episodes to each row, by place. The step has had `first` episodes before."""
        ranks = self.actor.ranks
        own: dict[int, Request] = {}
        for row in range(ranks.replica, len(rows), ranks.replicas):
            places = range(row * size, (row + 1) * size)
            seeds = [(self.config.seed, step, first + place) for place in places]
            own |= zip(places, group_requests(rows[row], seeds, self.sessions), strict=True)
        return own

    @torch.no_grad()
    def collect(
        self, rows: Prompts, step: int, to_learn: bool = True, by_reference: bool = False, first: int = 0
    ) -> list[Episode]:
        """The episodes of one prompt follow each other. An evaluation has one for each, by the unrounded weights.

        Episodes to learn from may have no log-probs yet: only the learner knows their passes, and which it keeps.
        """
        ranks = self.actor.ranks
        size = self.config.group_size if to_learn else 1
        with self.stopwatch.timing("generating"):
            own = self._ahead.pop(step, None) or self.requests(rows, step, size, first)
            episodes = self._sample(list(own.values()), size, to_learn, by_reference)
        with self.stopwatch.timing("scoring"):
            groups = in_groups(episodes, size)
            if self.reference and self._needs_log_probs(to_learn):
                with self.reference() as reference:
                    self._set_log_probs(groups, "reference_log_probs", reference)
            self._set_scores(groups, [rows[place // size] for place in own], list(own.values()))
        return as_episodes(ranks.merge(as_tensors(dict(zip(own, episodes, strict=True)))), len(rows) * size)

    def sample_ahead(self, rows: Prompts, step: int) -> None:
        """Have the server begin on the first `collect` of `step`, with the weights of the last one."""
        assert self.server
        self._ahead[step] = own = self.requests(rows, step, self.config.group_size)
        self.server.start(list(own.values()), self._sampling(to_learn=True), self._slots)

    def close(self) -> None:
        """Ends whatever is under way."""
        if self.server:
            self.server.close()

    def scored_answers(self, episodes: Sequence[Episode]) -> list[ScoredAnswer]:
        """What a reward needs of them, as plain values."""
        return [
            ScoredAnswer(
                each.answer.tolist(),
                self.has_stopped(each),
                as_rewards(each.parts),
                as_rewards(each.score)[0],
                _text(each.transcript),
            )
            for each in episodes
        ]

    def has_stopped(self, episode: Episode) -> bool:
        """Whether it ended by itself, before the limit."""
        return int(episode.answer[-1]) in self.stop_ids

    def _needs_log_probs(self, to_learn: bool) -> bool:
        """For the KL, where the learner will not take them itself."""
        is_left_to_learner = to_learn and (self.passes_must_match or self.config.dynamic_sampling != "none")
        return self.reference is not None and not is_left_to_learner

    def _sampling(self, to_learn: bool) -> Sampling:
        config = self.config
        dtype = self.rollout_dtype if to_learn else None
        return Sampling(config.answer_limit, self.stop_ids, config.temperature, dtype, config.top_p)

    def _sample(self, requests: Sequence[Request], size: int, to_learn: bool, by_reference: bool) -> list[Episode]:
        sampling = self._sampling(to_learn)

        def generate(model: LanguageModel) -> list[Completion]:
            self.rollout.set_weights(model)
            return self.rollout.generate(requests, sampling, self._slots)

        served = generate(self.actor.model) if self.server else None  # with no weights gathered meanwhile
        with self.reference() if by_reference and self.reference else self.actor.weights.reading() as actor:
            completions = generate(actor) if served is None else served
            # Only there do the decoder's log-probs match the trainer's closely enough for the ratio to start at 1.
            trusted = actor.decodes_packed and not (self.passes_must_match or sampling.dtype or self.server)
            episodes = [_episode(*both, trusted) for both in zip(requests, completions, strict=True)]
            for episode in episodes:
                episode.is_truncated = torch.tensor(not self.has_stopped(episode))
            if sampling.top_p < 1:
                self._set_nuclei(in_groups(episodes, size), actor)
            lacking = [group for group in in_groups(episodes, size) if not all(len(each.log_probs) for each in group)]
            if self._needs_log_probs(to_learn):
                self._set_log_probs(lacking, "log_probs", actor)
        return episodes

    def _set_nuclei(self, groups: Sequence[Group], model: LanguageModel) -> None:
        """Where the generator has reported none."""
        lacking = [group for group in groups if not all(len(each.nuclei) for each in group)]
        for batch in map(EpisodeBatch, self._passes(lacking, model)):
            finder = NucleusFinder(self.config.top_p, self.config.temperature)
            model(batch.packed(), batch.actions(), self.config.temperature, support=finder)
            batch.store_nuclei(finder.found)

    def _set_log_probs(self, groups: Sequence[Group], name: PerToken, model: LanguageModel) -> None:
        """The reference gets the actor's passes, so that equal weights give equal numbers."""
        for batch in map(EpisodeBatch, self._passes(groups, self.actor.model if self.passes_must_match else model)):
            log_probs = model(
                batch.packed(), batch.actions(), self.config.temperature, support=batch.support()
            ).log_probs
            batch.store(name, batch.spread(log_probs.cpu()))

    def _set_scores(self, groups: Sequence[Group], rows: Prompts, requests: Sequence[Request]) -> None:
        """`rows` has each episode's prompt."""
        episodes = [episode for group in groups for episode in group]
        if self.reward_model:
            with self.reward_model() as model:
                for batch in self._passes(groups, model):
                    scores = model(pack([[self._as_scored(each) for each in group] for group in batch])).cpu()
                    for episode, score in zip((each for group in batch for each in group), scores, strict=True):
                        episode.score = score
        samples = [
            sample_of(row, request, episode.answer.tolist(), self.scorer.chat_format, self.stop_ids)
            for row, request, episode in zip(rows, requests, episodes, strict=True)
        ]
        for sample, episode in zip(samples, episodes, strict=True):
            if sample.transcript:
                episode.transcript = _stored(sample.transcript.as_json())
        parts = self.scorer.score(samples, [float(each.score) for each in episodes] if self.reward_model else [])
        for at, total in enumerate(self.scorer.mixture.totals(parts)):
            episodes[at].score = as_tensor([total])[0]
            episodes[at].parts = as_tensor([part[at] for part in parts.values()])

    def _as_scored(self, episode: Episode) -> TokenRow:
        """The sequence as stage 2 would have encoded it: ending in the stop token, even if the answer was cut off."""
        ids = torch.cat([episode.prompt, episode.answer[:-1] if self.has_stopped(episode) else episode.answer])
        kept = ids[: int(min(len(ids), self.position_limit - 1))]
        last = int(episode.answer[-1])
        stop = last if last in self.scorer.chat_format.stop_ids else self.stop_ids[0]  # a tool call may have its own
        return last_token(torch.cat([kept, torch.tensor([stop])]))

    def _passes(self, groups: Sequence[Group], model: WrappedModel) -> list[list[Group]]:
        return passes_alone(groups, group_tokens, self.config.per_device_training_batch_size, model)


def _stored(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _text(stored: torch.Tensor) -> str:
    return stored.numpy().tobytes().decode()


def _episode(request: Request, completion: Completion, trusted: bool) -> Episode:
    mask = torch.empty(0) if completion.action_mask is None else completion.action_mask
    log_probs = torch.empty(0) if completion.log_probs is None else completion.log_probs
    nuclei = torch.empty(0) if completion.nuclei is None else completion.nuclei
    if trusted:
        return Episode(request.prompt, completion.tokens, mask, log_probs, nuclei=nuclei)
    return Episode(request.prompt, completion.tokens, mask, sampling_log_probs=log_probs, nuclei=nuclei)
