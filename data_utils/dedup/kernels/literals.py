"""Hashes how the tokens of code and formulas are written."""

from typing import Any

import numpy as np

from data_utils.dedup.kernels import characters as char
from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.folded_text import Text, class_at, code_at, indentation, opens_comment, quote_after
from data_utils.dedup.kernels.forms import CODE, LITERAL, OPENS_LINE
from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, inner, mix

_NO_LAYOUT, _INDENTATION, _ALL_BLANKS = range(3)


@inner
def hash_literals(text: Text, forms: Array, is_structured: bool) -> None:
    """Gives each literal token a hash of its case, its indentation and the marks beside it."""
    folded = text.folded
    opening = code_at(folded, indentation(folded, 0, text.length)[1])
    last = text.length - 1
    while folded[last] >> 28 >= char.NEWLINE:
        last -= 1
    is_json = opening in (ord("{"), ord("[")) and code_at(folded, last) in (ord("}"), ord("]"))
    if is_json and is_structured:
        _hash_code_line(text, forms, 0, text.size, _NO_LAYOUT)
        return
    layout = _INDENTATION if _has_call(text) else _ALL_BLANKS
    token = 0
    while token < text.size:
        after = token + 1
        while after < text.size and not forms[after] & OPENS_LINE:
            after += 1
        if forms[token] & CODE:
            _hash_code_line(text, forms, token, after, layout)
        else:
            for at in range(token, after):
                if forms[at] & LITERAL:
                    _set_hash(forms, at, _marks_beside(text, at))
        token = after


@inner
def _has_call(text: Text) -> bool:
    """Where there is none, as in a shell script or a style sheet, a blank may change the meaning."""
    for token in range(text.size):
        end = text.ends[token] + (code_at(text.folded, text.ends[token]) == ord(" "))
        if code_at(text.folded, end) == ord("(") and class_at(text.folded, text.starts[token]) == char.LETTER:
            return True
    return False


@inner
def _set_hash(forms: Array, token: int, value: Any) -> None:
    forms[token] = forms[token] & form.FLAGS | LITERAL | np.uint32(mix(value) >> U64(48)) << form.DETAIL_SHIFT


@inner
def _marks_beside(text: Text, token: int) -> Any:
    """The brackets and the like of a formula, but not the punctuation of the sentence that it stands in."""
    folded = text.folded
    value = U64(0)
    at = text.starts[token]
    while at > (text.ends[token - 1] if token else 0) and folded[at - 1] >> 28 == char.BRACKET:
        at -= 1
        value = value * GOLDEN + U64(folded[at])
    for at in range(text.ends[token], text.starts[token + 1]):
        if folded[at] >> 28 >= char.NEWLINE:
            break
        is_inside = folded[at] >> 28 == char.BRACKET or class_at(folded, at + 1) <= char.BRACKET
        value = value * GOLDEN + U64(folded[at]) if is_inside else value
    return value


@inner
def _line_end(folded: Array, at: int, end: int) -> int:
    while at < end and folded[at] >> 28 != char.NEWLINE:
        at += 1
    return at


@inner
def _opens_a_word(folded: Array, at: int) -> bool:
    """Whether the blank before it parts two arguments or selectors, as in "a /b" and "a .b"."""
    return code_at(folded, at) in (ord("."), ord("/")) and class_at(folded, at + 1) == char.LETTER


@inner
def _hash_code_line(text: Text, forms: Array, first: int, after: int, layout: int) -> None:
    """Lines without a token, such as a closing bracket's, count with the line before. Comments count for nothing."""
    folded = text.folded
    at = text.starts[first]
    while at and (not first or folded[at - 1] >> 28 != char.NEWLINE):
        at -= 1
    end = text.starts[after]
    while after < text.size and folded[end - 1] >> 28 != char.NEWLINE:
        end -= 1
    for each in range(first, after):
        forms[each] &= ~LITERAL
    token = first
    value = U64(0)
    quote = 0
    opens_line = True
    while at < end:
        if opens_line:
            indent, at = indentation(folded, at, end)
            opens_line = False
            if code_at(folded, at) == ord("`") == code_at(folded, at + 2) and at < end:
                at = _line_end(folded, at, end)  # a fence is no part of its block
            if layout != _NO_LAYOUT and at < end and folded[at] >> 28 != char.NEWLINE and not opens_comment(folded, at):
                value = value * GOLDEN + U64(indent + 1)
            continue
        kind = folded[at] >> 28
        # After code, // is more often a division.
        is_remark = not quote and opens_comment(folded, at) and class_at(folded, at - 1) >= char.NEWLINE
        if is_remark and (token == first or code_at(folded, at) == ord("#")):
            at = _line_end(folded, at, end)
            continue
        if at == text.starts[token] and token < after:
            if token > first:
                _set_hash(forms, token - 1, value)
                value = U64(0)
            token += 1
        is_last_blank = kind == char.SPACE and folded[at + 1] >> 28 < char.NEWLINE and not opens_comment(folded, at + 1)
        separates = is_last_blank and (layout == _ALL_BLANKS or _opens_a_word(folded, at + 1))
        if kind < char.NEWLINE or (kind == char.SPACE and quote) or separates:
            is_capital = (text.sums[at + 1] - text.sums[at]) & 0xFF000000 != 0
            value = value * GOLDEN + U64(folded[at]) + U64(is_capital)
        opens_line = kind == char.NEWLINE
        quote = 0 if opens_line else quote_after(folded, at, quote)
        at += 1
    if token > first:
        _set_hash(forms, token - 1, value)
