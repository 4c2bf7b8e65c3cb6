"""Text from models and data, made fit for a terminal."""

import textwrap
import unicodedata
from collections.abc import Iterator
from itertools import zip_longest

from data_utils.errors import CONTROLS, harmless

_GUTTER = " | "


def harmless_json(line: str) -> str:
    """The same JSON, with escapes for the control characters that JSON lets stand."""
    return CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def side_by_side(left: str, right: str, width: int) -> Iterator[str]:
    column = max(20, (width - len(_GUTTER)) // 2)
    for first, second in zip_longest(_wrapped(left, column), _wrapped(right, column), fillvalue=""):
        yield (first + " " * (column - _cells(first)) + _GUTTER + second).rstrip()


def _wrapped(text: str, width: int) -> Iterator[str]:
    for paragraph in harmless(text).split("\n"):
        has_wide_characters = _cells(paragraph) > len(paragraph)
        yield from textwrap.wrap(paragraph, width // 2 if has_wide_characters else width) or [""]


def _cells(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text if not unicodedata.combining(each))
