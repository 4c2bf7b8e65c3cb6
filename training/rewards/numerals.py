"""Ways to write a number that can be read in two ways, or that math-verify would misread."""

import re
from decimal import Decimal

_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_MAGNITUDE = re.compile(
    r"(?<![\d.,])(\d[\d,]{0,20}(?:\.\d{1,20})?)[ ~]*(?:\\text\{ ?)?(" + "|".join(_POWERS) + r")\b((?<=\w)\})?",
    re.IGNORECASE,
)
# Three digits after a lone comma are a thousands' group, unless the whole part is 0 or has groups of its own.
_DECIMAL_COMMA = re.compile(
    r"(?<![\d.,])(?:(\d{1,3}(?:\.\d{3}){1,6}|0),(\d+)|(\d+),(\d{1,2}|\d{4,}))(?!\d|[.,]\d)",
)
_DECIMAL = re.compile(r"\W{0,3}\d+\.\d+\W{0,3}")


def with_magnitudes(text: str) -> str:
    """With "1.5 million" in digits."""

    def in_digits(found: re.Match[str]) -> str:
        number = Decimal(found[1].replace(",", "")).scaleb(_POWERS[found[2].lower()])
        return f"{number:f}" + (found[3] if found[3] and "\\text" not in found[0] else "")

    return _MAGNITUDE.sub(in_digits, text)


def names_magnitude(question: str) -> bool:
    """Then a reference may count in millions, and leave the word out."""
    return any(word in question.lower() for word in _POWERS)


def with_decimal_points(text: str) -> str:
    """With "3,5" and "1.234,5" as 3.5 and 1234.5."""
    return _DECIMAL_COMMA.sub(lambda found: f"{(found[1] or found[3]).replace('.', '')}.{found[2] or found[4]}", text)


def is_decimal(text: str) -> bool:
    """Whether it is one number with a decimal point, perhaps with a sign or a currency."""
    return _DECIMAL.fullmatch(text.strip()) is not None
