"""Columns that change what a row means, and that cannot be honoured. `--data_columns NAME=` ignores one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from data_utils.errors import DataError, quoted
from data_utils.examples.cells import flag_of, is_empty, is_list, plain, written_value
from data_utils.examples.conversation import Example
from data_utils.examples.messages import UNSUPPORTED_INPUTS

_OPTIONS = ("choices", "options")
REFUSED_COLUMNS = {
    **dict.fromkeys(UNSUPPORTED_INPUTS, "is not empty, and the model can only be given the dialogue's text"),
    "loss_mask": 'is not read from a row. Give the messages that it masks "weight": 0',
    **dict.fromkeys(
        ("chat_template_kwargs", "enable_thinking"),
        "cannot be set for one row. --chat_template_kwargs sets the template's variables for all",
    ),
    **dict.fromkeys(_OPTIONS, "is not in the prompt, and the answer only points at one of them. Write them into it"),
}
_POINTER = re.compile(r"\(?([A-Za-z]|\d{1,2})[.)]?")


def check_column(name: str, value: Any, example: Example) -> None:
    """Raises DataError if the row would be misread without this one of `REFUSED_COLUMNS`."""
    kind = plain(name)
    if kind in UNSUPPORTED_INPUTS:
        matters = not is_empty(value)
    elif kind in _OPTIONS:
        matters = _lacks_options(example, value)
    elif kind == "loss_mask":
        matters = not all(map(flag_of, _leaves(value)))
    else:
        matters = bool(list(_leaves(value)))
    if matters:
        raise DataError(
            f"{quoted(name)} {REFUSED_COLUMNS[kind]}. If the row makes sense without it, pass --data_columns {kind}="
        )


def _lacks_options(example: Example, value: Any) -> bool:
    answer = example.chosen.content.strip() if example.chosen else ""
    if not _POINTER.fullmatch(answer):
        return False
    options = [str(option).strip() for option in _leaves(value)]
    if answer.isdecimal() and answer in options:  # the option itself
        return False
    prompt = "\n".join(turn.content for turn in example.prompt)
    return not all(option in prompt for option in options)


def _leaves(value: Any) -> Iterator[Any]:
    """The values that a cell holds at any depth, also if it is JSON text. False is one of them."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = written_value(value) or value
    if isinstance(value, Mapping) or is_list(value):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif value is False or not is_empty(value):
        yield value
