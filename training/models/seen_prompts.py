"""The record, beside a saved model, of the prompts that it and the models behind it were trained on.

It is Arrow and not safetensors, since some servers take every such file in a model's folder for weights.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_utils.common.key_sets import NO_KEYS, Keys, among, union
from data_utils.examples.conversation import Dialogue
from data_utils.phases.scan import prompt_hashes
from data_utils.phases.splits import SplitPlan
from training.errors import UserError, other_format
from training.folders.adapters import adapter_folder
from training.folders.layout import SEEN_PROMPTS
from training.models.weight_files import find_file

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SeenPrompts:
    """Hashes and no text: 8 bytes for each prompt, and for each earlier turn of one."""

    hashes: Keys = field(default_factory=NO_KEYS.copy)  # sorted
    sources: tuple[str, ...] = ()  # their fingerprints
    split: SplitPlan | None = None  # of the last stage
    answer_tokens: int = 0  # the length of the longer answers that it was taught

    @classmethod
    def merged(cls, records: Sequence["SeenPrompts"]) -> "SeenPrompts":
        """With the split of the first."""
        return cls(
            union(*(each.hashes for each in records)),
            tuple(sorted({source for each in records for source in each.sources})),
            records[0].split if records else None,
            max((each.answer_tokens for each in records), default=0),
        )

    @classmethod
    def of(cls, model: str) -> "SeenPrompts | None":
        """The record of a model's folder or Hub name, if it has one."""
        folder = Path(os.path.expanduser(model))
        path = (adapter_folder(folder) or folder) / SEEN_PROMPTS
        if not (path.parent.exists() or path.is_absolute()):
            with suppress(OSError):  # the model itself may have come from the Hub's cache, with no connection
                path = Path(find_file(model, SEEN_PROMPTS) or path)
        if not path.exists():
            return None
        try:
            with pa.OSFile(str(path)) as file:
                table = pa.ipc.open_file(file).read_all()
            notes = json.loads(table.schema.metadata[b"d3rlhf"])
            if (version := notes["format_version"]) == FORMAT_VERSION:
                split = SplitPlan(notes["data_split"], notes["by_use"])
                return cls(table["hash"].to_numpy(), tuple(notes["sources"]), split, notes["answer_tokens"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Restore it, or remove it to go on without that record.") from None
        raise other_format(path, version, FORMAT_VERSION)

    def has(self, prompt: Dialogue) -> bool:
        """Whether a model was trained on this prompt, also as an earlier turn of a longer one."""
        return bool(among(np.array(prompt_hashes(prompt)[-1:], np.uint64), self.hashes)[0])

    def write(self, folder: Path) -> None:
        assert self.split is not None
        notes = {
            "format_version": FORMAT_VERSION,
            "sources": self.sources,
            "data_split": self.split.data_split,
            "by_use": self.split.by_use,
            "answer_tokens": self.answer_tokens,
        }
        table = pa.table({"hash": self.hashes}, metadata={"d3rlhf": json.dumps(notes)})
        with pa.ipc.new_file(str(folder / SEEN_PROMPTS), table.schema) as writer:
            writer.write_table(table)
