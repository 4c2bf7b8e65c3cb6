"""math-verify works out whatever it is given, so a policy could hand it the question. This tells such answers."""

import re
from collections import Counter
from fractions import Fraction

_FRACTION = re.compile(r"\\[dt]?frac\s*(\{[^{}]*\}|\w)\s*(\{[^{}]*\}|\w)")
_LAYOUT = re.compile(r"\\(?:left|right|q?quad|rm|in)(?![a-z])|\\[ ;:{}]")
_TIMES = re.compile(r"\\(?:times|cdot)(?![a-z])|\u00d7")
_TOKEN = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\\[a-zA-Z]+|[^\s{}$%]")
_NAMED = re.compile(r"\A\s*\\?[a-zA-Z]+\s*=")
_RATIO = re.compile(r"(?:[-(] )*(\d{1,99}(?:\.\d{1,99})?) [/:] (?:- )?([1-9]\d{0,99})(?: \))?")
_SCIENTIFIC = re.compile(r"(?:- )?(?:\d(?:\.\d+)? \* )?10 \^ (?:- )?\d+")
_OPERATION = re.compile(r"[*/^!|]|\S [-+] |\d \D*\d|\\(?!circ|deg)[a-z]|s q r t")
_ARITHMETIC = re.compile(r"\*|[^(^/] [-+] |\\div|\d (?:\( |x )?\d")


def is_copied(answer: str, gold: str, question: str) -> bool:
    """Whether it is a formula from the question, and not just the reference in another order or a plain fraction."""
    tokens = _tokens(_NAMED.sub("", answer))
    text = " ".join(tokens)
    if not _OPERATION.search(text) or Counter(tokens) <= Counter(_tokens(gold)):
        return False
    if (ratio := _RATIO.fullmatch(text)) and str(_value(ratio)) == "/".join(ratio.groups()):  # in lowest terms
        return False
    return f" {text} " in f" {' '.join(_tokens(question))} "


def is_calculation(answer: str, question: str) -> bool:
    """Where a number is wanted: a sum or a product, or any other operation on a number of the question's."""
    tokens = _tokens(answer)
    text = " ".join(tokens)
    ratio = _RATIO.fullmatch(text)
    is_fraction = ratio and _value(ratio).denominator > 1
    if is_fraction or _SCIENTIFIC.fullmatch(text) or not _OPERATION.search(text):
        return False
    numbers = {token for token in tokens if token[0].isdigit()}
    return bool(_ARITHMETIC.search(text) or numbers.intersection(_tokens(question)))


def _value(ratio: re.Match[str]) -> Fraction:
    return Fraction(ratio[1]) / int(ratio[2])


def _tokens(latex: str) -> list[str]:
    """The same for the usual spellings of one formula."""
    text = _TIMES.sub("*", _LAYOUT.sub(" ", _FRACTION.sub(r" \1/\2 ", latex)))
    return [token.replace(",", "") or token for token in _TOKEN.findall(text)]
