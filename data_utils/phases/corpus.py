"""All the sources of a run, and how they are read."""

import logging
import math
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from data_utils.common.key_sets import Keys, union
from data_utils.dedup.config import DedupRequest
from data_utils.errors import DataError, printable
from data_utils.examples.conversation import Example
from data_utils.phases.duplicates import Split, Verdicts, find_duplicates
from data_utils.phases.scan import Member, ScannedSplit
from data_utils.phases.splits import Phase
from data_utils.phases.tasks import by_task
from data_utils.readers.files import SPLIT_WORD, split_named_by
from data_utils.readers.streams import check_encoding
from data_utils.sources.base import SourceOptions
from data_utils.sources.lookup import Given, from_any_folder

logger = logging.getLogger(__name__)


class EmptyPhaseError(DataError):
    def __init__(self, phase: Phase, reason: str) -> None:
        super().__init__(f"The {phase.label} phase has no training rows: {reason}")


@dataclass(eq=False, repr=False)  # a path may be a URL with a password
class Corpus:
    """Making one reads nothing."""

    data_path: Given | Sequence[Given]
    sft_only_data_path: Given | Sequence[Given] | None
    options: SourceOptions
    weights: Sequence[float] | None = None
    skip_bad_rows: bool = False
    dedup: DedupRequest | None = None
    reload: bool = False  # builds every cache again
    unpaired: bool = False  # the reward phase's rows are lone answers with labels, of which a pair gives two

    def __post_init__(self) -> None:
        self._verdicts: dict[Split, Verdicts] = {}
        self._members: list[Member] = []
        for sft_only, group in ((False, self.data_path), (True, self.sft_only_data_path)):
            names = _as_list(group)
            members = [Member(given, self.options, sft_only, self.skip_bad_rows, self.reload) for given in names]
            _name_splits(members)
            self._members += members
        weights = self.weights
        if weights is not None and (len(weights) != len(self._members) or not all(0 < w < math.inf for w in weights)):
            raise DataError(
                f"--data_weights needs {len(self._members)} numbers above 0: one for each source of --data_path, "
                "then for each of --sft_only_data_path."
            )
        if self.options.encoding is not None:
            check_encoding(self.options.encoding)

    @property
    def has_tasks(self) -> bool:
        """Whether an environment reads the columns of PPO's rows."""
        return self.options.columns.has_tasks

    def members(self, phase: Phase) -> list[Member]:
        return [member for member in self._members if phase is Phase.SFT or not member.sft_only]

    def heads(self) -> "Corpus":
        """The same with only the first rows of its files. Reading those may raise BeyondHeadError."""
        return replace(self, options=replace(self.options, head_only=True))

    def why_unusable(self, phase: Phase) -> str | None:
        """None if any row has what the phase needs, whichever share that row falls to."""
        members = self.members(phase)
        if any(member.scan.serves(phase, self.unpaired) for member in members):
            return None
        readable = [member for member in members if member.scan.serves(Phase.PPO)]
        if not readable:
            bad_row = next((row for member in members for row in member.scan.bad_rows), None)
            return f"every row is bad. The first is {bad_row}." if bad_row else "the data is empty. Check --data_path."
        first = readable[0]
        role = "rejected" if phase is Phase.REWARD else "chosen"
        reading = f" ({printable(first.source.name)}: {first.scan.notes[0]})" if first.scan.notes else ""
        if phase is Phase.REWARD and self.unpaired:
            return (
                f"its rows have no label and no rejected answer{reading}. "
                "Name the column that says good or bad with --data_columns desirable=COLUMN."
            )
        if phase is Phase.REWARD and first.scan.serves(phase, unpaired=True):
            return f"its rows have no rejected answer{reading}. They have labels, which d3rlhf kto trains on."
        return f"its rows have no {role} answer{reading}. Name it with --data_columns {role}=COLUMN, or add other data."

    def share_members(self, known: dict[Hashable, Member]) -> None:
        """Corpora that are given the same `known` hash and scan a source once, where they read it in the same way."""
        reading = (self.options.seed, str(self.options.columns), self.options.encoding, self.skip_bad_rows)
        for place, member in enumerate(self._members):
            name = from_any_folder(member.given) if isinstance(member.given, str) else id(member.given)
            self._members[place] = known.setdefault((place, name, member.sft_only, member.named_split, reading), member)

    def prompts(self) -> Keys:
        """The hashes of all the prompts that the phases share."""
        splits = [self.scanned(split, Phase.PPO) for split in self._shared_splits()]
        return union(*(split.prompts[split.readable] for split in splits))

    def scanned(self, split: Split, phase: Phase) -> ScannedSplit:
        """With the keys by which the phase places its rows."""
        is_by_task = self.has_tasks and phase is Phase.PPO
        return self._by_task[split] if is_by_task else split.member.scan.split(split.held_out)

    @cached_property
    def _by_task(self) -> Mapping[Split, ScannedSplit]:
        return by_task(self._shared_splits(), self.options.seed)

    def _shared_splits(self) -> list[Split]:
        return [Split(member, held_out) for member in self.members(Phase.PPO) for held_out in (False, True)]

    def columns(self) -> Iterator[Mapping[str, Any]]:
        """What a reward function may read of each good row, beside its prompt."""
        for member, held_out in self._shared_splits():
            yield from (each.columns for _, each in member.source.examples(held_out) if isinstance(each, Example))

    def verdicts(self, phase: Phase) -> dict[Split, Verdicts]:
        """What deduplication finds in a phase's sources; nothing if it is off."""
        members = self.members(phase)
        if self.dedup and any(Split(member, False) not in self._verdicts for member in members):
            self._verdicts = find_duplicates(members, self.dedup, self.options.output_path, self.reload)
        return self._verdicts

    def check_columns(self) -> None:
        """A mapping that fits no source is a mistake, which the usual names would otherwise hide."""
        mapping = self.options.columns
        first = None
        if not mapping.paths:
            return
        for member in self._members:
            for names in member.source.column_names():
                if mapping.applies_to(names):
                    return
                first = first or f"{member.source.name}: {mapping.why_not(names)}"
        if first:
            raise DataError(first)
        for member in self._members:
            member.scan  # noqa: B018 (if the rows are at fault, this says how)
        raise DataError("--data_columns maps the rows of files and of Hub data sets without a mapping; there are none.")


def _as_list(given: Given | Sequence[Given] | None) -> list[Given]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def _name_splits(members: Sequence[Member]) -> None:
    """The shell makes `folder/*` into separate sources, whose names still say which of them is for evaluation."""
    families: dict[str, dict[Member, tuple[str, str]]] = {}
    for member in members:
        given = member.given
        if not (isinstance(given, str | os.PathLike) and Path(given).is_file()):
            continue
        name = Path(given).name
        if found := split_named_by(name):
            # "web_dev" is a split beside "web_train", but only a topic beside "train".
            family = "" if found.alone else SPLIT_WORD.sub("*", name)
            families.setdefault(family, {})[member] = (name, found.split)
    for files in families.values():
        if {split == "train" for _, split in files.values()} == {True, False}:
            for member, (name, split) in files.items():
                member.named_split = "train" if split == "train" else "eval"
                if split != "train":
                    logger.info("%s is held out, since it is named like the eval split of a file beside it.", name)
