"""One value of a row, read as text, as a number or as a yes or no."""

import ast
import datetime
import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from data_utils.errors import DataError, quoted
from data_utils.readers.numerals import numbers_in
from data_utils.readers.records import Unreadable
from data_utils.readers.streams import undecoded_position

WRITTEN_MESSAGES = re.compile(
    r"""\[?\s*\{\s*(["'])(?:role|from|content|value|tool_calls|reasoning_content|thinking|weight)\1\s*:"""
)
# Excel translates TRUE and FALSE. "Positive" and "negative" are left out, as they are usually a sentiment.
_YES = "true t yes y wahr vrai verdadero good desirable desired wanted thumbs_up thumbsup up upvote like liked 👍"
_NO = (
    "false f no n falsch faux falso bad undesirable undesired unwanted thumbs_down thumbsdown down downvote dislike 👎"
)
_FLAGS = {
    **dict.fromkeys(f"{_YES} chosen accept accepted correct".split(), True),
    **dict.fromkeys(f"{_NO} disliked reject rejected incorrect wrong".split(), False),
}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name, without the differences that people make in typing it."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_list(value: Any) -> bool:
    """Whether a cell holds several values, as a sequence or a NumPy array does."""
    return not isinstance(value, str | bytes) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1)


def text_of(value: Any, column: str) -> str | None:
    """A cell as text; None for null, and for the NaN or NA that pandas writes in its place."""
    if isinstance(value, str):
        if (position := undecoded_position(value)) is not None:
            raise DataError(f"{quoted(column)} holds half of a surrogate pair at character {position + 1}")
        return value
    if is_missing(value):
        return None
    if isinstance(value, Unreadable):
        raise DataError(f"{quoted(column)} {value.problem}")
    if type(value) is float:  # pandas makes floats of whole numbers in a column that has a gap
        return str(value).removesuffix(".0")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    raise DataError(f"{quoted(column)} must be text, not {type(value).__name__}")


def is_missing(value: Any) -> bool:
    """Whether a cell is null, or the NaN or NA that pandas writes in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing, also in the ways that a table spells that."""
    if isinstance(value, str):
        return value.strip().lower() in ("", "[]", "{}", "null", "none", "nan", "n/a")
    if isinstance(value, Mapping):
        return all(map(is_empty, value.values()))
    if is_list(value):
        return all(map(is_empty, value))
    return value is False or is_missing(value)


def number_of(value: Any, column: str) -> float | None:
    """A cell as a number, with a decimal point or comma; None if it is empty."""
    text = (text_of(value, column) or "").strip()
    try:
        return None if not text or math.isnan(number := float(text)) else number
    except ValueError:
        readings = numbers_in(text)
    if len(readings) > 1:
        either = " or ".join(f"{reading:g}" for reading in readings)
        raise DataError(f"{quoted(column)} has {quoted(text)}, which could be {either}. Write it as one of those")
    if not readings:
        raise DataError(f"{quoted(column)} must be a number such as 4.5, not {quoted(text)}")
    return readings[0]


def flag_of(value: Any) -> bool | None:
    """A yes or no in any usual spelling, such as true, 1, -1 or "thumbs down"; None for every other value."""
    if isinstance(value, bool):
        return value
    text = str(value).strip()
    if len(text) > 20:
        return None
    if readings := numbers_in(text):
        return {1.0: True, 0.0: False, -1.0: False}.get(readings[0])
    return _FLAGS.get(plain(text))


def written_messages(text: str) -> Any:
    """Messages in a cell: JSON, or Python's notation as pandas and `datasets` export them. Other text stays text."""
    if not re.search(r"""["'](role|from)["']\s*:""", text) or not re.search(
        r"""["'](content|value|tool_calls)["']\s*:""", text
    ):
        return text
    if (messages := written_value(text)) is None:
        raise DataError(f"{quoted(text, 30)} looks like messages, but is neither JSON nor Python's notation")
    return messages


def written_value(text: str) -> Any:
    """A list or an object in a table's cell, as JSON or in Python's notation; None for any other text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        # NumPy puts line breaks, not commas, between the items. Inside a string they are escaped.
        return ast.literal_eval(re.sub(r"}\s*\n\s*\{", "}, {", text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
