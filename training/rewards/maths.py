"""Whether a text gives the same answer as a reference. Plain numbers and words need no math-verify."""

import re
import unicodedata
from fractions import Fraction

from training.rewards.final_answer import Span, announced, as_list, boxed, lists_of, tagged
from training.rewards.numerals import is_decimal, names_magnitude, with_decimal_points, with_magnitudes
from training.rewards.unworked import is_calculation, is_copied
from training.rewards.verifier import are_equivalent

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|[1-9]\d{0,2}(?: \d{3})+(?!\d)|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)[€£¥$]?(?P<value>{_DECIMAL})(?: ?/ ?(?P<divisor>\d+)(?!\.?\d))?(?P<percent> ?(?:%|percent\b))?"
)
_VALUE = re.compile(
    r"\$\$(?P<display>[^$]+)\$\$|\\\[(?P<bracket>(?s:.){1,999}?)\\\]|\\\((?P<inline>.{1,999}?)\\\)"
    r"|\$(?P<dollar>[^\s$](?:[^$\n]*[^\s$])?)\$(?!\d)|(?P<fraction>-?\\[dt]?frac\{\d+\}\{\d+\})"
    rf"|(?<![a-zA-Z\d_{{.])(?<![a-z]\^)(?>(?P<number>{_NUMBER.pattern}))(?![xyz]\b|\\[a-z])"
)
_OPERATOR_BEFORE = re.compile(
    r"(?:[+*/^\u00d7\u00f7]|(?:[\d)]|\b[a-z]) ?-|\d ?x|\\(?:times|cdot|div)|sqrt\(|\d:(?! )) ?\Z"
)
_OPERATOR_AFTER = re.compile(r" ?(?:[-+*/^x\u00d7\u00f7] ?[\d(]|=|\\(?:times|cdot|div)|:\d)")
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox|boldsymbol|underline)\s*\{([^{}]*)\}")
_MATHS_WORD = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\b(?:sqrt|sin|cos|tan|log|exp|and)\b")
_WORD = re.compile(r"[^\W\d_]{3}|[^\W\d_]{2} [^\W\d_]|\b(?:is|be)\b|[\u3040-\u9fff]")
_SIGN_OF_MATHS = re.compile(r"[\d\\+*^=<>\u221e]|\b[a-z] ?[-/] ?[a-z]\b")
_DATE_OR_NAME = re.compile(
    r"\d{4}-\d\d-\d\d.*|\d\d?/\d\d?/\d{2,4}|[A-Z][a-zA-Z]*\d[a-zA-Z\d]*|[A-Z][a-zA-Z]{2,}[ -]\d+"
)
_ROOT = re.compile(r"\u221a(\w+|\([^()]*\))")
_VULGAR_FRACTION = re.compile(r"[\u00bc-\u00be\u2150-\u215e]")
_MIXED_NUMBER = re.compile(
    r"(?<![\d.,/^_])(\d{1,9})(?: ([1-9]\d{0,8})/(\d{1,9})(?!\.?\d)"
    r"| ?\\[dt]?frac(?:\{(\d{1,9})\}\{(\d{1,9})\}|(\d)(\d)))"
)
_FRACTION = re.compile(r"\A(-?) ?\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))(?= ?%?\Z)")
_CHOICE = re.compile(r"\A(?:\\[a-z]+\{ ?\([A-E]\)[ \\]*\}|\([A-E]\))[ \\~]*(?=[-\d]|\\[dt]?frac)")
_NAMED_UNIT = r"(?:\\(?:text|textrm|mathrm|mbox) ?\{(?![ie]\})[^{}\d]*(?:\^\d)?\}|(?<= )(?:[a-z]{3,}|[ckm]?m|ft|kg)\b)"
_UNIT = re.compile(
    rf"(?<=[\d}}])(?:(?:[ ~/]|\\[ ;]|\\cdot)*+"
    rf"(?:\^\{{?\\circ\}}?|\u00b0|{_NAMED_UNIT}(?:/[a-z]+)?(?:\^\{{?-?\d\}}?)?)){{1,4}}\Z"
)
_UNKNOWN = re.compile(r"\A([a-zA-Z]) ?= ?")
_EQUALS = re.compile(r"(?<![<>!])=(?![^{}]*\})")
_SEVERAL = re.compile(r",(?!\d{3})|;|\b(?:and|or)\b")
_COPULA = re.compile(r"\b(?:is|are|was)\b:?")
_SPELLINGS = {
    "\u2212": "-",
    "\u03c0": "\\pi ",
    "{,}": ",",
    ",\\!": ",",
    "\\!": "",
    "\\,": " ",
    "\\%": "%",
    "\\$": "",
    "\\displaystyle": "",
    "\\bf ": "",
}
_LONGEST = 2000  # characters of a final answer


def is_same_answer(text: str, reference: str, question: str = "") -> bool:
    """Either may be a bare answer or a worked solution."""
    text = _respelt(text)
    reference = _respelt(reference)
    readings = [(with_magnitudes(text), with_magnitudes(reference))]
    if names_magnitude(question):
        readings.append((text, reference))
    if is_decimal(with_decimal_points(reference)):
        readings.append((with_magnitudes(with_decimal_points(text)), with_decimal_points(reference)))
    return any(_is_same(*both, question) for both in dict.fromkeys(readings))


