"""Rows to judge, from the sources that training reads: all of them in order, or the held-out ones."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.common.key_sets import Keys
from data_utils.common.progress import with_progress
from data_utils.errors import DataError, listed, printable
from data_utils.examples.conversation import EMPTY_PROMPT, Example, Turn
from data_utils.phases.corpus import Corpus
from data_utils.phases.duplicates import Split
from data_utils.phases.selection import BAD_ROW, TRAINED_BEFORE, PhaseSelection
from data_utils.phases.splits import Phase, SplitPlan
from data_utils.phases.tasks import task_of
from data_utils.readers.files import open_file
from data_utils.readers.records import BadRow, refusal
from data_utils.sources.base import Source
from data_utils.sources.local import FileSource, TabularSource
from training.errors import UserError
from training.rewards.sample import Sample

logger = logging.getLogger(__name__)

_SEEN = "the split holds it out, but the model, the baseline or the judge was trained on it"


class Row(NamedTuple):
    source: Source
    raw: Any  # as the source gave it
    example: Example
    problem: BadRow | None = None

    def sample(self, answer: Turn | None = None) -> Sample:
        """What a reward sees of an answer to this row's prompt."""
        example = self.example
        turns = example.prompt or EMPTY_PROMPT  # plain text answers nothing
        sample = Sample(turns, answer.text if answer else "", columns=example.columns, as_messages=example.as_messages)
        return sample._replace(tools=example.tools, closed=example.closed, answer=answer)

    def answers(self) -> list[Turn]:
        """Also those that training leaves out: the second of a tie, and one that is labelled undesirable."""
        example = self.example
        first = example.chosen or (None if example.text is None else Turn("assistant", example.text))
        if example.rejected:
            return [first or Turn("assistant", ""), example.rejected]
        return [] if first is None else [first]


def score_names(column: str, answers: int) -> list[str]:
    """The columns that the scores of a row with so many answers go into."""
    return [f"chosen_{column}", f"rejected_{column}"] if answers == 2 else [column]


def refuse_taken(added: Iterable[str], own: Mapping[str, Any]) -> None:
    """A score never replaces a row's own column."""
    if taken := [name for name in added if name in own]:
        raise UserError(f"The data has a column {listed(taken)} already. Choose another name with --score_column.")


def files_of(corpus: Corpus) -> list[Path]:
    """With folders and globs resolved."""
    sources = (member.source for member in corpus.members(Phase.PPO))
    return [file.path for source in sources if isinstance(source, FileSource) for file in source.files]


def all_rows(corpus: Corpus) -> Iterator[Row]:
    """A bad row is refused, or with --skip_bad_rows comes with its problem."""
    corpus.check_columns()
    for member in corpus.members(Phase.PPO):
        source = member.source
        for number, raw in enumerate(with_progress(_in_order(source), "reading"), start=1):
            problem = raw if isinstance(raw, BadRow) else None
            example = Example(())
            try:
                example = example if problem else source.example(raw)
            except DataError as error:
                problem = BadRow(source.place(raw, number, False), str(error))
            if problem and not corpus.skip_bad_rows:
                raise refusal(str(problem), about_columns=number == 1 and "--data_columns" in problem.problem)
            if number == 1 and not problem and isinstance(source, TabularSource):
                assert not isinstance(raw, BadRow)
                logger.info("%s: %s", printable(source.name), str(source.shape(raw)).partition("; not trained on")[0])
            yield Row(source, raw, example, problem)


def _in_order(source: Source) -> Iterator[Mapping[str, Any] | BadRow]:
    if not isinstance(source, FileSource):
        yield from source.samples(held_out=False)
        yield from source.samples(held_out=True)
        return
    # File by file and not split by split, which would pass over a test file beside a validation file.
    for part in (part for file in source.files for part in open_file(file.path, source.read_options)):
        yield from part
        for note in part.notes:
            logger.info("%s: %s", printable(str(part.path)), note)


def check_prompts(corpus: Corpus) -> None:
    """Refuses data without a row that can be read."""
    if reason := corpus.why_unusable(Phase.PPO):
        raise DataError(f"There is no prompt to judge on: {reason}")


def without_answers(has_rows: bool) -> UserError:
    """The refusal of data in which there is nothing to score."""
    problem = "No row has an answer that can be read" if has_rows else "The data is empty"
    return UserError(f"{problem}. Check the input, or name its answers with --data_columns chosen=COLUMN.")


def held_out_rows(
    corpus: Corpus, split: SplitPlan, eval_fraction: float, seen: Keys, dropped: Counter[str]
) -> tuple[Phase, list[Row]]:
    """Those of the last phase that has a share, which is usually PPO. A prompt with several rows is taken once.

    An environment tells such rows apart by their columns, from which it may take its task.
    """
    phase = max(each for each in Phase if split.shares[each - 1])
    corpus.check_columns()
    check_prompts(corpus)
    selection = PhaseSelection(corpus, split, phase, eval_fraction, seen=seen)
    rows: dict[object, Row] = {}
    for member in corpus.members(phase):
        dropped[BAD_ROW] += len(member.scan.bad_rows)
        for side, raw, _, number, held_out in selection.samples(member):
            if side == "eval":
                row = Row(member.source, raw, member.source.example(raw))
                key: object = row.example.subject
                if corpus.has_tasks:  # rows that are all alike differ in their keys alone
                    key = task_of(row.example), corpus.scanned(Split(member, held_out), phase).keys[number]
                dropped["another row has the same prompt"] += rows.setdefault(key, row) is not row
    dropped[_SEEN] += selection.passed_over + selection.dropped[TRAINED_BEFORE]
    return phase, list(rows.values())
