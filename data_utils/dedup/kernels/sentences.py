"""Finds where a text's sentences open, and which of them ask for something."""

from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup.kernels import characters as char
from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels import lexicon as words
from data_utils.dedup.kernels.folded_text import Text, class_at, code_at
from data_utils.dedup.kernels.forms import ASKS, OPENS, OPENS_LINE, add_flags, flags_in
from data_utils.dedup.kernels.hashing import U64, Array, inner, mix, signed
from data_utils.dedup.kernels.lexicon import is_listed
from data_utils.dedup.kernels.structure import mark_structure

_WRAPPED = 120  # characters; between lines that are no longer, a break may stand inside a sentence
_BLANK = char.SPACE << 28 | ord(" ")
_ROLE = tuple(b"you are ")
_LONGEST_REQUEST = 80  # tokens of a paragraph


@inner
def describe(text: Text, tokens: Array, lexicon: Array, forms: Array) -> int:
    """Fills in the forms of a text's tokens, and returns its traits."""
    _mark_words(text.folded, text.sums, text.starts[: text.size + 1], text.ends, text.skips, forms)
    traits = mark_structure(text, forms)
    marks, is_labelled = _mark_sentences(text, tokens, lexicon, forms)
    if is_labelled:
        traits = traits & ~form.PROSE | form.LABELLED
    if is_labelled or (text.size and _has_request_at_an_edge(forms, text.size)):
        traits |= form.TASK
    return traits | signed(marks >> U64(32 + form.MARKS_SHIFT)) << form.MARKS_SHIFT


@inner
def _mark_words(folded: Array, sums: Array, starts: Array, ends: Array, skips: Array, forms: Array) -> None:
    """What each token shows by itself."""
    skip = len(starts) - 2
    following = U64(starts[-1])
    is_word_next = False
    for token in range(len(starts) - 2, -1, -1):
        start = U64(starts[U64(token)])
        end = U64(ends[U64(token)])
        entry = folded[start]
        total = np.uint32(sums[end] - sums[start])
        first = np.uint32(sums[start + U64(1)] - sums[start]) >> 24
        flags = form.LONG_WORD * ((end - start >= U64(5)) | (entry >> 28 == char.UNSPACED))
        flags |= form.CAPITAL * first | form.LOWER * ((first == 0) & char.has_case(entry))
        if total >> 24 > first:
            flags |= form.INNER_CAPITAL | form.ALL_CAPITALS * (U64(total >> 24) == end - start)
        forms[U64(token)] = flags | total << form.DETAIL_SHIFT
        is_word = entry >> 28 <= char.UNSPACED
        is_joined = following - end == U64(folded[end] == _BLANK)
        skip = skip if is_joined & is_word & is_word_next else token
        skips[U64(token)] = skip
        following = start
        is_word_next = is_word


class _Nesting(NamedTuple):
    """Within brackets or quotation marks, no sentence opens."""

    depth: int
    in_quotes: bool


class _Gap(NamedTuple):
    """What stands between a token and the one before."""

    start: int
    end: int
    stop: int  # its question mark, or else its last stop; 0 for none
    breaks: int
    may_end: bool  # a sentence, by its stop
    has_pause: bool
    has_colon: bool
    is_indented: bool


@inner
def _mark_sentences(text: Text, tokens: Array, lexicon: Array, forms: Array) -> tuple[Any, bool]:
    """Also returns a hash of the marks that are no punctuation, and whether a question has a label."""
    forms[0] |= OPENS
    marks = U64(0)
    nesting = _Nesting(0, False)
    opening = asked = 0
    is_labelled = in_question = commands = wonders = False
    answer = text.size
    token = -1
    while token < text.size:
        token = text.skips[U64(token)] + 1 if token >= 0 else 0
        start = text.ends[U64(token - 1)] if token else 0
        end = text.starts[U64(token)]
        is_blank = end == start or (end == start + 1 and text.folded[U64(start)] >> 28 == char.SPACE)
        if is_blank and 0 < token < text.size:
            continue
        gap, nesting = _read_gap(text.folded, start, end, nesting)
        marks = _with_marks(marks, text.folded, gap, token)
        if token and _may_follow_a_label(text, forms, gap, token):
            if gap.has_colon and is_listed(lexicon, words.QUESTION_LABEL, tokens[token - 1]):
                is_labelled = in_question = True
                answer = text.size
                continue
            answer = token if is_listed(lexicon, words.ANSWER_LABEL, tokens[token - 1]) else answer
        if gap.stop == ord("?"):  # whether or not a sentence can be shown to open here
            add_flags(forms, max(opening, asked), token, ASKS)
            asked = token
        ends_paragraph = token > 0 and _ends_a_paragraph(text, tokens, lexicon, forms, gap, token)
        if ends_paragraph or (token and gap.may_end and _ends_a_sentence(text, tokens, lexicon, forms, token)):
            points = is_listed(lexicon, words.POINTER, tokens[token - 1]) or (token == text.size and gap.has_colon)
            if commands or in_question or points or (wonders and not gap.stop):
                add_flags(forms, opening, token, ASKS)
            opening = token
            commands = wonders = False
            in_question &= not gap.breaks
            nesting = _Nesting(0, False) if ends_paragraph else nesting
            if token < text.size:
                forms[token] |= OPENS | form.INTRODUCED * gap.has_colon
        if token < text.size and (token == opening or gap.has_pause or gap.stop or gap.breaks):
            is_command, is_question = _opens_a_request(text, tokens, lexicon, forms, gap, token, opening)
            commands |= is_command
            wonders |= is_question
    add_flags(forms, answer, text.size, form.ANSWERS)
    return marks, is_labelled


