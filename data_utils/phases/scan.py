"""The first pass over a source. It keeps only what the split needs: hashes of each row's prompt, and the bad rows.

A scan serves every phase and every stage, so that of a file is cached.
"""

import hashlib
import json
import unicodedata
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.common.key_sets import Keys
from data_utils.common.progress import with_progress
from data_utils.errors import DataError
from data_utils.examples.conversation import Dialogue, Example
from data_utils.phases import cache
from data_utils.phases.splits import Phase
from data_utils.readers.records import BadRow, refusal
from data_utils.readers.streams import file_stamp
from data_utils.sources.base import Source, SourceOptions
from data_utils.sources.local import FileSource
from data_utils.sources.lookup import Given, find_source, names_a_class

CHANGED_WHILE_READ = (
    "The data changed while it was being read. Run again once it stays the same. "
    "A loader must give the same rows on every pass: no unseeded shuffle, and no generator that is used up."
)


def prompt_key(prompt: Dialogue, seed: int) -> int:
    """A seeded hash that is the same in every process. Sorting by it shuffles the prompts.

    Resumed runs find their rows by it, so it must never change.
    """
    text = json.dumps([seed, [(turn.role, turn.content.strip()) for turn in prompt]])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def prompt_hashes(prompt: Dialogue) -> list[int]:
    """Of the dialogue before each of its earlier answers, and last of the whole prompt.

    Case and spacing do not count. Saved models hold these hashes, so they must never change.
    """
    digest = hashlib.blake2b(digest_size=8)
    hashes = []
    for place, turn in enumerate(prompt):
        if place and turn.role == "assistant":
            hashes.append(int.from_bytes(digest.digest()))
        text = " ".join(unicodedata.normalize("NFKC", turn.content).casefold().split())
        digest.update(f"{turn.role}\0{text}\0".encode(errors="replace"))
    return [*hashes, int.from_bytes(digest.digest())]


class Holds(IntEnum):
    """The most that a row has to train on."""

    PROMPT = 0
    ANSWER = 1  # or plain text
    PAIR = 2

    @classmethod
    def of(cls, example: Example) -> "Holds":
        if example.tied or (example.rejected_text or "").strip():
            return cls.PAIR
        return cls.ANSWER if example.text or example.has_answer else cls.PROMPT


_NEEDS = {Phase.SFT: Holds.ANSWER, Phase.REWARD: Holds.PAIR, Phase.PPO: Holds.PROMPT}


class ScannedSplit(NamedTuple):
    """The rows of a source's train split or eval split, in order."""

    keys: Keys  # [rows], by `prompt_key`
    readable: NDArray[np.bool_]  # [rows]
    holds: NDArray[np.uint8]  # [rows]
    judged: NDArray[np.bool_]  # [rows], whether it has a label or is a pair
    counts: NDArray[np.int64]  # [rows], how many of `hashes` each has; at least one
    hashes: Keys  # every row's `prompt_hashes`, end to end

    @property
    def prompts(self) -> Keys:
        """[rows], the hash of each whole prompt."""
        return self.hashes[np.cumsum(self.counts) - 1]

    def serves(self, phase: Phase, unpaired: bool) -> NDArray[np.bool_]:
        """[rows], whether each has what the phase needs."""
        return self.readable & (self.judged if unpaired and phase is Phase.REWARD else self.holds >= _NEEDS[phase])


class Scan(NamedTuple):
    train: ScannedSplit
    held_out: ScannedSplit
    bad_rows: list[str]
    notes: list[str]  # how the rows were read
    totals: int = 0  # the rows that sum up a table, which are in neither split

    @property
    def rows(self) -> int:
        return len(self.train.keys) + len(self.held_out.keys) + self.totals

    def serves(self, phase: Phase, unpaired: bool = False) -> bool:
        """Whether any of its rows has what the phase needs."""
        return any(split.serves(phase, unpaired).any() for split in (self.train, self.held_out))

    def dropped(self, phase: Phase) -> Counter[str]:
        """The rows that never reach the split. Only SFT counts them, so that the phases' counts can be added up."""
        return Counter({"the row is a table's total": self.totals if phase is Phase.SFT else 0})

    def split(self, held_out: bool) -> ScannedSplit:
        return self.held_out if held_out else self.train