def _is_same(text: str, reference: str, question: str) -> bool:
    statement = _statement(reference)
    gold = None if _is_text(statement) else _value(reference, is_formula_expected=True)
    if gold is None or _is_text(gold):
        given = _statement(text)
        last_line = given.rpartition("\n")[2]
        return _plain(gold or statement) in {_plain(each) for each in (given, last_line, _COPULA.split(last_line)[-1])}
    expected = _NUMBER.fullmatch(_quantity(_UNKNOWN.sub("", gold))) if len(gold) <= _LONGEST else None
    answer = _value(text, is_formula_expected=not _NUMBER.fullmatch(gold))
    if answer is None or len(answer) > _LONGEST:
        return False
    if answer == gold:
        return True
    question = _respelt(question)
    if is_copied(_quantity(answer), gold, question):
        return False
    if not expected:
        return _unspaced(answer) == _unspaced(gold) or are_equivalent(gold, answer)
    if len({found[1] for found in map(_UNKNOWN.match, (gold, answer)) if found}) > 1:
        return False
    result = answer if _SEVERAL.search(answer) else _result(answer, has_point="." in expected["value"])
    if number := _NUMBER.fullmatch(result):
        is_division = number["divisor"] and is_calculation(result, question)
        return not is_division and _is_same_number(number, expected)
    if all(map(_NUMBER.fullmatch, answer.split(", "))) or is_calculation(result, question):
        return False
    return are_equivalent(gold, answer)


def _result(latex: str, has_point: bool) -> str:
    """The last side of an equation. Of a number and its rounding, the one that is written as the reference is."""
    exact, *rounded = map(_quantity, _EQUALS.split(latex)[-1].split("\\approx"))
    return rounded[-1] if rounded and (has_point or not _NUMBER.fullmatch(exact)) else exact


def _quantity(latex: str) -> str:
    """Without a choice's letter before it and a unit after it, and with a fraction as `_NUMBER` reads it."""
    latex = _UNIT.sub("", _CHOICE.sub("", latex.strip()))
    return _FRACTION.sub(r"\1\2\3/\4\5", _TEXT_COMMAND.sub(r"\1", latex).strip())


def _unspaced(latex: str) -> str:
    return "".join(_TEXT_COMMAND.sub(r"\1", latex).split())


def _improper(mixed: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, filter(None, mixed.groups()))
    return rf"\frac{{{whole * denominator + numerator}}}{{{denominator}}}" if numerator < denominator else mixed[0]


def _respelt(text: str) -> str:
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = _VULGAR_FRACTION.sub(lambda found: " " + unicodedata.normalize("NFKC", found[0]), text)
    text = _MIXED_NUMBER.sub(_improper, text.replace("\u2044", "/"))
    text = _ROOT.sub(r"\\sqrt{\1}", text)
    return _BOLD.sub("", text).replace("**", "^").strip()


def _statement(text: str) -> str:
    """The part of a text that gives its answer."""
    box = boxed(text)
    return (tagged(text) or announced(text) or text) if box is None else box


def _value(text: str, is_formula_expected: bool) -> str | None:
    """A number or LaTeX. Without a box or a mark, it is the last one in the text."""
    if (box := boxed(text)) is not None:
        return _bare(box)
    mark = tagged(text)
    statement = mark or announced(text)
    for part in filter(None, (statement, mark or text)):
        bare = _bare(part)
        # A sum that is only repeated from the question must not pass for its result.
        may_be_formula = is_formula_expected or "\\" in bare
        if may_be_formula and "\n" not in bare and "$" not in bare and not _is_prose(bare):
            return bare
        spans = [Span(*found.span(), _bare(found[found.lastgroup or 0])) for found in _VALUE.finditer(part)]
        lists = lists_of(spans, part)
        for values in lists if part is statement else lists[-1:]:
            if not _is_operand(values, part):
                return as_list(values)
    return None


def _is_operand(values: list[Span], text: str) -> bool:
    start = values[0].start
    return bool(_OPERATOR_BEFORE.search(text, max(0, start - 8), start) or _OPERATOR_AFTER.match(text, values[-1].end))


def _bare(text: str) -> str:
    """Without the delimiters of LaTeX and a full stop."""
    text = text.strip().removesuffix(".")
    for opening, closing in (("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")):
        if text.startswith(opening) and text.endswith(closing) and opening not in text[len(opening) : -len(closing)]:
            return text[len(opening) : -len(closing)].strip().removesuffix(".")
    return text


def _is_prose(text: str) -> bool:
    return bool(_WORD.search(_MATHS_WORD.sub("1", _TEXT_COMMAND.sub("", text))))


def _is_text(answer: str) -> bool:
    """A name, a choice's letter or a date, whose letters math-verify would multiply."""
    answer = _TEXT_COMMAND.sub(r"\1", answer)
    return not _SIGN_OF_MATHS.search(answer) or bool(_DATE_OR_NAME.fullmatch(answer))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", _TEXT_COMMAND.sub(r"\1", _bare(text))).casefold()
    return " ".join(text.split()).strip(" .!\"'()*$\u3002") or text


def _is_same_number(first: re.Match[str], second: re.Match[str]) -> bool:
    """As in math-verify, a decimal counts to six places, and 50% is both 50 and 0.5."""
    has_point = any("." in number["value"] for number in (first, second))
    for one in _readings(first, second):
        for other in _readings(second, first):
            if one == other or (has_point and abs(one - other) <= min(Fraction(1, 2 * 10**6), abs(other) / 10**4)):
                return True
    return False


def _readings(number: re.Match[str], beside: re.Match[str]) -> list[Fraction]:
    divisor = int(number["divisor"] or 1)
    if not divisor:
        return []
    value = Fraction(number["sign"] + re.sub("[, ]", "", number["value"])) / divisor
    return [value, value / 100] if number["percent"] and not beside["percent"] else [value]
