"""The rows of --d3_target. They steer a stage's order, and their copies are left out of its data."""

import heapq
from array import array
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from data_utils.common.key_sets import Keys, union
from data_utils.errors import DataError, naming_the_flag
from data_utils.examples.conversation import Example
from data_utils.examples.labels import unpaired
from data_utils.phases.corpus import Corpus
from data_utils.phases.origins import content_hash
from data_utils.phases.scan import CHANGED_WHILE_READ
from data_utils.phases.splits import Phase
from data_utils.readers.records import BadRow

TARGET_FLAG = "--d3_target"
MOST_TARGET_ROWS = 64
_CANDIDATES = 4 * MOST_TARGET_ROWS  # the tokenizer may drop some


class Candidate(NamedTuple):
    example: Example
    place: str  # for a message


class TargetSample(NamedTuple):
    candidates: list[Candidate]  # in the file's order; of a large file, a sample by the data seed
    contents: Keys  # the `content_hash` of every row that suits the phase, sampled or not
    rows: int  # how many suit it


class Target:
    """It is read as the `corpus` is, but whole: with no split and no deduplication. Making one reads nothing."""

    def __init__(self, name: str, corpus: Corpus, phase: Phase) -> None:
        self.corpus = replace(corpus, data_path=name, sft_only_data_path=None, weights=None, dedup=None)
        self.phase = phase
        (self.member,) = self.corpus.members(phase)

    def serves(self) -> bool:
        """Whether any row has what the phase needs."""
        with naming_the_flag(TARGET_FLAG):
            return self.member.scan.serves(self.phase, self.corpus.unpaired)

    def check(self) -> None:
        """Raises DataError unless it `serves`."""
        if not self.serves():
            with naming_the_flag(TARGET_FLAG):
                reason = self.corpus.why_unusable(self.phase)
                raise DataError(f"{self.member.source.name} has no row for this stage: {reason}")

    @cached_property
    def sample(self) -> TargetSample:
        """From one pass, which keeps 8 bytes of a row that is not sampled."""
        self.check()
        contents = array("Q")
        generator = np.random.default_rng(abs(self.corpus.options.seed))

        def drawn() -> Iterator[tuple[float, int, Candidate]]:
            for candidate in self._usable():
                contents.append(content_hash(candidate.example, self.phase))
                yield generator.random(), len(contents), candidate

        with naming_the_flag(TARGET_FLAG):
            kept = sorted(heapq.nsmallest(_CANDIDATES, drawn()), key=lambda entry: entry[1])
            self.member.check_unchanged()
        return TargetSample([candidate for _, _, candidate in kept], union(np.asarray(contents)), len(contents))

    def _usable(self) -> Iterator[Candidate]:
        source = self.member.source
        for held_out in (False, True):
            serves = self.member.scan.split(held_out).serves(self.phase, self.corpus.unpaired)
            samples = source.select(held_out, iter(serves.tobytes()))
            for position, sample in zip(np.flatnonzero(serves).tolist(), samples, strict=False):
                if isinstance(sample, BadRow):
                    raise DataError(CHANGED_WHILE_READ)
                example = source.example(sample)._replace(columns={})
                for each in unpaired(example) if self.corpus.unpaired else [example]:
                    yield Candidate(each, source.place(sample, position + 1, held_out))
