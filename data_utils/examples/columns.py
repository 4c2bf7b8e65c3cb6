"""Decides which column plays which part in a row: by the user's word, else by the names that are usual."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from data_utils.errors import DataError, did_you_mean, listed, quoted
from data_utils.examples.conversation import is_list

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


class Column(NamedTuple):
    name: str
    inside: tuple[str, ...] = ()  # keys and positions within its value

    def __str__(self) -> str:
        return ".".join([self.name.strip(), *self.inside])

    def read(self, row: Mapping[str, Any]) -> Any:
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
        return len({plain(name) for name in names if len(name) < 200} & self._known)

    def applies_to(self, names: Sequence[str]) -> bool:
        return bool(self.paths) and len(self.mapped(names)) == len(self.paths)

    def why_not(self, names: Sequence[str]) -> str:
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
    for path in paths:
        first, *inside = _steps(path)
        for wanted, steps in ((path, []), (first, inside)):
            found = [name for name in names if name == wanted] or [
                each for each in names if plain(each) == plain(wanted)
            ]
            if found:
                return Column(found[0], tuple(steps))
    return None
