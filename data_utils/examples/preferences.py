"""Which of a row's answers is the better one: by scores, by a winner's name or by a signed preference."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from data_utils.errors import DataError, quoted
from data_utils.examples.cells import is_list, number_of, plain, text_of, written_value
from data_utils.examples.columns import Column, Values

RANKING_ROLES = frozenset({"answer_a", "score_a", "score_b", "completions"})
_TIES = ("tie", "tied", "draw", "equal", "same", "both", "both_good", "=", "a=b")
_BOTH_BAD = ("tie_(bothbad)", "tie_(both_bad)", "bothbad", "both_bad", "neither")
_SIDE = re.compile(r"(?:(?:model|response|answer|output|completion|conversation|option|assistant)_?)?(\w+?)(?:\.0)?")
_SIDE_WORDS = {"a": -1, "first": -1, "left": -1, "b": 1, "second": 1, "right": 1}
_TEXT_KEYS = ("response", "completion", "output", "answer", "text", "content")
_SCORE_KEYS = ("overall_score", "fine_grained_score", "score", "rating", "reward")


class Ranked(NamedTuple):
    """A row's better and worse answer, as its cells have them."""

    chosen: Any = None
    rejected: Any = None
    tied: bool = False
    both_bad: bool = False


def ranked(values: Values, roles: Mapping[str, Column]) -> Ranked:
    """For a row that fills any of `RANKING_ROLES`."""
    if "completions" in values:
        return _best_and_worst(values["completions"], str(roles["completions"]))

    def number(role: str) -> float | None:
        return number_of(values[role], str(roles[role])) if role in values else None

    def needed(role: str) -> float:
        if (found := number(role)) is None:
            raise DataError(f"{quoted(roles[role])} is empty")
        return found

    if "answer_a" not in values:
        first = number("score_a")
        second = number("score_b")
        return Ranked(values.get("chosen"), values.get("rejected"), first is not None and first == second)
    both_bad = False
    if "winner" in values:
        winner = (text_of(values["winner"], str(roles["winner"])) or "").strip()
        both_bad = plain(winner) in _BOTH_BAD
        lean: float = 0 if both_bad else _lean(winner, values, roles)
    elif "preference" in values:
        lean = needed("preference")
    else:
        first = needed("score_a")
        second = needed("score_b")
        lean = (second > first) - (second < first)
    if lean > 0:
        return Ranked(values["answer_b"], values["answer_a"])
    return Ranked(values["answer_a"], values["answer_b"], lean == 0, both_bad)


def without_turn_lists(values: Values) -> Values:
    """Chatbot Arena's tables have each prompt and answer as a JSON list, with an item for each exchange."""
    try:
        lists = {role: values[role] for role in ("prompt", "answer_a", "answer_b")}
        lists = {role: json.loads(cell) if isinstance(cell, str) else cell for role, cell in lists.items()}
    except (KeyError, ValueError, RecursionError):
        return values
    if not all(isinstance(items, list) and items and not isinstance(items[0], dict) for items in lists.values()):
        return values
    if any(len(items) > 1 for items in lists.values()):
        raise DataError("its two sides differ before their last turns, and a pair is two answers to one dialogue")
    return values | {role: items[0] for role, items in lists.items()}


def _lean(winner: str, values: Values, roles: Mapping[str, Column]) -> int:
    """-1 if the first answer wins, 1 if the second does, and 0 for a tie."""
    first, second = (plain(str(roles[role])) for role in ("answer_a", "answer_b"))
    sides = _SIDE_WORDS | {first: -1, second: 1} | dict.fromkeys(_TIES, 0)
    # A number counts from 0 or from 1, and only the columns' own names say which.
    if first[-1].isdecimal() and second[-1].isdecimal() and first[-1] != second[-1]:
        sides |= {first[-1]: -1, second[-1]: 1}
    name = plain(winner) if len(winner) < 100 else ""
    side = _SIDE.fullmatch(name)
    if (lean := sides.get(name, sides.get(side[1]) if side else None)) is not None:
        return lean
    for role, lean in (("answer_a", -1), ("answer_b", 1)):
        if winner and isinstance(values[role], str) and winner == values[role].strip():
            return lean
    raise DataError(
        f"{quoted(roles['winner'])} must name the better of {quoted(roles['answer_a'])} and "
        f"{quoted(roles['answer_b'])} as A, B or tie, not {quoted(winner)} (--data_columns winner= ignores it)"
    )


def _best_and_worst(completions: Any, column: str) -> Ranked:
    """Of a list of scored answers, as in UltraFeedback. Any other list is only a column for reward functions."""
    if isinstance(completions, str):
        completions = written_value(completions)
    if not is_list(completions) or not all(isinstance(each, Mapping) for each in completions):
        return Ranked()
    answers = [{plain(str(name)): value for name, value in each.items() if value is not None} for each in completions]
    best = Ranked()
    for key in _SCORE_KEYS:
        scored = [
            (score, text)
            for answer in answers
            if (score := number_of(answer.get(key), f"{column}.{key}")) is not None
            and (text := next((answer[name] for name in _TEXT_KEYS if name in answer), "")) != ""
        ]
        scored.sort(key=lambda each: -each[0])
        if len(scored) > 1:
            return Ranked(scored[0][1], scored[-1][1], scored[0][0] == scored[-1][0])
        if scored and best.chosen is None:
            best = Ranked(scored[0][1])
    return best
