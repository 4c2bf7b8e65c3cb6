"""Finds the final answer in a text. One is taken, so a text gains nothing by naming many."""

import re
from itertools import pairwise
from typing import NamedTuple

from data_utils.tokenization.control_tokens import THINK, THINK_END

_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"\\boxed +([^\s{$]+)")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?:(.+)\Z|([-$\d][\d.,/%]*)[ \t]*$)", re.MULTILINE)
_ANNOUNCEMENT = re.compile(r"(?<!find the )(?<!get the )\banswer(?: is\b[*:\s]*|\**\s*[:=][*\s]*)", re.IGNORECASE)
_SENTENCE = re.compile(r"(?:\\\[.{1,999}?\\\]|\$\$[^$]+\$\$|(?![.!?]\s)[^\n])*+", re.DOTALL)
_JOINER = re.compile(r"(?:[\s,;$*?|.]|(?<=\n)-|\\[(), ]|\\text\{|\}|\b(?:and|or|maybe|perhaps)\b)*", re.IGNORECASE)


class Span(NamedTuple):
    start: int
    end: int
    text: str  # without its delimiters


def after_reasoning(text: str) -> str:
    """Empty if the reasoning never ends."""
    return text.rpartition(THINK_END)[2].partition(THINK)[0].strip()


def boxed(text: str) -> str | None:
    """What the last box holds. Boxes in a row are one answer, a list. An empty one quotes the instruction."""
    boxes = [box for box in _boxes(text) if box.text.strip()]
    boxes = boxes or [Span(*found.span(), found[1]) for found in _BARE_BOX.finditer(text)]
    return as_list(lists_of(boxes, text)[-1]) if boxes else None


def tagged(text: str) -> str | None:
    """What the last <answer> tags hold, or what follows GSM8K's ####."""
    before, closing, _ = text.rpartition("</answer>")
    if closing and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    marks = _HASHES.findall(text)
    return "".join(marks[-1]).strip() if marks else None


def announced(text: str) -> str | None:
    """The rest of the last sentence with "answer is" or "answer:"."""
    *before, rest = _ANNOUNCEMENT.split(text)
    return sentence[0] if before and (sentence := _SENTENCE.match(rest)) else None


def lists_of(spans: list[Span], text: str) -> list[list[Span]]:
    """Groups the spans that only punctuation, spaces, "and" or "or" part."""
    lists = [spans[:1]] if spans else []
    for previous, span in pairwise(spans):
        if _JOINER.fullmatch(text, previous.end, span.start):
            lists[-1].append(span)
        else:
            lists.append([span])

    def parted(values: list[Span]) -> list[list[Span]]:
        """Two around a full stop end one sentence and begin the next."""
        has_stop = len(values) == 2 and "." in text[values[0].end : values[1].start]
        return [values[:1], values[1:]] if has_stop else [values]

    return [part for values in lists for part in parted(values)]


def as_list(spans: list[Span]) -> str:
    """Their texts, parted by commas and without repeats."""
    return ", ".join(dict.fromkeys(span.text.strip() for span in spans))


def _boxes(text: str) -> list[Span]:
    """In one pass, however many are left open. Of nested boxes the innermost counts."""
    boxes: list[Span] = []
    opened: list[re.Match[str]] = []
    for found in _BOX_OR_BRACE.finditer(text):
        if found["box"] or found[0] == "{":
            opened.append(found)
        elif found[0] == "}" and opened:
            opening = opened.pop()
            if opening["box"] and not (boxes and boxes[-1].start > opening.start()):
                boxes.append(Span(opening.start(), found.end(), text[opening.end() : found.start()]))
    return boxes
