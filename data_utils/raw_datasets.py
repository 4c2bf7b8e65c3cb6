"""The loader interface that users implement."""

import re
from collections.abc import Iterable
from typing import Any

from data_utils.errors import DataError
from data_utils.readers.files import EVAL_SPLITS


class PromptRawDataset:
    """A source of prompts with chosen and rejected answers.

    A subclass sets `raw_datasets` to a mapping with a "train" split (and perhaps a "validation" or "test" one),
    and overrides the getters whose columns differ. A getter returns None for what a row lacks.
    """

    raw_datasets: Any = None

    def __init__(self, output_path: str = "", seed: int = 0, local_rank: int = -1, dataset_name: str = "") -> None:
        self.output_path = output_path
        self.seed = seed
        self.local_rank = local_rank
        self.dataset_name = dataset_name or type(self).__name__
        self.dataset_name_clean = re.sub(r"\W", "_", self.dataset_name)

    def get_train_data(self) -> Iterable[Any]:
        if not hasattr(self.raw_datasets, "keys") or "train" not in self.raw_datasets:
            raise DataError(f'{type(self).__name__} has no rows: set raw_datasets["train"] or define get_train_data.')
        return self.raw_datasets["train"]

    def get_eval_data(self) -> Iterable[Any] | None:
        """The source's own held-out rows. With None, a share of the training prompts is held out."""
        splits = self.raw_datasets if hasattr(self.raw_datasets, "keys") else {}
        return next((splits[name] for name in EVAL_SPLITS if name in splits), None)

    def get_prompt(self, sample: Any) -> Any:
        return sample.get("prompt")

    def get_chosen(self, sample: Any) -> str | None:
        return sample.get("chosen")

    def get_rejected(self, sample: Any) -> str | None:
        return sample.get("rejected")

    def get_prompt_and_chosen(self, sample: Any) -> str | None:
        return _joined(self.get_prompt(sample), self.get_chosen(sample))

    def get_prompt_and_rejected(self, sample: Any) -> str | None:
        return _joined(self.get_prompt(sample), self.get_rejected(sample))


def _joined(prompt: Any, answer: str | None) -> str | None:
    return prompt + answer if isinstance(prompt, str) and answer is not None else None