@dataclass(eq=False)
class Member:
    """One source of a corpus. It is found, hashed and scanned at most once, and only if a phase needs it."""

    given: Given
    options: SourceOptions
    sft_only: bool
    skip_bad_rows: bool
    reload: bool
    named_split: Literal["train", "eval"] | None = None  # among files that are one source's splits
    _stamps: list[object] = field(default_factory=list)

    @cached_property
    def source(self) -> Source:
        return find_source(self.given, self.options)

    @property
    def is_local(self) -> bool:
        """Whether its rows are in files on this machine. Asking makes no loader and fetches nothing."""
        return isinstance(self.given, str) and not names_a_class(self.given) and isinstance(self.source, FileSource)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the source's content, as it was when this was first asked."""
        self._stamps = _file_stamps(self.source)
        return self.source.fingerprint()

    def check_unchanged(self) -> None:
        """For whoever has cached something under the fingerprint. Files that nobody has touched are not read again."""
        is_untouched = bool(self._stamps) and self._stamps == _file_stamps(self.source)
        if not is_untouched and self.source.fingerprint() != self.fingerprint:
            raise DataError(CHANGED_WHILE_READ)

    @cached_property
    def scan(self) -> Scan:
        # For a loader, the check that a cached scan needs would itself be a pass over the rows.
        if isinstance(self.source, FileSource) and not self.options.head_only:
            with suppress(cache.UnwritableError):  # judging a model, or a hit in a read-only folder, must still work
                return self._cached_scan(self.source)
        return self._new_scan()

    def has_cached_scan(self) -> bool:
        return isinstance(self.source, FileSource) and bool(cache.read_manifest(self._scan_folder(self.source)))

    def _scan_folder(self, source: FileSource) -> Path:
        # The notes and the list of bad rows name files, so they must not outlive a renaming.
        names = [file.name for file in source.files]
        identity = [self.fingerprint, self.options.seed, names, self.skip_bad_rows and source.name]
        return cache.folder_for(self.options.output_path, "scan", identity)

    def _cached_scan(self, source: FileSource) -> Scan:
        def build(folder: Path) -> cache.Manifest:
            scan = self._new_scan()
            self.check_unchanged()
            for side, split in zip(cache.SIDES, (scan.train, scan.held_out), strict=True):
                columns = split._asdict()
                cache.write_columns(folder, f"{side}_hashes", {"hashes": columns.pop("hashes")})
                cache.write_columns(folder, side, columns)
            cache.write_bad_rows(folder, scan.bad_rows)
            return {"sources": [{"name": source.name}], "rows": scan.rows, "notes": scan.notes, "totals": scan.totals}

        folder = self._scan_folder(source)
        manifest, _ = cache.open_or_build(folder, build, self.reload)
        train, held_out = (
            ScannedSplit(**cache.read_columns(folder, side), **cache.read_columns(folder, f"{side}_hashes"))
            for side in cache.SIDES
        )
        return Scan(train, held_out, list(cache.read_bad_rows(folder)), manifest["notes"], manifest["totals"])

    def _new_scan(self) -> Scan:
        bad_rows: list[str] = []
        train = self._scan_split(False, bad_rows)
        held_out = self._scan_split(True, bad_rows)
        return Scan(train, held_out, bad_rows, self.source.notes(), self.source.totals())

    def _scan_split(self, held_out: bool, bad_rows: list[str]) -> ScannedSplit:
        keys = array("Q")
        readable = bytearray()
        holds = bytearray()
        judged = bytearray()
        counts = array("q")
        hashes = array("Q")
        for _, example in with_progress(self.source.examples(held_out), "reading"):
            if not isinstance(example, BadRow):
                keys.append(prompt_key(example.subject, self.options.seed))
                holds.append(Holds.of(example))
                own = prompt_hashes(example.subject)
            elif self.skip_bad_rows:
                keys.append(0)
                holds.append(Holds.PROMPT)
                own = [0]
                bad_rows.append(str(example))
            else:
                raise refusal(str(example), about_columns=not keys and "--data_columns" in example.problem)
            readable.append(not isinstance(example, BadRow))
            judged.append(not isinstance(example, BadRow) and (example.label is not None or holds[-1] == Holds.PAIR))
            counts.append(len(own))
            hashes.extend(own)
        return ScannedSplit(
            np.array(keys, np.uint64),
            np.array(readable, np.bool_),
            np.array(holds, np.uint8),
            np.array(judged, np.bool_),
            np.array(counts, np.int64),
            np.array(hashes, np.uint64),
        )


def _file_stamps(source: Source) -> list[object]:
    return [file_stamp(file.path) for file in source.files] if isinstance(source, FileSource) else []