@inner
def _read_gap(folded: Array, start: int, end: int, nesting: _Nesting) -> tuple[_Gap, _Nesting]:
    depth, in_quotes = nesting
    stop = breaks = 0
    may_end = has_pause = has_colon = is_indented = False
    for at in range(start, end):
        kind = folded[at] >> 28
        code = code_at(folded, at)
        if kind == char.NEWLINE:
            breaks += code != ord("\r") or code_at(folded, at + 1) != ord("\n")
            is_indented = class_at(folded, at + 1) == char.SPACE and class_at(folded, at + 2) == char.SPACE
        elif kind == char.STOP:
            stop = code if stop != ord("?") else stop
            may_end |= not depth and not in_quotes and code > 127
        elif code in (ord('"'), 0x201C, 0x201D, 0x201E, 0xAB, 0xBB):  # languages differ in which one opens
            in_quotes = not in_quotes
        elif code in (ord("("), ord("["), 0x300C):
            depth += 1
        elif code in (ord(")"), ord("]"), 0x300D):
            depth = max(depth - 1, 0)
        has_pause |= code in (ord(","), ord(":"), ord(";"))
        has_colon |= code == ord(":")
        is_blank = kind >= char.NEWLINE or class_at(folded, at + 1) == char.UNSPACED
        may_end |= stop != 0 and is_blank and not depth and not in_quotes and not has_pause
    return _Gap(start, end, stop, breaks, may_end, has_pause, has_colon, is_indented), _Nesting(depth, in_quotes)


@inner
def _with_marks(marks: Any, folded: Array, gap: _Gap, token: int) -> Any:
    for at in range(gap.start, gap.end):
        mark = _mark_at(folded, at) if folded[at] >> 28 < char.NEWLINE else 0
        if mark:
            marks = mix(marks + U64(mark) + (U64(token) << U64(32)))
    return marks


@inner
def _ends_a_paragraph(text: Text, tokens: Array, lexicon: Array, forms: Array, gap: _Gap, token: int) -> bool:
    if token == text.size or gap.breaks != 1:
        return token == text.size or gap.breaks > 1
    is_lower = forms[token] & form.LOWER != 0
    if (forms[token - 1] | forms[token]) & form.CODE or (gap.stop and gap.is_indented and not is_lower):
        return True
    if not gap.stop:
        goes_on = forms[token - 1] & form.LOWER != 0 and is_listed(lexicon, words.FUNCTION, tokens[token - 1])
        if is_lower or (goes_on and not gap.has_colon):
            return False
    return _is_unwrapped(text, gap.start, gap.end)


@inner
def _opens_a_request(
    text: Text, tokens: Array, lexicon: Array, forms: Array, gap: _Gap, token: int, opening: int
) -> tuple[bool, bool]:
    """Whether the clause opens with a command, and whether with a question's word. `opening` is its sentence's."""
    if forms[token] & form.LITERAL:
        return False, False
    is_led_in = gap.has_colon or not opening or is_listed(lexicon, words.LEAD_IN, tokens[opening])
    is_main_clause = token == opening or (gap.has_pause and is_led_in)
    is_polite = forms[token] & form.LONG_WORD != 0 and is_listed(lexicon, words.FILLER, tokens[token])
    verb = token + (is_polite and token + 1 < text.size)
    may_command = is_main_clause or not (gap.has_pause or forms[token] & form.LOWER)
    commands = may_command and is_listed(lexicon, words.IMPERATIVE, tokens[verb])
    commands |= class_at(text.folded, gap.end) == char.UNSPACED and is_listed(lexicon, words.IMPERATIVE, tokens[token])
    commands |= not token and text.size > 1 and _opens_a_role(text.folded)
    may_wonder = is_main_clause or (gap.breaks > 0 and gap.stop != 0)
    return commands, may_wonder and is_listed(lexicon, words.INTERROGATIVE, tokens[token])


