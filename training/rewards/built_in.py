"""The rewards that --reward_function knows by name. Each gives 1 or 0, or None to a row that lacks its column."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from data_utils.errors import DataError, quoted
from data_utils.examples.cells import is_list, plain, text_of, written_value
from data_utils.examples.columns import first_present
from data_utils.tokenization.control_tokens import THINK, THINK_END
from training.config.rewards import RewardSettings
from training.errors import UserError
from training.rewards.final_answer import after_reasoning, boxed, tagged
from training.rewards.maths import is_same_answer
from training.rewards.sample import Sample

ANSWER_COLUMNS = (
    "answer", "final_answer", "ground_truth", "expected_answer", "correct_answer", "reward_model.ground_truth",
    "solution", "reference", "target", "gold", "answers",
)  # fmt: skip
_PATTERN_COLUMNS = ("pattern", "regex")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class BuiltIn:
    test: Callable[[Sample, str], bool]  # of an answer and one of the row's references
    columns: Sequence[str] = ()  # the first that a row fills has its references; without any, `fixed` is every row's
    fixed: str = ""
    flag: str = ""  # that helps where the columns are missing

    def __call__(self, sample: Sample) -> float | None:
        references = self.references(sample.columns)
        return float(any(self.test(sample, each) for each in references)) if references else None

    def references(self, row: Mapping[str, Any]) -> list[str]:
        """Any of them may be matched."""
        for name in self.columns:
            with suppress(DataError):
                column = first_present([name], list(row))
                if column and (found := _texts(column.read(row))):
                    return found
        return [] if self.columns else [self.fixed]

    def check(self, row: Mapping[str, Any]) -> None:
        """Refuses a row whose own pattern is none."""
        for pattern in self.references(row) if self.columns == _PATTERN_COLUMNS else ():
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise UserError(f"A row's pattern {quoted(pattern)} is no regular expression ({error}).") from None


def built_in(name: str, settings: RewardSettings) -> BuiltIn:
    """`name` is one of the settings' `BUILT_IN_REWARDS`."""
    pattern = settings.reward_pattern
    columns = _answer_columns(settings)
    return {
        "math": BuiltIn(_is_equivalent, columns, flag="--reward_column"),
        "exact": BuiltIn(_is_identical, columns, flag="--reward_column"),
        "regex": BuiltIn(_has_match, () if pattern else _PATTERN_COLUMNS, pattern or "", "--reward_pattern"),
        "json": BuiltIn(_is_json),
        "think_format": BuiltIn(_has_think_format),
    }[name]


def _answer_columns(settings: RewardSettings) -> Sequence[str]:
    if settings.reward_column:
        return [settings.reward_column]
    # In `score`, --data_columns answer=COLUMN names what is scored.
    pairs = () if hasattr(settings, "score_column") else getattr(settings, "data_columns", None) or ()
    roles = (pair.partition("=") for pair in pairs)
    mapped = [path for role, _, path in roles if plain(role) in ("answer", "chosen") and path]
    return [*mapped, *ANSWER_COLUMNS]


def _texts(cell: Any) -> list[str]:
    """A cell's references: one, or a list of aliases, also as SQuAD nests it and as a table writes it."""
    if isinstance(cell, str) and cell.startswith(('["', "['")):
        return [cell, *_texts(aliases)] if isinstance(aliases := written_value(cell), list) else [cell]
    if isinstance(cell, Mapping):
        return _texts(cell.get("text", cell.get("content")))
    if is_list(cell) and len(cell) > 1 and all(type(item) in (int, float) for item in cell):
        return [str(list(cell))]  # numbers are no aliases of each other
    if is_list(cell):
        return [text for item in cell for text in _texts(item)]
    text = text_of(cell, "")
    return [text] if text and text.strip() else []


def _is_equivalent(sample: Sample, reference: str) -> bool:
    question = next((turn.content for turn in reversed(sample.turns) if turn.role == "user"), "")
    return is_same_answer(after_reasoning(sample.whole_completion), after_reasoning(reference), question)


def _is_identical(sample: Sample, reference: str) -> bool:
    texts = map(after_reasoning, (sample.whole_completion, reference))
    given, expected = (boxed(text) or tagged(text) or text for text in texts)
    return bool(given) and expected == (given.casefold() if expected in ("true", "false") else given)


def _has_match(sample: Sample, pattern: str) -> bool:
    return re.search(pattern, sample.whole_completion.strip(), re.DOTALL) is not None


def _is_json(sample: Sample, _: str) -> bool:
    """An object or an array: a policy would soon learn that a lone digit is valid JSON too."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    text = after_reasoning(sample.whole_completion)
    fenced = _FENCE.fullmatch(text)
    try:
        return isinstance(json.loads(fenced[1] if fenced else text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def _has_think_format(sample: Sample, _: str) -> bool:
    text = sample.whole_completion
    return text.lstrip().startswith(THINK) and text.count(THINK) == text.count(THINK_END) == 1
