"""A reward model that reads text with its own tokenizer: any of Transformers' sequence classifiers."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from data_utils.errors import listed
from training.errors import RewardError, UserError
from training.models.fast.linear import use_faster_library
from training.models.fp32_outputs import score_in_fp32
from training.models.loading import ModelSource
from training.rewards.dialogue_input import DialogueInput
from training.rewards.sample import Sample

logger = logging.getLogger(__name__)

_NO_LIMIT = 10**6  # a tokenizer without a limit names a huge one


class TextRewardModel:
    """Constructing one loads no weights."""

    def __init__(
        self,
        source: ModelSource,
        label: str | None = None,
        answer_only: bool = False,
        label_flag: str = "--reward_label",
    ) -> None:
        source.check_classifier()
        self.source = source
        self._answer_only = answer_only
        self._label = _label_index(source, label, label_flag)
        self._tokenizer = copy.deepcopy(source.tokenizer)
        self._tokenizer.truncation_side = "right" if answer_only else "left"  # the answer is what is judged
        self._tokenizer.padding_side = "right"
        self._dialogue = DialogueInput(source) if source.knows_dialogues and not answer_only else None
        self._limit = int(
            min(source.position_limit - _unused_positions(source), source.tokenizer.model_max_length, _NO_LIMIT)
        )
        self.cut = 0  # samples that were longer than that

    def load(self, dtype: torch.dtype, device: torch.device, batch_size: int, offload: bool = False) -> None:
        """With `offload` it waits in host memory between calls."""
        self._device = device
        self._home = torch.device("cpu") if offload else device
        self._model = self.source.load_classifier(dtype).to(self._home)
        score_in_fp32(self._model)
        use_faster_library(self._model)
        # A decoder finds its last token by the config's pad token.
        pad = self._tokenizer.pad_token_id
        can_pad = pad is not None and pad == self._model.config.get_text_config().pad_token_id
        self._batch_size = batch_size if can_pad else 1

    def release(self) -> None:
        """Frees the weights until the next `load`."""
        del self._model

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        scores = self._scores(samples)
        for sample, is_finite in zip(samples, scores.isfinite(), strict=True):
            if not is_finite:
                raise RewardError(f"The reward model {self.source.name} gives no finite score to {sample}.")
        return scores.tolist()

    def _scores(self, samples: Sequence[Sample]) -> Tensor:
        encoded = [self._encode(sample) for sample in samples]
        order = sorted(range(len(samples)), key=lambda row: len(encoded[row]["input_ids"]))
        scores = torch.empty(len(samples))
        self._model.to(self._device)
        try:
            for start in range(0, len(order), self._batch_size):
                rows = order[start : start + self._batch_size]
                batch = self._tokenizer.pad([encoded[row] for row in rows], padding=len(rows) > 1, return_tensors="pt")
                scores[rows] = self._score(self._model(**batch.to(self._device)).logits.float()).cpu()
        finally:
            self._model.to(self._home)
        return scores

    def _score(self, logits: Tensor) -> Tensor:
        """Among several labels, the log-odds of the good one: a probability would flatten out near 0 and 1."""
        own = logits[:, self._label]
        if logits.shape[1] == 1 or self._model.config.problem_type in ("multi_label_classification", "regression"):
            return own - self.source.score_offset
        return own - logits.index_fill(1, torch.tensor([self._label], device=logits.device), -torch.inf).logsumexp(1)

    def _encode(self, sample: Sample) -> dict[str, Any]:
        sample = sample.observed
        if self._dialogue:
            ids = self._dialogue(sample)
            self._fits(sum(map(len, ids)))
            return {"input_ids": ids.within(self._limit)}

        def encode(*texts: str, **options: Any) -> dict[str, Any]:
            # As a batch of one, because an empty second text is otherwise taken for none.
            batch = self._tokenizer(*([text] for text in texts), split_special_tokens=True, **options)
            return {name: rows[0] for name, rows in batch.items()}

        texts = [sample.completion] if self._answer_only else [sample.prompt, sample.completion]
        encoded = encode(*texts, verbose=False)
        if not encoded["input_ids"]:  # an empty answer alone
            return encode(" ")
        if self._fits(len(encoded["input_ids"])):
            return encoded
        if not self._answer_only:  # or the tokenizer would cut the answer at its start too
            room = self._limit - self._tokenizer.num_special_tokens_to_add(pair=True)
            prompt, answer = (
                encode(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
                for text in texts
            )
            if len(answer) > (kept := max(room - len(prompt), room // 2)):
                texts[1] = texts[1][: answer[kept][0]]
        return encode(*texts, truncation=True, max_length=self._limit)

    def _fits(self, length: int) -> bool:
        if length > self._limit:
            if not self.cut:
                logger.warning("%s reads only %d tokens, so longer samples are cut.", self.source.name, self._limit)
            self.cut += 1
        return length <= self._limit


def _unused_positions(source: ModelSource) -> int:
    """RoBERTa and its kin count positions from after the pad token's id."""
    embeddings = getattr(source.outline(True).base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def _label_index(source: ModelSource, label: str | None, flag: str) -> int:
    names = dict(source.config.id2label) if source.score_count > 1 else {0: source.config.id2label[0]}
    if label is None and len(names) == 1:
        return 0
    for matches in (lambda index: names[index] == label, lambda index: names[index].lower() == str(label).lower()):
        if label is not None and (found := list(filter(matches, names))):
            return found[0]
    if label in [str(index) for index in names]:
        return int(str(label))
    raise UserError(
        f"{source.name} has the labels {listed(names.values())}"
        + (f". Name the good one with {flag}." if label is None else f", and none is {flag} {label}.")
    )
