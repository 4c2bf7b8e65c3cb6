"""All the sources of a run. One pass over each finds its prompts' hashes and its bad rows, for every phase."""

import logging
import math
import os
from array import array
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.common.key_sets import Keys, union
from data_utils.common.progress import with_progress
from data_utils.dedup.config import DedupRequest
from data_utils.errors import DataError
from data_utils.phases.dialogues import Dialogues, prompt_hashes
from data_utils.phases.duplicates import Split, Verdicts, find_duplicates
from data_utils.phases.splits import Holds, Phase, prompt_key
from data_utils.readers.files import SPLIT_WORD, split_named_by
from data_utils.readers.records import BadRow, refusal
from data_utils.readers.streams import check_encoding
from data_utils.sources.base import Source, SourceOptions
from data_utils.sources.lookup import Given, find_source

logger = logging.getLogger(__name__)


class ScannedSplit(NamedTuple):
    keys: Keys  # of each sample, in order
    readable: NDArray[np.bool_]
    holds: NDArray[np.uint8]
    dialogues: Dialogues
    verdicts: Verdicts | None = None


class Scan(NamedTuple):
    train: ScannedSplit
    held_out: ScannedSplit
    bad_rows: list[str]

    def split(self, held_out: bool) -> ScannedSplit:
        return self.held_out if held_out else self.train


class Member:
    """A source in a run. It is opened, hashed and scanned at most once, and only if a phase needs it."""

    def __init__(self, given: Given, options: SourceOptions, sft_only: bool, skip_bad_rows: bool) -> None:
        self._given, self._options, self._skip_bad_rows = given, options, skip_bad_rows
        self.sft_only = sft_only
        self.named_split: Literal["train", "eval"] | None = None  # among files that are one source's splits

    @cached_property
    def source(self) -> Source:
        return find_source(self._given, self._options)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def check_unchanged(self) -> None:
        if self.source.fingerprint() != self.fingerprint:
            raise changed_while_read()

    @cached_property
    def scan(self) -> Scan:
        bad_rows: list[str] = []
        return Scan(self._scan(False, bad_rows), self._scan(True, bad_rows), bad_rows)

    def _scan(self, held_out: bool, bad_rows: list[str]) -> ScannedSplit:
        keys, hashes, counts = array("Q"), array("Q"), array("q")
        readable, holds = bytearray(), bytearray()
        for _, example in with_progress(self.source.examples(held_out), "reading"):
            if not isinstance(example, BadRow):
                keys.append(prompt_key(example.subject, self._options.seed))
                holds.append(Holds.of(example))
                own = prompt_hashes(example.subject)
            elif self._skip_bad_rows:
                keys.append(0)
                holds.append(Holds.PROMPT)
                own = [0]
                bad_rows.append(str(example))
            else:
                raise refusal(str(example), about_columns=not keys and "--data_columns" in example.problem)
            readable.append(not isinstance(example, BadRow))
            hashes.extend(own)
            counts.append(len(own))
        dialogues = Dialogues(np.array(hashes, np.uint64), np.array(counts, np.int64))
        return ScannedSplit(np.array(keys, np.uint64), np.array(readable, np.bool_), np.array(holds), dialogues)


def changed_while_read() -> DataError:
    return DataError(
        "The data changed while it was being read. Run again once it stays the same. "
        "A loader must give the same rows on every pass: no unseeded shuffle, and no generator that is used up."
    )


class Corpus:
    def __init__(
        self,
        data_path: Given | Sequence[Given],
        sft_only_data_path: Given | Sequence[Given] | None,
        options: SourceOptions,
        weights: Sequence[float] | None = None,
        skip_bad_rows: bool = False,
        dedup: DedupRequest | None = None,
    ) -> None:
        self.dedup, self._verdicts = dedup, dict[Split, Verdicts]()
        self.options, self.skip_bad_rows, self.weights = options, skip_bad_rows, weights
        groups = _as_list(data_path), _as_list(sft_only_data_path)
        self._members = [
            Member(given, options, sft_only, skip_bad_rows)
            for sft_only, group in zip((False, True), groups, strict=True)
            for given in group
        ]
        if weights is not None and (len(weights) != len(self._members) or not all(0 < w < math.inf for w in weights)):
            raise DataError(
                f"--data_weights needs {len(self._members)} numbers above 0: one for each source of --data_path, "
                "then for each of --sft_only_data_path."
            )
        if options.encoding is not None:
            check_encoding(options.encoding)
        for sft_only, group in zip((False, True), groups, strict=True):
            _name_splits([member for member in self._members if member.sft_only == sft_only], group)

    def members(self, phase: Phase) -> list[Member]:
        return [member for member in self._members if phase is Phase.SFT or not member.sft_only]

    def prompts(self) -> Keys:
        """The hashes of all the prompts that the phases share."""
        splits = [member.scan.split(held_out) for member in self.members(Phase.PPO) for held_out in (False, True)]
        return union(*(split.dialogues.prompts[split.readable] for split in splits))

    def scans(self, phase: Phase, reload: bool = False) -> dict[Member, Scan]:
        """With deduplication, a row is placed by the key of its group."""
        scans = {member: member.scan for member in self.members(phase)}
        if self.dedup is None:
            return scans
        if any((member, False) not in self._verdicts for member in scans):
            self._verdicts = find_duplicates(list(scans), self.dedup, self.options.output_path, reload)

        def judged(member: Member, held_out: bool) -> ScannedSplit:
            verdicts = self._verdicts[member, held_out]
            return member.scan.split(held_out)._replace(keys=verdicts.keys, verdicts=verdicts)

        return {
            member: Scan(judged(member, False), judged(member, True), scan.bad_rows) for member, scan in scans.items()
        }

    def check_columns(self) -> None:
        """A mapping that fits no source is a mistake, which the usual names would otherwise hide."""
        mapping, first = self.options.columns, None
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


def _as_list(given: Any) -> list[Given]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _name_splits(members: Sequence[Member], givens: Sequence[Given]) -> None:
    """The shell makes `folder/*` into separate sources, whose names still say which of them is for evaluation."""
    families: dict[str, dict[Member, tuple[str, str]]] = {}
    for member, given in zip(members, givens, strict=True):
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
