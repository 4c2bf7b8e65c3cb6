"""A record -> an `Example`: gives each column its role, by the user's word or its usual name, and reads the row."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from data_utils.errors import DataError, did_you_mean, listed, printable, quoted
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

Values = dict[str, Any]  # a row's cells, by role

# A role's usual names, in ranks. A column of an earlier rank wins; two of one rank are ambiguous.
_USUAL_NAMES = {
    "messages": ["messages conversations conversation"],
    "prompt": ["prompt", "instruction question query problem", "input"],
    "context": ["input context"],
    "system": ["system system_prompt"],
    "history": ["history"],
    "chosen": [
        "chosen chosen_response response_chosen preferred_output",
        "completion",
        "response output answer solution",
    ],
    "rejected": ["rejected rejected_response response_rejected non_preferred_output"],
    "answer_a": ["answer_0"],
    "answer_b": ["answer_1"],
    "score_a": ["score_0", "score_chosen chosen_score chosen_rating"],
    "score_b": ["score_1", "score_rejected rejected_score rejected_rating"],
    "desirable": ["label"],
    "text": ["text"],
}
ROLES = tuple(_USUAL_NAMES)
_KNOWN_NAMES = {name for ranks in _USUAL_NAMES.values() for rank in ranks for name in rank.split()} - {"label"}
USUAL_PROMPT_NAMES = " ".join([*_USUAL_NAMES["messages"], *_USUAL_NAMES["prompt"], *_USUAL_NAMES["chosen"]]).split()
_EXAMPLE = "--data_columns prompt=COLUMN chosen=COLUMN"
_DIALOGUE_ROLES = ("messages", "prompt", "chosen", "rejected", "answer_a", "answer_b")
_WRITTEN_MESSAGES = re.compile(r"""\[?\s*\{\s*(["'])(?:role|from|content|value)\1\s*:""")


class Column(NamedTuple):
    """A column, or a place inside its value."""

    name: str
    inside: tuple[str, ...] = ()  # keys and positions within its value

    def __str__(self) -> str:
        return ".".join([self.name.strip(), *self.inside])

    def read(self, row: Mapping[str, Any]) -> Any:
        """Its value in a row; None where the row has none."""
        value: Any = row.get(self.name)
        for step in self.inside:
            if isinstance(value, Mapping) and step in value:
                value = value[step]
            elif is_list(value) and step.isdecimal():
                value = value[int(step)] if int(step) < len(value) else None
            elif value is not None:
                raise DataError(f"{quoted(self)} cannot be followed: there is no {quoted(step)} in that place")
        return value


class ColumnMapping:
    """`--data_columns`. It applies to tables that have a column for each of its roles; others go by usual names."""

    def __init__(self, given: Mapping[str, str] | Sequence[str] = ()) -> None:
        self.paths: dict[str, list[str]] = {}
        self.unfilled: list[str] = []  # the roles that `ROLE=` keeps from every column
        pairs = [f"{role}={path}" for role, path in given.items()] if isinstance(given, Mapping) else given
        for pair in pairs:
            role, equals, path = pair.partition("=")
            role = {"completion": "chosen", "response": "chosen", "answer": "chosen"}.get(plain(role), plain(role))
            if role not in ROLES or not equals:
                raise DataError(
                    f"--data_columns takes ROLE=COLUMN, not {quoted(pair)}. The roles are {', '.join(ROLES)}."
                )
            if path.strip():
                self.paths.setdefault(role, []).append(path)
            else:
                self.unfilled.append(role)
        wanted = [path for paths in self.paths.values() for path in paths]
        self._known = _KNOWN_NAMES | {plain(name) for path in wanted for name in (path, _steps(path)[0])}

    def __str__(self) -> str:
        pairs = [f"{role}={path}" for role, paths in self.paths.items() for path in paths]
        return " ".join(pairs + [f"{role}=" for role in self.unfilled])

    def known_columns(self, names: Sequence[str]) -> int:
        """How many of these names have a use, by which a table's header is found."""
        return len({plain(name) for name in names if len(name) < 200} & self._known)

    def applies_to(self, names: Sequence[str]) -> bool:
        """Whether these columns fill every role that is mapped."""
        return bool(self.paths) and len(self.mapped(names)) == len(self.paths)

    def why_not(self, names: Sequence[str]) -> str:
        """A sentence on the first mapped column that is missing."""
        path = next(paths[0] for role, paths in self.paths.items() if role not in self.mapped(names))
        return f"--data_columns names {quoted(path)}, which is not among {listed(names)}.{did_you_mean(path, names)}"

    def assign(self, names: Sequence[str], table_names: Sequence[str]) -> dict[str, Column]:
        """The column of each role that a row fills. A mapped column that its table has and it lacks reads as null."""
        roles = self.mapped(table_names) | self.mapped(names) if self.applies_to(table_names) else {}
        if not roles and self.applies_to(names):
            raise DataError("--data_columns fits this row, but none of the first in its file. Move such a row up")
        for role, ranks in _USUAL_NAMES.items():
            if role not in roles and role not in self.unfilled and _is_wanted(role, roles, names):
                free = [name for name in names if all(name != column.name for column in roles.values())]
                if "messages" in roles:  # beside a dialogue, these are references for a reward function
                    free = [name for name in free if plain(name) not in ("answer", "solution")]
                if (found := _usual_column(role, ranks, free)) is not None:
                    roles[role] = Column(found)
        if "answer_a" in roles and not roles.keys() >= {"answer_b", "score_a", "score_b"}:
            raise DataError("answer_a needs an answer_b, a score_a and a score_b. Name them with --data_columns")
        if "rejected" in roles and "chosen" not in roles:
            raise DataError(f'no "chosen" beside "rejected" among the columns {listed(names)}. Name it with {_EXAMPLE}')
        if not roles.keys() & {"messages", "prompt", "text"} and plain(str(roles.get("chosen"))) != "chosen":
            if self.paths and not self.applies_to(names):
                raise DataError(self.why_not(names).rstrip("."))
            if not (self.paths and "chosen" in roles):
                raise DataError(f"no prompt was found among the columns {listed(names)}. Name it with {_EXAMPLE}")
        return roles

    def mapped(self, names: Sequence[str]) -> dict[str, Column]:
        """The roles that the mapping alone gives these columns."""
        found = {role: first_present(paths, names) for role, paths in self.paths.items()}
        return {role: column for role, column in found.items() if column is not None}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name, without the differences that people make in typing it."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _is_wanted(role: str, roles: Mapping[str, Column], names: Sequence[str]) -> bool:
    """Whether a role can still play a part beside those that are filled."""
    if "text" in roles:
        return False
    if role in ("messages", "prompt"):
        return not roles.keys() & {"messages", "prompt"}
    if role in ("context", "history"):
        # A "prompt" beside an "instruction" has been rendered from it and its input already.
        is_rendered = plain(str(roles.get("prompt"))) == "prompt" and "instruction" in map(plain, names)
        return "prompt" in roles and not is_rendered
    if role == "desirable":
        return plain(str(roles.get("chosen"))) == "completion" and "rejected" not in roles
    if role in ("chosen", "answer_a"):
        return not roles.keys() & {"chosen", "answer_a"}
    if role == "answer_b":
        return "answer_a" in roles
    if role in ("score_a", "score_b"):
        return bool(roles.keys() & {"rejected", "answer_a"})
    if role == "text":
        return not roles.keys() & {"messages", "prompt", "chosen"}
    return True


def _usual_column(role: str, ranks: Sequence[str], names: Sequence[str]) -> str | None:
    for rank in ranks:
        found = [name for name in names if plain(name) in rank.split()]
        if len(found) > 1:
            raise DataError(
                f"the columns {listed(found)} could each be the {role}. Choose with --data_columns {role}=COLUMN"
            )
        if found:
            return found[0]
    return None


def _steps(path: str) -> list[str]:
    return re.sub(r"\[(\d+)]", r".\1", path.strip()).split(".")


def first_present(paths: Iterable[str], names: Sequence[str]) -> Column | None:
    """The first of `paths` that is among `names`: exactly, else whatever its case and spacing."""
    for path in paths:
        first, *inside = _steps(path)
        for wanted, steps in ((path, []), (first, inside)):
            similar = [name for name in names if plain(name) == plain(wanted)]
            if similar:
                return Column(wanted if wanted in similar else similar[0], tuple(steps))
    return None


class Shape:
    """How to read every row that has these columns, once they have their roles."""

    def __init__(self, names: Sequence[str], roles: Mapping[str, Column]) -> None:
        self.names = names
        self.main = next(roles[role] for role in ("messages", "prompt", "text", "chosen") if role in roles)
        self._roles = roles
        self._dialogue_role = next((role for role in ("messages", "prompt", "chosen") if role in roles), "")
        self._labels = ColumnNames(
            str(self.main),
            str(roles.get("chosen", roles.get("answer_a", "chosen"))),
            str(roles.get("rejected", roles.get("answer_b", "rejected"))),
        )
        # A lone answer stays among the other columns: for a reward function it is the reference.
        spent = [self.main, *(roles[role] for role in ("chosen", "rejected") if "rejected" in roles)]
        self._other_columns = [name for name in names if Column(name) not in spent]

    def __str__(self) -> str:
        used = {column.name for column in self._roles.values()}
        others = [name for name in self.names if name not in used]
        text = printable(" ".join(f"{role}={column}" for role, column in self._roles.items()))
        return f"read as {'plain text, ' if 'text' in self._roles else ''}{text}" + (
            f"; not trained on: {listed(others)}" if others else ""
        )

    def example(self, row: Mapping[str, Any], tidy: Callable[[Values], Values] | None = None) -> Example:
        """`tidy` may mend the row's values first."""
        values = {role: column.read(row) for role, column in self._roles.items()}
        for role, value in values.items():
            if isinstance(value, str) and _WRITTEN_MESSAGES.match(value) and role in _DIALOGUE_ROLES:
                values[role] = _written_messages(value)
        if tidy:
            values = tidy(values)
        if "text" in values:
            example = within_limit(Example((), text=self._text(values, "text")))
        else:
            example = self._conversation(values)
        dialogue = values.get(self._dialogue_role)
        as_messages = not isinstance(dialogue, str) and (is_list(dialogue) or isinstance(dialogue, Mapping))
        columns = {name.strip(): row[name] for name in self._other_columns}
        return example._replace(columns=columns, as_messages=as_messages) if columns or as_messages else example

    def _conversation(self, values: Values) -> Example:
        chosen, rejected, tied = self._ranked(values)
        prompt = self._prompt(values)
        if is_list(prompt):
            prompt = message_turns(prompt, self._labels.prompt)
            if prompt and prompt[-1].role == "assistant" and ("messages" in values or "chosen" not in values):
                # The dialogue's own last turn is the answer, unless a column has one to take its place.
                chosen = prompt[-1:] if chosen in (None, "") else chosen
                prompt = prompt[:-1]
        is_unwanted = "desirable" in values and str(values["desirable"]).strip().lower() == "false"
        example = make_example(prompt, None if is_unwanted else chosen, rejected, self._labels)
        if "messages" in values and "chosen" not in values and example.chosen is None:
            example = example._replace(unanswered=any(turn.role == "assistant" for turn in example.prompt))
        if not example.prompt and example.chosen_text and not values.keys() & {"prompt", "messages"}:
            raise DataError(
                f"no prompt was found among the columns {listed(self.names)}, and {quoted(self.main)} is not a whole "
                "dialogue. Name it with --data_columns prompt=COLUMN"
            )
        if opening := self._opening(values, example.prompt):
            example = within_limit(example._replace(prompt=opening + example.prompt))
        if is_unwanted:
            with suppress(DataError):  # no phase needs this answer, so it cannot make the row bad
                if answer := make_example(prompt, chosen, None).chosen:
                    example = example._replace(chosen=answer._replace(wanted=False))
        return example._replace(tied=True) if tied else example

    def _text(self, values: Values, role: str) -> str:
        return (text_of(values[role], str(self._roles[role])) or "") if role in values else ""

    def _prompt(self, values: Values) -> Any:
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

    def _opening(self, values: Values, prompt: Dialogue) -> Dialogue:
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

    def _ranked(self, values: Values) -> tuple[Any, Any, bool]:
        """The better answer, the worse, and whether their scores are tied."""
        first = self._score(values, "score_a")
        second = self._score(values, "score_b")
        if "answer_a" not in values:
            return values.get("chosen"), values.get("rejected"), first is not None and first == second
        if first is None or second is None:
            raise DataError(f"{quoted(self._roles['score_a' if first is None else 'score_b'])} is empty")
        if first < second:
            return values["answer_b"], values["answer_a"], False
        return values["answer_a"], values["answer_b"], first == second

    def _score(self, values: Values, role: str) -> float | None:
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
