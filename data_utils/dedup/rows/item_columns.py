"""What the columns of an evaluation item hold: its question, its choices, the correct one, and reference answers."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from data_utils.dedup.rows.column_names import Use, use_of, words_in
from data_utils.examples.cells import is_list, plain, written_value

_CHOICE_COLUMN = re.compile(
    r"(answer_|multiple_)?(choices|options)|endings|candidates|mc\d_targets|[a-e]|op[a-e]|sol\d"
    r"|(choice|option|ending|answer|distractor)_?[a-e\d]"
)
_ANSWER_COLUMN = re.compile(
    r"((canonical|reference|gold|correct|best|final|long)_)?(answer|solution|code)s?"
    r"|references?|targets?|ground_truth|rationale|explanation|tests?|test_list"
)
_KEY_COLUMN = re.compile(r"((correct|gold)_?)?(answer|label|target|gold|correct|option|choice)(_?(key|idx|index))?|cop")
_KEY = re.compile(r"\(?([a-z]|\d{1,2})(?:\.0|[.)])?")
_NO_TEXT = {"label", "labels", "answer_start"}  # beside the texts of choices or answers
_CLASSES = {"label", "labels", "type", "class", "name"}  # as the last word of a name
_PHRASE = re.compile(r"\S\s+\S+\s+\S|[^\x00-\u0dff]{4}")  # three words, or some of a script without spaces


@lru_cache(maxsize=4096)
def is_answer_column(name: str) -> bool:
    return bool(_ANSWER_COLUMN.fullmatch(plain(name)))


@lru_cache(maxsize=4096)
def _is_choice_column(name: str) -> bool:
    return bool(_CHOICE_COLUMN.fullmatch(plain(name)))


def choices_in(cells: Mapping[str, Any]) -> tuple[list[str], str]:
    """The choices, and the one that another column names by its text, letter or number, if any does."""
    columns = [name for name in cells if _is_choice_column(name)]
    choices = [choice for name in columns for choice in strings_in(_parsed(cells[name]))]
    if len(choices) < 2:
        return [], ""
    first = _parsed(cells[columns[0]])
    labels = first.get("label") if isinstance(first, Mapping) else None
    for name, value in cells.items():
        if not _KEY_COLUMN.fullmatch(plain(name)) or len(keys := strings_in(value)) != 1:
            continue
        if isinstance(value, str) and value in choices:
            return choices, value
        if key := _KEY.fullmatch(keys[0].strip().lower()):
            # A class counts from 0 whatever the columns are called, but "answer" names one of "option1" and "option2".
            from_one = "1" in strings_in(labels) or (columns[0].endswith("1") and plain(name) != "label")
            place = ord(key[1]) - ord("a") if key[1].isalpha() else int(key[1])
            place -= key[1].isdigit() and (from_one or place == len(choices))
            if 0 <= place < len(choices):
                return choices, choices[place]
    return choices, ""


def question_in(cells: Mapping[str, Any]) -> str:
    """Of a row with no usual name for it: the phrases that are no choice, answer, class or bookkeeping."""
    texts = []
    for name, value in cells.items():
        is_other = _is_choice_column(name) or is_answer_column(name) or not _CLASSES.isdisjoint(words_in(name)[-1:])
        if not is_other and use_of(name) == Use.TASK:
            own = [text for text in strings_in(_parsed(value)) if _PHRASE.search(text)]
            texts += own[:1] if plain(name) == "turns" else own  # a later turn follows an answer that is not given
    # A text may be given both whole and in pieces.
    longest = max(texts, key=len, default="")
    return "\n".join(text for text in dict.fromkeys(texts) if text == longest or text not in longest)


def _parsed(value: Any) -> Any:
    """A table has a list as text."""
    return (isinstance(value, str) and value.startswith(("[", "{")) and written_value(value)) or value


def strings_in(value: Any) -> list[str]:
    """The texts and numbers in a cell, at any depth."""
    found = []
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Mapping):
            waiting += [inner for key, inner in value.items() if key not in _NO_TEXT][::-1]
        elif is_list(value):
            waiting += list(value)[::-1]
        elif isinstance(value, str | int | float):
            found.append(str(value).encode(errors="replace").decode())  # no reader has checked this column
    return found
