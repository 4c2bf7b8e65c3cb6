"""A model under evaluation: it gets prompts in its own format, answers them, and rates another's answers."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from data_utils.batching import pack, predicting
from training.config.evaluation import EvalConfig
from training.environments.environment import Environment
from training.environments.session import Sessions
from training.errors import UserError
from training.evaluation.judge import hardware
from training.evaluation.rows import Row
from training.models.loading import ModelSource
from training.models.passes import passes_alone
from training.models.saving import stop_ids
from training.rewards.sample import Sample
from training.rollout.decoder import Decoder
from training.rollout.protocol import NOT_FINITE, Sampling
from training.rollout.requests import group_requests, sample_of

logger = logging.getLogger(__name__)


class Drawn(NamedTuple):
    sample: Sample
    log_prob: float  # of the whole answer, as it was sampled


class Policy:
    """It has weights only within `loaded`, so that two need no more memory than one."""

    def __init__(
        self,
        name: str,
        flag: str,
        config: EvalConfig,
        environment: Environment | None,
        template: str | dict[str, str] | None = None,
    ) -> None:
        self.source = ModelSource(name, flag, config.allow_pickle, config.load_in_4bit)
        self._config = config
        self._environment = environment
        if self.source.score_count:
            raise UserError(f"{name} is a reward model. Give {flag} a causal language model.")
        if template:
            self.source.tokenizer.chat_template = template
        self.chat_format = self.source.chat_format(config, environment.tools if environment else ())

    def take(self, prompts: Sequence[list[int]], prompt_limit: int, answer_limit: int) -> None:
        """Sets the prompts to answer, and refuses them if an answer would not fit after the longest."""
        self._answer_limit = answer_limit
        self._prompts = [torch.tensor(ids) for ids in prompts]
        self._longest = max(map(len, prompts)) + answer_limit
        self.source.check_length(self._longest, "--max_answer_seq_len or --max_prompt_seq_len")
        limit = min(prompt_limit, self.source.context - answer_limit - 1)  # `reset` may add to a prompt
        self._sessions = Sessions(self._environment, self.chat_format, limit) if self._environment else None
        if self._sessions:
            self._longest = max(self._longest, limit + answer_limit)

    @contextmanager
    def loaded(self) -> Iterator[None]:
        self._model = self.source.language_model(*hardware(self._config), self._longest)
        try:
            yield
        finally:
            del self._model
            gc.collect()

    def answers_like(self, other: "Policy") -> bool:
        """Whether the two have the same weights and prompts."""
        return (
            self.source.fingerprint() == other.source.fingerprint()
            and self.chat_format.fingerprint == other.chat_format.fingerprint
            and all(map(torch.equal, self._prompts, other._prompts))
        )

    def answer(self, rows: Sequence[Row], part: slice = slice(None), draws: Sequence[int] = (0,)) -> list[Drawn]:
        """By row, then by sample, then by draw. All models get the same random numbers, so that one ties with itself.

        Draw 0 is a model's plain answer, and the others are candidates for --best_of.
        """
        config = self._config
        asked = []
        for at in range(len(rows))[part]:
            row = rows[at].sample()._asdict() | {"prompt": self._prompts[at]}
            # A prompt's first answer is the same however many follow it.
            first = [(config.seed, at + each * len(rows)) for each in range(config.samples_per_prompt)]
            seeds = [(*seed, draw) if draw else seed for seed in first for draw in draws]
            asked += [(row, request) for request in group_requests(row, seeds, self._sessions)]
        requests = [request for _, request in asked]
        logger.info("  sampling %d answers from %s", len(requests), self.source.name)
        sampling = Sampling(
            self._answer_limit, stop_ids(self._model, self.chat_format), config.temperature, top_p=config.top_p
        )
        try:
            completions = Decoder(self._model).generate(requests, sampling, config.per_device_eval_batch_size)
        except UserError as error:
            if str(error) != NOT_FINITE:
                raise
            raise UserError(f"The outputs of {self.source.name} are not finite. Try --dtype fp32.") from None
        drawn = []
        for (row, request), (tokens, log_probs, *_) in zip(asked, completions, strict=True):
            assert log_probs is not None
            sample = sample_of(row, request, tokens.tolist(), self.chat_format, sampling.stop_ids)
            drawn.append(Drawn(sample, float(log_probs.sum())))
        return drawn

    @torch.no_grad()
    def log_probs(self, answers: Sequence[Sample]) -> list[float]:
        """Of each whole answer after this model's form of its prompt, at the sampling temperature."""
        prompts = [prompt for prompt in self._prompts for _ in range(self._config.samples_per_prompt)]
        ids = [torch.tensor(each.completion_ids) for each in answers]
        rows = [
            predicting(torch.cat([prompt, answer]), len(prompt) + torch.arange(len(answer)))
            for prompt, answer in zip(prompts, ids, strict=True)
        ]
        sums = torch.empty(len(rows))
        size = self._config.per_device_eval_batch_size
        for taken in passes_alone(range(len(rows)), lambda at: len(rows[at].ids), size, self._model):
            batch = pack([[rows[at]] for at in taken])
            per_token = self._model(batch, torch.cat([ids[at] for at in taken]), self._config.temperature).log_probs
            sums[taken] = torch.stack([part.sum() for part in per_token.cpu().split([len(ids[at]) for at in taken])])
        return sums.tolist()
