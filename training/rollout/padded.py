"""Generation for models that failed the self-check: their own `generate` and cache, with our sampler."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from data_utils.collators import pad_rows
from training.models.wrappers import LanguageModel
from training.rollout.protocol import Completion, Request, Sampling
from training.rollout.sampler import Answer, extend


class _ForceSampledTokens(LogitsProcessor):
    """Leaves greedy search one choice per row: the token that our sampler drew."""

    def __init__(self, answers: Sequence[Answer], temperature: float) -> None:
        self._answers, self._temperature = answers, temperature

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.zeros_like(scores)
        if live := [row for row, answer in enumerate(self._answers) if not answer.finished]:
            forced[live, extend([self._answers[row] for row in live], scores[live], self._temperature)] = 1
        return forced


@torch.no_grad()
def decode_padded(
    model: LanguageModel, requests: Sequence[Request], sampling: Sampling, batch_size: int
) -> list[Completion]:
    answers = [Answer(request, sampling) for request in requests]
    by_length = sorted(answers, key=lambda answer: len(answer.prompt))
    batch_size = batch_size if model.masks_left_padding else 1
    stops = list(sampling.stop_ids)
    config = GenerationConfig(
        max_new_tokens=sampling.max_new_tokens, do_sample=False, eos_token_id=stops or None, pad_token_id=0
    )
    with model.generating_with(config):
        for start in range(0, len(by_length), batch_size):
            batch = by_length[start : start + batch_size]
            input_ids, mask = pad_rows([answer.prompt for answer in batch], fill=0, left=True)
            model.transformer.generate(
                input_ids=input_ids.to(model.device),
                attention_mask=mask.to(model.device),
                logits_processor=LogitsProcessorList([_ForceSampledTokens(batch, sampling.temperature)]),
            )
    return [answer.completion() for answer in answers]
