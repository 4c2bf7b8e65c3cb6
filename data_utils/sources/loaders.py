"""Between `PromptRawDataset` and `Source`, in both directions.

They are kept apart so that no attribute of a user's subclass can collide with one of ours.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from data_utils.common.user_code import raised
from data_utils.errors import DataError, quoted
from data_utils.examples.cells import is_empty
from data_utils.examples.conversation import Example, Turn, with_markers, within_limit
from data_utils.examples.labels import as_unwanted, verdict_of
from data_utils.examples.messages import UNSUPPORTED_INPUTS
from data_utils.examples.prompts import ColumnNames, make_example
from data_utils.examples.tools import tool_schemas, tools_to_list
from data_utils.readers.columnar import tool_fields, with_structs
from data_utils.readers.records import BadRow
from data_utils.sources.base import Source, SourceOptions, columns_as_json
from data_utils.sources.hub import HubSource
from data_utils.sources.registry import PromptRawDataset

_GETTERS = ColumnNames("get_prompt", "get_chosen", "get_rejected")
_MEANINGFUL_KEYS = frozenset({"tools", "functions", "label", "kto_tag", *UNSUPPORTED_INPUTS})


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
            elif fields := tool_fields(getattr(getattr(rows, "features", None), "arrow_schema", ())):
                rows = (with_structs(row, fields) for row in rows)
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
        if isinstance(self.loader, SourceLoader) and (whole := self.loader.beyond_text(sample)):
            return whole
        try:
            values = self.loader.get_prompt(sample), self._answer(sample, "chosen"), self._answer(sample, "rejected")
        except DataError:
            raise
        except Exception as error:
            raise DataError(raised(error)) from None
        example = make_example(*values, _GETTERS)
        if not example.prompt and not self._overrides("get_prompt") and "prompt" not in sample:
            raise DataError(f'it has no "prompt", so {type(self.loader).__name__} needs a get_prompt')
        columns = _other_columns(sample)
        # A file's or a Hub set's own reading has dealt with these keys already.
        if not _MEANINGFUL_KEYS.isdisjoint(columns) and not isinstance(self.loader, SourceLoader):
            example = self._with_columns(example, columns)
        return example._replace(columns=columns)

    def _with_columns(self, example: Example, columns: Mapping[str, Any]) -> Example:
        """Applies the keys of a row that no getter returns: its tools and its label."""
        if not self._overrides("get_prompt"):  # a getter of the user's may have put them into the prompt
            for name in UNSUPPORTED_INPUTS.intersection(columns):
                if not is_empty(columns[name]):
                    raise DataError(
                        f"{quoted(name)} is not empty, and the model can only be given the dialogue's text. "
                        "Remove it from the row, or define get_prompt"
                    )
        name = "functions" if is_empty(columns.get("tools")) else "tools"
        try:
            example = example._replace(tools=tools_to_list(tool_schemas(columns.get(name)), example.prompt))
        except DataError as error:
            raise DataError(f"{quoted(name)} {error} (if it is something else, rename it)") from None
        if example.chosen and not example.rejected:
            example = example._replace(label=_label(columns, example.chosen))
        return within_limit(as_unwanted(example) if example.label is False else example)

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


def _label(columns: Mapping[str, Any], answer: Turn) -> bool | None:
    """A getter may have made the answer from a "label", so that counts only where the row is in KTO's form."""
    advice = "If it is something else, rename it"
    if "kto_tag" in columns:
        return verdict_of(columns["kto_tag"], "kto_tag", advice)
    label = columns.get("label")
    if "completion" in columns and str(label).strip() != answer.content.strip():
        return verdict_of(label, "label", advice)
    return label if isinstance(label, bool) and ("messages" in columns or "output" in columns) else None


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
        if isinstance(source, HubSource) and not source.has_trees:
            self._own_splits = source.tables
        elif any(True for _ in source.samples(held_out=True)):
            self._own_splits["eval"] = _Rows(source, True)
        self.raw_datasets = dict(self._own_splits)

    def as_source(self) -> Source:
        """Its source, unless the user has put other rows in its place."""
        splits = self.raw_datasets
        same = splits.keys() == self._own_splits.keys() and all(splits[n] is self._own_splits[n] for n in splits)
        return self._source if same else LoaderSource(self)

    def beyond_text(self, sample: Any) -> Example | None:
        """The row's example, if it has tools, reasoning or masks, which the text of these getters cannot carry."""
        getters = {name: getattr(getattr(self, name), "__func__", None) for name in _GETTERS}
        if any(getter is not getattr(SourceLoader, name) for name, getter in getters.items()):
            return None
        example = self._source.example(sample)
        turns = [turn for turn in (*example.prompt, example.chosen, example.rejected) if turn]
        is_masked = example.has_answer and not all(turn.wanted for turn in turns)
        has_parts = any(turn.role == "tool" or turn.text != turn.content for turn in turns)
        return example if example.tools or is_masked or has_parts else None

    def get_prompt(self, sample: Any) -> str | None:
        example = self._source.example(sample)
        return with_markers(example.prompt, example.closed) if example.prompt else None

    def get_chosen(self, sample: Any) -> str | None:
        example = self._source.example(sample)
        return _spaced(example.chosen_text, example)

    def get_rejected(self, sample: Any) -> str | None:
        example = self._source.example(sample)
        return _spaced(example.rejected_text, example)


def _spaced(answer: str | None, example: Example) -> str | None:
    if not answer:
        return None
    return answer if example.prefill else " " + answer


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
