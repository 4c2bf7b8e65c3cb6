"""A model under evaluation: it gets prompts in its own format, answers them, and rates another's answers."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from data_utils.batching import pack, predicting
from data_utils.examples.conversation import Example
from data_utils.tokenization.truncation import PromptTokenizer, TokenizedRows
from training.config.evaluation import EvalConfig
from training.errors import UserError
from training.evaluation.judge import hardware
from training.models.loading import ModelSource
from training.models.saving import stop_ids
from training.rollout.decoder import Decoder
from training.rollout.protocol import NOT_FINITE, Request, Sampling

logger = logging.getLogger(__name__)


class Policy:
    """It has weights only within `loaded`, so that two need no more memory than one."""

    def __init__(self, name: str, flag: str, config: EvalConfig) -> None:
        self.source = ModelSource(name, flag, config.allow_pickle)
        self._config = config
        if self.source.score_count:
            raise UserError(f"{name} is a reward model. Give {flag} a causal language model.")
        self.chat_format = self.source.chat_format(config.prompt_format)
        self.prompts: list[Tensor] = []

    def tokenize(self, examples: Sequence[Example], prompt_limit: int) -> TokenizedRows:
        """The prompts in this model's format, truncated as in PPO."""
        return PromptTokenizer(self.chat_format, prompt_limit)(examples)

    def longest_answer(self, examples: Sequence[Example]) -> int:
        """In this model's tokens, of the answers that the data holds."""
        return max(PromptTokenizer(self.chat_format, 1).answer_lengths(examples), default=0)

    def take(self, prompts: Sequence[list[int]], answer_limit: int) -> None:
        """Sets the prompts to answer, and refuses them if an answer would not fit after the longest."""
        self._answer_limit = answer_limit
        self.prompts = [torch.tensor(ids) for ids in prompts]
        self._longest = max(map(len, prompts)) + answer_limit
        self.source.check_length(self._longest, "--max_answer_seq_len or --max_prompt_seq_len")

    def shares_vocabulary_with(self, other: "Policy") -> bool:
        """Only then can one model rate the other's tokens."""
        ours, theirs = (
            (each.source.tokenizer.get_vocab(), each.source.config.get_text_config().vocab_size)
            for each in (self, other)
        )
        return ours == theirs

    @contextmanager
    def loaded(self) -> Iterator[None]:
        self._model = self.source.language_model(*hardware(self._config), self._longest)
        self.stop_ids = stop_ids(self._model, self.chat_format)
        try:
            yield
        finally:
            del self._model
            gc.collect()

    def answer(self) -> list[Tensor]:
        """Each answer's ids, [tokens]. Both models get the same random draws, so that a model ties with itself."""
        config = self._config
        logger.info("  sampling %d answers from %s", len(self.prompts), self.source.name)
        requests = [Request(prompt, (config.seed, row)) for row, prompt in enumerate(self.prompts)]
        sampling = Sampling(self._answer_limit, self.stop_ids, config.temperature)
        try:
            completions = Decoder(self._model).generate(requests, sampling, config.per_device_eval_batch_size)
        except UserError as error:
            if str(error) != NOT_FINITE:
                raise
            raise UserError(f"The outputs of {self.source.name} are not finite. Try --dtype fp32.") from None
        return [completion.tokens for completion in completions]

    @torch.no_grad()
    def log_probs(self, answers: Sequence[Tensor]) -> list[float]:
        """Of each whole answer after this model's form of its prompt, at the sampling temperature."""
        size = self._config.per_device_eval_batch_size
        sums = list[float]()
        for start in range(0, len(answers), size):
            batch = answers[start : start + size]
            rows = [
                [predicting(torch.cat([prompt, answer]), len(prompt) + torch.arange(len(answer)))]
                for prompt, answer in zip(self.prompts[start:], batch, strict=False)
            ]
            per_token = self._model(pack(rows), torch.cat(list(batch)), self._config.temperature).log_probs
            sums += [float(part.sum()) for part in per_token.cpu().split([len(answer) for answer in batch])]
        return sums
