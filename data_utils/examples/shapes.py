"""Makes an example of a row whose columns have been given their roles."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from data_utils.errors import DataError, listed, printable, quoted
from data_utils.examples.columns import Column, plain
from data_utils.examples.conversation import (
    ColumnNames,
    Dialogue,
    Example,
    Turn,
    is_list,
    make_example,
    message_turns,
    text_of,
    within_limit,
)

Row = Mapping[str, Any]
_DIALOGUE_ROLES = ("messages", "prompt", "chosen", "rejected", "answer_a", "answer_b")
_WRITTEN_MESSAGES = re.compile(r"""\[?\s*\{\s*(["'])(?:role|from|content|value)\1\s*:""")


class Shape:
    """How to read every row that has these columns."""

    def __init__(self, names: Sequence[str], roles: Mapping[str, Column]) -> None:
        self.names, self._roles = names, roles
        self.main = next(roles[role] for role in ("messages", "prompt", "text", "chosen") if role in roles)
        self._labels = ColumnNames(
            str(self.main),
            str(roles.get("chosen", roles.get("answer_a", "chosen"))),
            str(roles.get("rejected", roles.get("answer_b", "rejected"))),
        )
        # A lone answer stays among the extra columns: for a reward function it is the reference.
        spent = [self.main, *(roles[role] for role in ("chosen", "rejected") if "rejected" in roles)]
        self._extra = [name for name in names if Column(name) not in spent]

    def __str__(self) -> str:
        used = {column.name for column in self._roles.values()}
        others = [name for name in self.names if name not in used]
        text = printable(" ".join(f"{role}={column}" for role, column in self._roles.items()))
        return f"read as {'plain text, ' if 'text' in self._roles else ''}{text}" + (
            f"; not trained on: {listed(others)}" if others else ""
        )

    def has_main_column_of(self, other: "Shape") -> bool:
        return plain(self.main.name) == plain(other.main.name)

    def extra_columns(self, row: Row) -> dict[str, Any]:
        return {name.strip(): row[name] for name in self._extra}

    def has_messages(self, row: Row) -> bool:
        values = self.values(row)
        main = next((values[role] for role in ("messages", "prompt", "chosen") if role in values), None)
        return is_list(main) or isinstance(main, Mapping)

    def values(self, row: Row) -> dict[str, Any]:
        values = {role: column.read(row) for role, column in self._roles.items()}
        for role, value in values.items():
            if isinstance(value, str) and _WRITTEN_MESSAGES.match(value) and role in _DIALOGUE_ROLES:
                values[role] = _written_messages(value)
        return values

    def example(self, values: Mapping[str, Any]) -> Example:
        if "text" in values:
            return within_limit(Example((), text=self._text(values, "text")))
        chosen, rejected, tied = self._ranked(values)
        prompt = self._prompt(values)
        if is_list(prompt):
            prompt = message_turns(prompt, self._labels.prompt)
            if prompt and prompt[-1].role == "assistant" and ("messages" in values or "chosen" not in values):
                # The dialogue's own last turn is the answer, unless a column has one to take its place.
                prompt, chosen = prompt[:-1], prompt[-1].content if chosen in (None, "") else chosen
        if values.get("desirable") is not None and str(values["desirable"]).strip().lower() == "false":
            chosen = None
        example = make_example(prompt, chosen, rejected, self._labels)
        if "messages" in values and "chosen" not in values and example.chosen is None:
            example = example._replace(unanswered=any(turn.role == "assistant" for turn in example.prompt))
        if not example.prompt and example.chosen and not values.keys() & {"prompt", "messages"}:
            raise DataError(
                f"no prompt was found among the columns {listed(self.names)}, and {quoted(self.main)} is not a whole "
                "dialogue. Name it with --data_columns prompt=COLUMN"
            )
        if opening := self._opening(values, example.prompt):
            example = within_limit(example._replace(prompt=opening + example.prompt))
        return example._replace(rejected=None, tied=True) if tied else example

    def _text(self, values: Mapping[str, Any], role: str) -> str:
        return (text_of(values[role], str(self._roles[role])) or "") if role in values else ""

    def _prompt(self, values: Mapping[str, Any]) -> Any:
        prompt = values.get("messages", values.get("prompt"))
        if isinstance(prompt, Mapping) and "messages" in prompt:  # OpenAI's preference format
            prompt = prompt["messages"]
        if "messages" in values and not is_list(prompt):
            if prompt not in (None, "", "[]"):
                raise DataError(f"{quoted(self.main)} must be a list of messages; in a table, written as JSON")
            return []
        passages = values.get("context")
        if isinstance(passages, list) and all(isinstance(passage, str) for passage in passages):
            context = "\n\n".join(text_of(passage, "context") or "" for passage in passages)
        else:
            context = self._text(values, "context")
        if context.strip():
            if is_list(prompt):
                raise DataError(f"{quoted(self._roles['context'])} cannot be added to a prompt that is a dialogue")
            instruction = self._text(values, "prompt")
            return f"{instruction}\n\n{context}" if instruction.strip() else context
        return prompt

    def _opening(self, values: Mapping[str, Any], prompt: Dialogue) -> Dialogue:
        """The turns that come ahead of the prompt: a system column, and earlier questions with their answers."""
        if not any(turn.content.strip() for turn in prompt):
            return ()
        system = self._text(values, "system")
        turns = [Turn("system", system)] if system.strip() and prompt[0].role != "system" else []
        if history := values.get("history"):
            column = str(self._roles["history"])
            if isinstance(history, str) or not is_list(history):
                raise DataError(
                    f"{quoted(column)} must be a list of [question, answer] pairs (--data_columns history= ignores it)"
                )
            for entry in history:
                if is_list(entry) and len(entry) == 2:
                    texts = [text_of(text, column) or "" for text in entry]
                    turns += [Turn("user", texts[0]), Turn("assistant", texts[1])]
                else:
                    turns += message_turns([entry], column)
        return tuple(turns)

    def _ranked(self, values: Mapping[str, Any]) -> tuple[Any, Any, bool]:
        """The better answer, the worse, and whether their scores are tied."""
        first, second = self._score(values, "score_a"), self._score(values, "score_b")
        if "answer_a" not in values:
            return values.get("chosen"), values.get("rejected"), first is not None and first == second
        if first is None or second is None:
            raise DataError(f"{quoted(self._roles['score_a' if first is None else 'score_b'])} is empty")
        better, worse = ("answer_a", "answer_b") if first >= second else ("answer_b", "answer_a")
        return values[better], values[worse], first == second

    def _score(self, values: Mapping[str, Any], role: str) -> float | None:
        text = self._text(values, role).strip()
        try:
            return None if not text or math.isnan(score := float(text)) else score
        except ValueError:
            raise DataError(f"{quoted(self._roles[role])} must be a number such as 4.5, not {quoted(text)}") from None


def _written_messages(text: str) -> Any:
    """Messages in a cell: JSON, or Python's notation as pandas and `datasets` export them. Other text stays text."""
    if not re.search(r"""["'](role|from)["']\s*:""", text) or not re.search(r"""["'](content|value)["']\s*:""", text):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        # NumPy puts line breaks, not commas, between the items. Inside a string they are escaped.
        return ast.literal_eval(re.sub(r"}\s*\n\s*\{", "}, {", text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise DataError(f"{quoted(text, 30)} looks like messages, but is neither JSON nor Python's notation") from None
