"""Whether two texts differ in what their tokens leave out: case, indentation and marks."""

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.forms import ASKS, CODE, LITERAL, flags_in
from data_utils.dedup.kernels.hashing import Array, kernel
from data_utils.dedup.kernels.lexicon import UNIT, is_listed
from data_utils.dedup.kernels.sides import (
    CONTRASTED,
    ONE_SENTENCE,
    PLAIN,
    PROMPT,
    WITNESSED,
    Judge,
    Side,
    is_function_word,
)
from data_utils.dedup.kernels.tokens import NUMBER


@kernel
def differ_in_code(own: Side, other: Side) -> bool:
    """Whether the lines of code or data are not the very same, comments and spacing aside."""
    mask = CODE | LITERAL
    first = np.flatnonzero(own.forms & mask == mask)
    second = np.flatnonzero(other.forms & mask == mask)
    if len(first) != len(second):
        return True
    for at in range(len(first)):
        is_rewritten = (own.forms[first[at]] ^ other.forms[second[at]]) >> form.DETAIL_SHIFT != 0
        if is_rewritten or own.tokens[first[at]] != other.tokens[second[at]]:
            return True
    return False


@kernel
def differ_in_writing(own: Side, other: Side, found: Array, role: int, is_copy: bool, judge: Judge) -> bool:
    """Among the tokens that agree: in their case, their indentation or the marks beside them.

    `is_copy` says that their hash was equal, which has the marks in it.
    """
    marks_tell = not len(found) and _marks_tell(own, other, role)
    if not other.traits & form.KNOWN:
        may_have_marks = own.traits >> form.MARKS_SHIFT != 0 or (role in (PLAIN, PROMPT) and own.size > 0)
        return (marks_tell and may_have_marks and not is_copy) or depends_on_writing(own, role, judge)
    if marks_tell and (own.traits ^ other.traits) >> form.MARKS_SHIFT:
        return True
    recased = telling = 0
    is_code_in_one = is_reflowed = False
    at = other_at = 0
    for number in range(len(found) + 1):
        for token in range(at, found[number, 0] if number < len(found) else len(own.tokens)):
            first = own.forms[token]
            second = other.forms[token - at + other_at]
            changed = first ^ second
            if changed:
                is_rewritten = first & second & LITERAL != 0 and changed >> form.DETAIL_SHIFT != 0
                if not changed & (CODE | form.CASE) and (is_rewritten or (first & CODE and changed & LITERAL)):
                    return True
                is_code_in_one |= changed & CODE != 0
                is_reflowed |= changed & form.OPENS_LINE != 0
                if changed & form.CASE:
                    recased += 1
                    telling += _case_tells(own, token, second, role, judge)
        if number < len(found):
            at = found[number, 1]
            other_at = found[number, 3]
    if not telling and not is_code_in_one:
        return False
    if role == CONTRASTED:
        return True
    is_restyled = (_has_one_case(own) or _has_one_case(other)) and (recased > telling or recased >= 3)
    return not is_restyled and (telling > 0 or not is_reflowed)


@kernel
def _case_tells(side: Side, token: int, other_form: int, role: int, judge: Judge) -> bool:
    """Whether the case of this token is more than a matter of style."""
    first = side.forms[token]
    either = first | other_form
    inside = form.INNER_CAPITAL | form.ALL_CAPITALS
    if role == CONTRASTED or either & LITERAL or form.INNER_CAPITAL in (first & inside, other_form & inside):
        return True
    if either & (form.OPENS | form.OPENS_LINE | form.LONG_WORD):
        return False
    is_request = role >= WITNESSED or either & ASKS != 0 or side.traits & form.TERSE != 0
    is_name = other_form & form.ALL_CAPITALS != 0 or not is_function_word(side, token, judge)
    return _is_unit(side, token, judge) or (is_request and is_name)


@kernel
def _is_unit(side: Side, token: int, judge: Judge) -> bool:
    """Whether it is a short word after a number, or joined to one."""
    if side.forms[token] & form.LONG_WORD or not side.forms[token] & (form.CASE | form.LOWER):
        return False
    if side.tokens[token] & 3 == NUMBER:
        return side.forms[token] & form.INNER_CAPITAL != 0
    return token > 0 and side.tokens[token - 1] & 3 == NUMBER and not is_function_word(side, token, judge)


@kernel
def _has_one_case(side: Side) -> bool:
    flags = flags_in(side.forms, 0, len(side.forms))
    return not flags & form.CASE or not flags & form.LOWER


@kernel
def _marks_tell(own: Side, other: Side, role: int) -> bool:
    """Whether brackets and the like may be what is asked about. In code, each token has its own."""
    if len(own.tokens) != own.size or flags_in(own.forms, 0, own.size) & flags_in(other.forms, 0, other.size) & CODE:
        return False
    return own.size <= ONE_SENTENCE or _is_request(own, role)


@kernel
def _is_request(side: Side, role: int) -> bool:
    return role >= PROMPT or (role == PLAIN and side.traits & (form.TASK | form.TERSE) != 0)


@kernel
def depends_on_writing(side: Side, role: int, judge: Judge) -> bool:
    """Whether it could differ from a text with the same tokens, of which nothing else is known."""
    is_short = side.size <= ONE_SENTENCE and role != WITNESSED
    for token in range(len(side.tokens)):
        flags = side.forms[token]
        if not flags & (form.CASE | form.LOWER):
            continue
        if flags & CODE and flags & LITERAL:
            return True
        if role == WITNESSED:
            continue
        is_letter = np.any(judge.letters == flags >> form.DETAIL_SHIFT)
        is_operand = flags & LITERAL != 0 and np.any(side.tokens[max(token - 1, 0) : token + 2] & 3 == NUMBER)
        is_variable = flags & LITERAL != 0 and (is_short or (is_operand and not flags & form.LONG_WORD))
        is_unit = _is_unit(side, token, judge) and (
            is_listed(judge.lexicon, UNIT, side.tokens[token]) or (is_short and is_letter)
        )
        is_symbol = not flags & (form.OPENS | form.LONG_WORD) and (is_letter or flags & form.INNER_CAPITAL != 0)
        is_asked = role >= PROMPT or (flags & ASKS != 0 and _is_request(side, role))
        if is_variable or is_unit or (is_symbol and is_asked and not is_function_word(side, token, judge)):
            return True
    return False
