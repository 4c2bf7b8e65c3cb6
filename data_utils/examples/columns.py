"""Gives each column of a row its role, by the user's word or by its usual name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import DataError, did_you_mean, listed, quoted
from data_utils.examples.cells import is_list, plain
from data_utils.examples.refused_columns import REFUSED_COLUMNS

Values = dict[str, Any]  # a row's cells, by role

# A role's usual names, in ranks. A column of an earlier rank wins; two of one rank are ambiguous.
_USUAL_NAMES = {
    "messages": ["messages conversations conversation"],
    "prompt": ["prompt", "instruction question query problem", "input"],
    "context": ["input context"],
    "system": ["system system_prompt"],
    "history": ["history"],
    "tools": ["tools", "functions"],
    "chosen": [
        "chosen chosen_response response_chosen preferred_output",
        "completion",
        "response output",
        "solution",
        "answer",
    ],
    "rejected": ["rejected rejected_response response_rejected non_preferred_output", "rejected_messages"],
    "answer_a": ["answer_0"],
    "answer_b": ["answer_1"],
    "score_a": ["score_0", "score_chosen chosen_score chosen_rating"],
    "score_b": ["score_1", "score_rejected rejected_score rejected_rating"],
    "winner": [],
    "preference": [],
    "completions": ["completions"],
    "tool_calls": ["tool_calls", "answers"],
    "reasoning": ["reasoning_content", "reasoning", "thinking", "complex_cot"],
    "desirable": ["desirable", "kto_tag", "label"],
    "weight": ["weight"],
    "is_correct": ["is_correct"],
    "text": ["text"],
}
ROLES = tuple(_USUAL_NAMES)
_ROLE_SYNONYMS = {"completion": "chosen", "response": "chosen", "answer": "chosen", "label": "desirable"}
_OF_A_LONE_ANSWER = ("tool_calls", "reasoning", "desirable", "weight", "is_correct")
_KNOWN_NAMES = {name for ranks in _USUAL_NAMES.values() for rank in ranks for name in rank.split()}
# These are as likely to be a title or a value as a header.
_KNOWN_NAMES -= {
    "label",
    "tools",
    "functions",
    "completions",
    "answers",
    "reasoning",
    "thinking",
    "desirable",
    "weight",
}
_KNOWN_NAMES |= {"response_a", "response_b", "conversation_a", "conversation_b", "response1", "response2"}
USUAL_PROMPT_NAMES = " ".join([*_USUAL_NAMES["messages"], *_USUAL_NAMES["prompt"], *_USUAL_NAMES["chosen"]]).split()
_EXAMPLE = "--data_columns prompt=COLUMN chosen=COLUMN"
_PAIRED_NAME = re.compile(r"(response|answer|output|completion|conversation)(_?)(a|0|1)")
_NEXT_SUFFIXES = {"a": ("b", "c"), "0": ("1", "2"), "1": ("2", "3")}
_OUTRANK_TWO_ANSWERS = {"completion", "response", "output", *_USUAL_NAMES["rejected"][0].split()}
_OUTRANK_ATTEMPT = {"chosen", *_OUTRANK_TWO_ANSWERS, *_USUAL_NAMES["messages"][0].split()}
# What may say which of two answers is the better one, in order.
_VERDICT_NAMES = {
    "preference": "overall_preference preference_strength",
    "winner": "winner better_response_id preference preferred better choice chosen label",
}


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
    """`--data_columns`. It applies to tables that have a column for each of its roles; others go by usual names.

    `has_tasks`: an environment reads the rows, so they need no prompt, and a context may be what its tools look up.
    """

    def __init__(self, given: Mapping[str, str] | Sequence[str] = (), has_tasks: bool = False) -> None:
        self.has_tasks = has_tasks
        self.paths: dict[str, list[str]] = {}
        self.unfilled: list[str] = []  # the roles that `ROLE=` keeps from every column
        pairs = [f"{role}={path}" for role, path in given.items()] if isinstance(given, Mapping) else given
        for pair in pairs:
            role, equals, path = pair.partition("=")
            role = _ROLE_SYNONYMS.get(plain(role), plain(role))
            is_ignored = role in REFUSED_COLUMNS and not path.strip()
            if not equals or not (role in ROLES or is_ignored):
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
        return " ".join(pairs + [f"{role}=" for role in self.unfilled] + ["(tasks)"] * self.has_tasks)

    def known_columns(self, names: Sequence[str]) -> int:
        """How many of these names have a use, by which a table's header is found."""
        return len({plain(name) for name in names if len(name) < 200} & self._known)

    def applies_to(self, names: Sequence[str]) -> bool:
        """Whether these columns fill every role that is mapped."""
        return bool(self.paths) and len(self.mapped(names)) == len(self.paths)

    def settles(self, names: Sequence[str]) -> bool:
        """Whether the user has said how to read these columns, so that the rows are taken as they stand."""
        return self.applies_to(names)

    def why_not(self, names: Sequence[str]) -> str:
        """A sentence on the first mapped column that is missing."""
        path = next(paths[0] for role, paths in self.paths.items() if role not in self.mapped(names))
        return f"--data_columns names {quoted(path)}, which is not among {listed(names)}.{did_you_mean(path, names)}"

    def assign(self, names: Sequence[str], table_names: Sequence[str]) -> dict[str, Column]:
        """The column of each role that a row fills. A mapped column that its table has and it lacks reads as null."""
        roles = self.mapped(table_names) | self.mapped(names) if self.applies_to(table_names) else {}
        if not roles and self.applies_to(names):
            raise DataError("--data_columns fits this row, but none of the first in its file. Move such a row up")
        roles |= self._two_answers(roles, names)
        roles |= self._attempt(roles, names)
        for role, ranks in _USUAL_NAMES.items():
            if role not in roles and role not in self.unfilled and _is_wanted(role, roles, names):
                free = [name for name in names if all(name != column.name for column in roles.values())]
                if "messages" in roles:  # beside a dialogue, these are references for a reward function
                    free = [name for name in free if plain(name) not in ("answer", "solution")]
                if role == "tool_calls" and ("tools" not in roles or roles.keys() & {"chosen", "messages"}):
                    free = [name for name in free if plain(name) != "answers"]  # only xLAM's are calls
                if (found := _usual_column(role, ranks, free)) is not None:
                    roles[role] = Column(found)
        if "answer_a" in roles and "context" not in self.unfilled and not roles.keys() & {"messages", "prompt"}:
            context = first_present(["context"], names)  # HelpSteer3's name for the dialogue
            roles |= {"prompt": context} if context else {}
        if roles.keys() & {"rejected", "answer_a", "completions"}:  # mapped for another file of a blend
            roles = {role: column for role, column in roles.items() if role not in ("reasoning", "tool_calls")}
        if self.has_tasks:
            roles = self._for_environment(roles)
        self._check(roles, names)
        return roles

    def unsupported(self, names: Sequence[str], roles: Mapping[str, Column]) -> list[str]:
        """The columns that may make a row bad for a model, as they cannot be honoured."""
        refused = set(REFUSED_COLUMNS)
        if "text" in roles:
            refused &= {"loss_mask"}
        settled = {*self.unfilled, *(plain(column.name) for column in roles.values())}
        return [name for name in names if plain(name) in refused and plain(name) not in settled]

    def _for_environment(self, roles: dict[str, Column]) -> dict[str, Column]:
        if not (roles.keys() & {"messages", "prompt", "text", "rejected", "answer_a"} or self.paths):
            return {"prompt": Column("prompt")}  # it reads as empty
        is_shown = "context" in self.paths or plain(str(roles.get("prompt"))) == "instruction"
        return {role: column for role, column in roles.items() if is_shown or role != "context"}

    def _attempt(self, roles: Mapping[str, Column], names: Sequence[str]) -> dict[str, Column]:
        """s1K's reasoning leads to its "attempt", and not to its "solution"."""
        found = {}
        for role, name in (("reasoning", "thinking_trajectories"), ("chosen", "attempt")):
            column = first_present([name], names)
            if column is None or role in self.unfilled or roles.get(role, column) != column:
                return {}
            found[role] = column
        has_other_answer = roles.keys() & {"text", "answer_a", "messages"} or _OUTRANK_ATTEMPT & {*map(plain, names)}
        return {} if has_other_answer and "chosen" not in roles else found

    def _two_answers(self, roles: Mapping[str, Column], names: Sequence[str]) -> dict[str, Column]:
        """The roles of columns such as response_a and response_b, if another column says which is better."""
        taken = {column.name for column in roles.values()}
        free = {plain(name): Column(name) for name in names if name not in taken}
        has_own_answer = bool(free.keys() & _OUTRANK_TWO_ANSWERS) and "answer_a" not in roles
        if has_own_answer or roles.keys() & {"chosen", "rejected", "text"} or "answer_a" in self.unfilled:
            return {}
        found, suffixes = ({}, "ab") if "answer_a" in roles else _paired_columns(free)
        if not found and "answer_a" not in roles:
            return {}
        if not roles.keys() & {"score_a", "winner", "preference"}:
            verdict = _verdict_columns(free, suffixes, self.unfilled)
            if not verdict:
                return {}
            found |= verdict
        return {role: column for role, column in found.items() if role not in roles}

    def _check(self, roles: Mapping[str, Column], names: Sequence[str]) -> None:
        has_verdict = roles.keys() >= {"score_a", "score_b"} or roles.keys() & {"winner", "preference"}
        if "answer_a" in roles and not ("answer_b" in roles and has_verdict):
            raise DataError(
                "answer_a needs an answer_b, and a winner, a preference, or a score_a and a score_b. "
                "Name them with --data_columns"
            )
        if "answer_a" not in roles and roles.keys() & {"winner", "preference"}:
            raise DataError("a winner or a preference needs an answer_a and an answer_b. Name them with --data_columns")
        if "rejected" in roles and not roles.keys() & {"chosen", "messages"}:
            raise DataError(f'no "chosen" beside "rejected" among the columns {listed(names)}. Name it with {_EXAMPLE}')
        holds_dialogues = plain(str(roles.get("chosen"))) == "chosen" or "answer_a" in roles
        if not roles.keys() & {"messages", "prompt", "text"} and not holds_dialogues:
            if self.paths and not self.applies_to(names):
                raise DataError(self.why_not(names).rstrip("."))
            if not (self.paths and "chosen" in roles):
                raise DataError(f"no prompt was found among the columns {listed(names)}. Name it with {_EXAMPLE}")

    def mapped(self, names: Sequence[str]) -> dict[str, Column]:
        """The roles that the mapping alone gives these columns."""
        found = {role: first_present(paths, names) for role, paths in self.paths.items()}
        return {role: column for role, column in found.items() if column is not None}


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
    if role in _OF_A_LONE_ANSWER:  # beside a pair, a "reasoning" is the judge's
        has_answer = roles.keys() & {"chosen", "messages", "prompt" if role == "tool_calls" else "tool_calls"}
        return bool(has_answer) and not roles.keys() & {"rejected", "answer_a", "completions"}
    if role == "completions":
        return "prompt" in roles and not roles.keys() & {"chosen", "answer_a"}
    if role == "tools":
        return bool(roles.keys() & {"messages", "prompt", "answer_a"}) or "chosen" in map(plain, names)
    if role in ("chosen", "answer_a"):
        return not roles.keys() & {"chosen", "answer_a"}
    if role == "answer_b":
        return "answer_a" in roles
    if role in ("score_a", "score_b"):
        return bool(roles.keys() & {"rejected", "answer_a"}) and not roles.keys() & {"winner", "preference"}
    if role == "text":
        return not roles.keys() & {"messages", "prompt", "chosen", "answer_a"}
    return True


def _paired_columns(free: Mapping[str, Column]) -> tuple[dict[str, Column], str]:
    """Two answers whose names differ in their last character, and those two characters."""
    for name in sorted(free):
        if parts := _PAIRED_NAME.fullmatch(name):
            stem = name[:-1]
            second, third = _NEXT_SUFFIXES[parts[3]]
            if stem + third in free:  # the options of a multiple-choice question
                break
            if stem + second in free:
                return {"answer_a": free[name], "answer_b": free[stem + second]}, parts[3] + second
    return {}, ""


def _verdict_columns(free: Mapping[str, Column], suffixes: str, unfilled: Sequence[str]) -> dict[str, Column]:
    """The two answers' scores, or else the column that names the better one."""
    for stem in () if "score_a" in unfilled else ("score_", "score", "rating_", "rating", "winner_model_"):
        first, second = (stem + suffix for suffix in suffixes)
        if first in free and second in free:
            return {"score_a": free[first], "score_b": free[second]}
    for role, usual in _VERDICT_NAMES.items():
        if role not in unfilled and (name := next((name for name in usual.split() if name in free), None)):
            return {role: free[name]}
    return {}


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