@inner
def _is_unwrapped(text: Text, start: int, end: int) -> bool:
    """Whether the line on either side of a gap is longer than wrapped ones are."""
    before = after = 0
    while before <= _WRAPPED and before < start and text.folded[start - before - 1] >> 28 != char.NEWLINE:
        before += 1
    while (
        before <= _WRAPPED
        and after <= _WRAPPED
        and end + after < text.length
        and text.folded[end + after] >> 28 != char.NEWLINE
    ):
        after += 1
    return max(before, after) > _WRAPPED


@inner
def _mark_at(folded: Array, at: int) -> int:
    """0 for a sentence's own punctuation. All quotation marks are the same, but after a digit."""
    code = code_at(folded, at)
    before = class_at(folded, at - 1)
    if code in (ord(","), ord("."), ord("?"), ord("!"), ord(":"), ord(";")):
        after = at + 1
        lowest = char.STOP if code == ord(",") else char.BRACKET
        while after < at + 4 and lowest <= class_at(folded, after) <= char.PUNCTUATION:
            after += 1
        ends = class_at(folded, after) >= char.NEWLINE or char.UNSPACED in (before, class_at(folded, after))
        return 0 if ends and (before < char.NEWLINE or code != ord(".")) else code
    is_quote = code in (ord("'"), ord('"')) or 0x2018 <= code <= 0x201F
    if (is_quote or code == ord("-")) and before <= char.MARK and class_at(folded, at + 1) == char.LETTER:
        return 0
    if is_quote:
        return code if before == char.DIGIT else ord('"')
    return code if code < 128 and code != ord("`") else 0


@inner
def _opens_a_role(folded: Array) -> bool:
    """Whether the text starts with "You are", as an instruction to a model does."""
    at = 0
    while at < len(_ROLE) and code_at(folded, at) == _ROLE[at]:
        at += 1
    return at == len(_ROLE)


@inner
def _may_follow_a_label(text: Text, forms: Array, gap: _Gap, token: int) -> bool:
    """A label opens a line or a sentence, or follows markup, and ends with a colon, a bracket or its line."""
    if not (gap.has_colon or gap.breaks or code_at(text.folded, gap.start) == ord("]")):
        return False
    before = class_at(text.folded, text.starts[token - 1] - 1)
    return forms[token - 1] & (OPENS | OPENS_LINE) != 0 or char.UNSPACED <= before <= char.BRACKET


@inner
def _ends_a_sentence(text: Text, tokens: Array, lexicon: Array, forms: Array, token: int) -> bool:
    """Whether the stop before `token` is not that of an abbreviation, an initial or an item's number."""
    if forms[token] & form.LOWER:
        return False
    last = token - 1
    if code_at(text.folded, text.ends[last]) != ord("."):
        return True
    kind = class_at(text.folded, text.starts[last])
    size = text.ends[last] - text.starts[last]
    if kind == char.DIGIT:
        return not forms[last] & (OPENS | OPENS_LINE) or size > 3
    is_short = kind == char.LETTER and (size == 1 or (size <= 4 and forms[last] & form.CAPITAL != 0))
    if not is_short and not is_listed(lexicon, words.ABBREVIATION, tokens[last]):
        return True
    return size > 3 and text.ends[token] - text.starts[token] > 1 and is_listed(lexicon, words.FUNCTION, tokens[token])


@inner
def _has_request_at_an_edge(forms: Array, count: int) -> bool:
    """In the first or last sentence, or paragraph if that is short."""
    first = 1
    while first < min(count, _LONGEST_REQUEST) and not forms[first] & OPENS_LINE:
        first += 1
    last = count - 1
    while last > max(count - _LONGEST_REQUEST, 0) and not forms[last] & OPENS_LINE:
        last -= 1
    first = first if first < _LONGEST_REQUEST else 1
    last = last if count - last < _LONGEST_REQUEST else count - 1
    return bool((flags_in(forms, 0, first) | flags_in(forms, last, count)) & ASKS)
