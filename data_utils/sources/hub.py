"""A data set of the Hugging Face Hub as a source, loaded by `datasets`."""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from data_utils.errors import DataError, listed, summary_of
from data_utils.examples.columns import ColumnMapping
from data_utils.examples.conversation import Example
from data_utils.readers.columnar import tool_fields, with_structs
from data_utils.readers.files import EVAL_SPLITS
from data_utils.readers.records import BadRow, Origin, Record
from data_utils.readers.trees import is_tree_row, tree_rows
from data_utils.sources.base import SourceOptions, file_hash, hash_of
from data_utils.sources.local import TabularSource
from data_utils.sources.named import NAMED_DATASETS, NamedDataset

logger = logging.getLogger(__name__)

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?(?:@([\w.]+)(?:,([\w.]+))?)?")


class HubSource(TabularSource):
    """`name` is one of the named data sets, or OWNER/NAME[:CONFIG][@TRAIN_SPLIT[,EVAL_SPLIT]]."""

    def __init__(self, name: str, options: SourceOptions, advice: str) -> None:
        parts = HUB_NAME.fullmatch(name)
        base, config, train_split, eval_split = parts.groups() if parts else (name, None, None, None)
        entry = NAMED_DATASETS.get(base, NamedDataset(""))
        columns = ColumnMapping(entry.columns.split()) if entry.columns else options.columns
        super().__init__(name, columns, is_fully_mapped=bool(entry.columns))
        self._hub_name = entry.hub_name or base
        self._config = config or entry.config
        self._tidy = entry.tidy
        self._train_split = train_split or "train"
        self._eval_split = eval_split or entry.eval_split
        self._advice = advice
        self._origin = Origin(Path(name), unit="row")
        self._joined: dict[bool, list[Record | BadRow]] = {}

    @cached_property
    def tables(self) -> dict[str, Any]:
        splits = self._load()
        if self._eval_split is None and not self._is_fully_mapped:
            self._eval_split = next((name for name in EVAL_SPLITS if name in splits), None)
        wanted = {"train": self._train_split}
        if self._eval_split and self._eval_split != self._train_split:
            wanted["eval"] = self._eval_split
        for split in wanted.values():
            if split not in splits:
                raise DataError(
                    f"{self.name} has no split named {split}, only {listed(splits)}. "
                    f"Choose with --data_path {self._hub_name}@TRAIN_SPLIT,EVAL_SPLIT."
                )
        if self._is_fully_mapped and not self.columns.applies_to(names := splits[self._train_split].column_names):
            raise DataError(
                f"{self.name} has the columns {listed(names)}, not those of its mapping ({self.columns}). "
                "Save it to a file, and map that with --data_columns."
            )
        return {side: splits[split] for side, split in wanted.items()}

    def _load(self) -> Any:
        import datasets  # slow to import, and files do not need it

        from data_utils.sources.parquet_copy import has_script, load_parquet_copy  # so is the Hub's client

        try:
            if not Path(self._hub_name).exists() and has_script(self._hub_name):
                return load_parquet_copy(self._hub_name, self._config)
            return datasets.load_dataset(self._hub_name, self._config)
        except DataError:
            raise
        except Exception as error:  # the network, the Hub and each format have errors of their own
            logger.debug("Loading %s failed", self.name, exc_info=True)
            advice = "Name one as OWNER/NAME:CONFIG." if "Config name is missing" in str(error) else self._advice
            raise DataError(f"{self.name} cannot be loaded from the Hub ({summary_of(error)}). {advice}") from None

    @cached_property
    def has_trees(self) -> bool:
        """Whether its rows are joined from messages, as OpenAssistant's are."""
        table = self.tables["train"]
        names = table.column_names
        if self.columns.settles(names) or not {"message_id", "message_tree_id"} & {*names}:
            return False
        return len(table) > 0 and is_tree_row(table[0])

    def samples(self, held_out: bool) -> Any:
        table = self.tables.get("eval", ()) if held_out else self.tables["train"]
        if not (self.has_trees and table):
            return table
        if held_out not in self._joined:
            origin = Origin(Path(f"{self.name}@{self._eval_split}"), unit="row") if held_out else self._origin
            records = (origin.record(row, number) for number, row in enumerate(table, start=1))
            self._joined[held_out] = list(tree_rows(records, origin))
        return self._joined[held_out]

    @cached_property
    def _tool_fields(self) -> list[Any]:
        return tool_fields(self.tables["train"].features.arrow_schema)

    def example(self, sample: Any) -> Example:
        if self._tool_fields:
            sample = with_structs(sample, self._tool_fields)
        return self.shape(sample).example(sample, self._tidy)

    def fingerprint(self) -> str:
        files = {
            side: [file_hash(Path(file["filename"])) for file in table.cache_files] or table._fingerprint
            for side, table in self.tables.items()
        }
        return hash_of([self.name, files, str(self.columns)])

    def column_names(self) -> Iterator[list[str]]:
        return iter([] if self._is_fully_mapped else [self.tables["train"].column_names])

    def notes(self) -> list[str]:
        evaluates = [f"evaluates on its {self._eval_split} split"] if "eval" in self.tables else []
        shapes = dict.fromkeys(map(str, self._shapes_in_use()))
        return [*shapes, *self._origin.notes, f"trains on its {self._train_split} split", *evaluates]
