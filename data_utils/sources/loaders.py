"""Between `PromptRawDataset` and `Source`, in both directions.

They are kept apart so that no attribute of a user's subclass can collide with one of ours.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from data_utils.common.user_code import raised
from data_utils.errors import DataError
from data_utils.examples.conversation import ColumnNames, Example, make_example, with_markers
from data_utils.readers.records import BadRow
from data_utils.sources.base import Source, SourceOptions, columns_as_json
from data_utils.sources.hub import HubSource
from data_utils.sources.registry import PromptRawDataset

_GETTERS = ColumnNames("get_prompt", "get_chosen", "get_rejected")


class LoaderSource(Source):
    """A loader's rows, read through its getters."""

    def __init__(self, loader: PromptRawDataset, name: str | None = None) -> None:
        self.loader = loader
        self.name = name or getattr(loader, "dataset_name", type(loader).__name__)

    def samples(self, held_out: bool) -> Iterator[Any]:
        try:
            rows: Any = self.loader.get_eval_data() if held_out else self.loader.get_train_data()
            if hasattr(rows, "iterrows"):  # a pandas table iterates over its columns' names
                rows = rows.to_dict("records")
            elif isinstance(rows, Mapping):  # and so does a dict of columns
                names = list(rows)
                rows = (dict(zip(names, row, strict=True)) for row in zip(*rows.values(), strict=True))
            yield from () if rows is None else rows
        except DataError:
            raise
        except Exception as error:
            # A class written for data with both splits may be given data that has only one.
            if held_out and isinstance(error, KeyError) and self._has_only_a_train_split():
                return
            raise DataError(f"The rows of {self.name} cannot be read: {raised(error)}.") from None

    def _has_only_a_train_split(self) -> bool:
        return isinstance(self.loader.raw_datasets, Mapping) and list(self.loader.raw_datasets) == ["train"]

    def example(self, sample: Any) -> Example:
        try:
            values = self.loader.get_prompt(sample), self._answer(sample, "chosen"), self._answer(sample, "rejected")
        except DataError:
            raise
        except Exception as error:
            raise DataError(raised(error)) from None
        example = make_example(*values, _GETTERS)
        if not example.prompt and not self._overrides("get_prompt") and "prompt" not in sample:
            raise DataError(f'it has no "prompt", so {type(self.loader).__name__} needs a get_prompt')
        return example._replace(columns=_other_columns(sample))

    def _answer(self, sample: Any, side: str) -> Any:
        alone = f"get_{side}"
        joined = f"get_prompt_and_{side}"
        # The base class's getters read a mapping, which a user's rows need not be.
        answer = getattr(self.loader, alone)(sample) if self._overrides(alone) or hasattr(sample, "get") else None
        return getattr(self.loader, joined)(sample) if answer is None and self._overrides(joined) else answer

    def _overrides(self, getter: str) -> bool:
        return getattr(getattr(self.loader, getter), "__func__", None) is not getattr(PromptRawDataset, getter)

    def fingerprint(self) -> str:
        """Of what the getters return, so that a change shows whether it is in the rows or in any code behind them."""
        digest = hashlib.sha256()
        for held_out in (False, True):
            for sample, example in self.examples(held_out):
                row = example if isinstance(example, BadRow) else _as_hashed(example)
                digest.update(json.dumps([held_out, row, columns_as_json(_other_columns(sample))]).encode())
        return digest.hexdigest()


def _other_columns(sample: Any) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        return {}
    return {name: value for name, value in sample.items() if name not in ("prompt", "chosen", "rejected")}


def _as_hashed(example: Example) -> list[Any]:
    """Checkpoints hold hashes of this list, so it must stay as it is for rows of plain turns."""
    answers = [example.chosen, example.rejected]
    details = [answer.stored() for answer in answers if answer and len(answer.stored()) > 2]
    texts = [answer.content if answer else None for answer in answers]
    prompt = [turn.stored() for turn in example.prompt]
    return [prompt, *texts, example.text, example.tied, example.unanswered, *details, *example.tools]


class SourceLoader(PromptRawDataset):
    """What `get_raw_dataset` returns for files and Hub names: prompts with markers, answers with a leading space."""

    def __init__(self, source: Source, options: SourceOptions) -> None:
        super().__init__(options.output_path, options.seed, options.local_rank, source.name)
        self._source = source
        self._own_splits: dict[str, Any] = {"train": _Rows(source, False)}
        if isinstance(source, HubSource):
            self._own_splits = source.tables
        elif any(True for _ in source.samples(held_out=True)):
            self._own_splits["eval"] = _Rows(source, True)
        self.raw_datasets = dict(self._own_splits)

    def as_source(self) -> Source:
        """Its source, unless the user has put other rows in its place."""
        splits = self.raw_datasets
        same = splits.keys() == self._own_splits.keys() and all(splits[n] is self._own_splits[n] for n in splits)
        return self._source if same else LoaderSource(self)

    def get_prompt(self, sample: Any) -> str | None:
        prompt = self._source.example(sample).prompt
        return with_markers(prompt) if prompt else None

    def get_chosen(self, sample: Any) -> str | None:
        return _spaced(self._source.example(sample).chosen_text)

    def get_rejected(self, sample: Any) -> str | None:
        return _spaced(self._source.example(sample).rejected_text)


def _spaced(answer: str | None) -> str | None:
    return " " + answer if answer else None


class _Rows(Sequence[Any]):
    """Streams when it is iterated over. Only a length or an index reads it all into memory."""

    def __init__(self, source: Source, held_out: bool) -> None:
        self._source = source
        self._held_out = held_out

    def __iter__(self) -> Iterator[Any]:
        for sample in self._source.samples(self._held_out):
            if isinstance(sample, BadRow):
                raise DataError(f"{sample}.")
            yield dict(sample)

    @cached_property
    def _all(self) -> list[Any]:
        return list(iter(self))

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]
