"""A model under evaluation: it gets prompts in its own format, answers them, and rates another's answers."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from data_utils.batching import pack, predicting
from training.config.evaluation import EvalConfig
from training.environments.environment import Environment
from training.environments.session import Sessions
from training.errors import UserError
from training.evaluation.judge import hardware
from training.evaluation.rows import Row
from training.models.loading import ModelSource
from training.models.saving import stop_ids
from training.rewards.sample import Sample
from training.rollout.decoder import Decoder
from training.rollout.protocol import NOT_FINITE, Sampling
from training.rollout.requests import group_requests, sample_of

logger = logging.getLogger(__name__)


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

    def answer(self, rows: Sequence[Row], part: slice = slice(None)) -> list[Sample]:
        """The samples of each row in turn. All models get the same random draws, so that one ties with itself."""
        config = self._config
        asked = []
        for at in range(len(rows))[part]:
            row = rows[at].sample()._asdict() | {"prompt": self._prompts[at]}
            # A prompt's first answer is the same however many follow it.
            seeds = [(config.seed, at + each * len(rows)) for each in range(config.samples_per_prompt)]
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
        return [
            sample_of(row, request, completion.tokens.tolist(), self.chat_format, sampling.stop_ids)
            for (row, request), completion in zip(asked, completions, strict=True)
        ]

    @torch.no_grad()
    def log_probs(self, answers: Sequence[Sample]) -> list[float]:
        """Of each whole answer after this model's form of its prompt, at the sampling temperature."""
        size = self._config.per_device_eval_batch_size
        prompts = [prompt for prompt in self._prompts for _ in range(self._config.samples_per_prompt)]
        sums = list[float]()
        for start in range(0, len(answers), size):
            batch = [torch.tensor(each.completion_ids) for each in answers[start : start + size]]
            rows = [
                [predicting(torch.cat([prompt, answer]), len(prompt) + torch.arange(len(answer)))]
                for prompt, answer in zip(prompts[start : start + size], batch, strict=True)
            ]
            per_token = self._model(pack(rows), torch.cat(batch), self._config.temperature).log_probs
            sums += [float(part.sum()) for part in per_token.cpu().split([len(answer) for answer in batch])]
        return sums
