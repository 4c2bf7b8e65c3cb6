"""The reasoning and the tool calls that a row has in columns of their own, beside a lone answer."""

from collections.abc import Mapping
from typing import Any

from data_utils.errors import DataError, quoted
from data_utils.examples.cells import flag_of, is_empty, is_list, plain, text_of
from data_utils.examples.columns import Column, Values
from data_utils.examples.conversation import Example, ToolCall, Turn, within_limit
from data_utils.examples.tools import tool_calls
from data_utils.readers.numerals import numbers_in

ANSWER_ROLES = frozenset({"reasoning", "tool_calls"})
_SWITCHES = ("on", "off", "enabled", "disabled", "auto", "minimal", "low", "medium", "high")


def with_answer_columns(example: Example, values: Values, roles: Mapping[str, Column]) -> Example:
    """What the answer has itself comes first: the column is then a copy."""
    answer = example.chosen or Turn("assistant", "")
    # Beside a whole trajectory, such a column lists the calls that were made in it.
    told = (*example.prompt, answer) if "messages" in values and example.chosen else (answer,)
    if "tool_calls" in values and not any("<tool_call>" in turn.text for turn in told if turn.role == "assistant"):
        answer = answer._replace(tool_calls=_calls(values["tool_calls"], roles["tool_calls"]))
    if not answer.text.strip():
        return example
    if "reasoning" in values and "</think>" not in answer.text:
        answer = answer._replace(reasoning=_reasoning(values["reasoning"], roles["reasoning"]))
    return within_limit(example._replace(chosen=answer))


def _is_setting(value: Any) -> bool:
    """Whether a cell only says if or how much the model thought or called, as Nemotron's "on" does."""
    text = str(value).strip()
    return len(text) < 20 and (text.lower() in _SWITCHES or flag_of(value) is not None or bool(numbers_in(text)))


def _reasoning(value: Any, column: Column) -> str:
    if is_empty(value) or _is_setting(value):
        return ""
    steps = value if is_list(value) else [value]
    if any(isinstance(step, Mapping) or is_list(step) for step in steps):  # a request's settings, or a rubric
        return ""
    text = "\n\n".join(filter(None, [text_of(step, str(column)) for step in steps]))
    return text.strip().removeprefix("<think>").removesuffix("</think>").strip()


def _calls(value: Any, column: Column) -> tuple[ToolCall, ...]:
    # Unlike xLAM's, most "answers" are references for a reward function.
    if _is_setting(value) or (plain(str(column)) == "answers" and "arguments" not in str(value)):
        return ()
    try:
        return tool_calls(value)
    except DataError as error:
        raise DataError(f"{quoted(column)} {error} (--data_columns tool_calls= ignores it)") from None
