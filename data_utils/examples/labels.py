"""A row's label, which says whether its answer is one to learn from, as in KTO's data."""

from collections.abc import Sequence
from typing import Any

from data_utils.errors import DataError, quoted
from data_utils.examples.cells import flag_of, is_empty
from data_utils.examples.conversation import Example

VETO_ROLES = ("weight", "is_correct")
_ROWS_THAT_SHOW_CLASSES = 4


def verdict_of(label: Any, column: str, advice: str | None) -> bool | None:
    """None for an empty label, and for one that is no yes or no, unless there is `advice` for an error."""
    flag = flag_of(label)
    if flag is None and advice and not is_empty(label):
        raise DataError(
            f"{quoted(column)} should say whether the answer is desirable (true or false, 1 or 0), "
            f"but is {quoted(label)}. {advice}"
        )
    return flag


def is_zero(value: Any) -> bool:
    """Whether a weight or a mark is 0 or false. Any other value may be about something else, and is no objection."""
    return flag_of(value) is False and not str(value).strip().startswith("-")


def as_unwanted(example: Example) -> Example:
    """The label judges the whole row, so none of its answers is trained on."""
    prompt = tuple([turn._replace(wanted=False) if turn.role == "assistant" else turn for turn in example.prompt])
    return example._replace(prompt=prompt, chosen=example.chosen and example.chosen._replace(wanted=False))


def unpaired(example: Example) -> list[Example]:
    """A pair as a desirable and an undesirable answer. A tie has no labels, unless both of its answers are bad."""
    chosen = example.chosen
    if not (chosen and example.rejected and example.rejected.text.strip()) or (example.tied and chosen.wanted):
        return [example]
    lone = example._replace(rejected=None, tied=False)
    return [lone._replace(label=not example.tied), lone._replace(chosen=example.rejected, label=False)]


def are_verdicts(rows: Sequence[tuple[Any, Any]], is_expected: bool) -> bool:
    """Whether the labels of these (label, answer) rows judge the answers. Others are classes, or the answer again."""
    flags = [flag_of(label) for label, _ in rows]
    labelled = [
        (flag, label, _last_text(answer))
        for flag, (label, answer) in zip(flags, rows, strict=True)
        if flag is not None or not is_empty(label)
    ]
    if not labelled:
        return True
    if all(isinstance(label, str) and label.strip().lower() == answer for _, label, answer in labelled):
        return False
    if is_expected:
        return True
    if any(flag is None for flag, _, _ in labelled):
        # Among yeses and noes in words, a stray value is a mistake to report. Among numbers it is one more class.
        in_words = sum(flag is not None and str(label).strip()[:1].isalpha() for flag, label, _ in labelled)
        return in_words > 0.9 * len(labelled) or any(label is False for _, label, _ in labelled)
    if len({flag for flag, _, _ in labelled}) == 1:  # sorted rows, or a file for each value, show nothing else
        return True
    if all(flag is flag_of(answer.rstrip(".")) for flag, _, answer in labelled):
        return False
    # If each label always comes with its own answer, such as 0 with "negative", it is that answer's number.
    answers = {answer for _, _, answer in labelled}
    combinations = {(flag, answer) for flag, _, answer in labelled}
    is_class = len(combinations) == len(answers) == len({flag for flag, _, _ in labelled})
    return not (is_class and len(labelled) >= _ROWS_THAT_SHOW_CLASSES)


def _last_text(answer: Any) -> str:
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
        answer = answer[-1].get("content") or answer[-1].get("value") or answer[-1]
    return str(answer).strip().lower()
