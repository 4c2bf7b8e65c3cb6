"""Tells code, data and formulas from prose, by their signs. Only text that is shown to be sentences counts as prose."""

from typing import Any, NamedTuple

import numpy as np

from data_utils.dedup.kernels import characters as char
from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.forms import CODE, LITERAL, OPENS_LINE, add_flags
from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, inner, mix, signed

_SENTENCE_RUN = 5  # words with nothing but blanks between them
_LONG_RUN = 16  # more than any statement has
_TOKENS_PER_SIGN = 6
_TOKENS_PER_CELL = 3
_STRUCTURED_SHARE = 0.3
_TAB = 4
_NOTHING, _SIGN, _SEPARATOR = range(3)


class Text(NamedTuple):
    """One text, folded and split. The arrays are longer than it is."""

    folded: Array
    sums: Array  # see `characters.fold`
    length: int  # in characters
    starts: Array  # of its tokens, in folded characters; after the last comes the text's length
    ends: Array
    size: int  # in tokens
    skips: Array  # from each token, the first that is not a word with just a blank after it


@inner
def code_at(folded: Array, at: int) -> int:
    return signed(folded[at] & char.CODE_POINT) if at >= 0 else ord(" ")


@inner
def class_at(folded: Array, at: int) -> int:
    return signed(folded[at] >> 28) if at >= 0 else char.SPACE


@inner
def mark_structure(text: Text, forms: Array) -> int:
    """Flags the tokens that open lines, and those of code and formulas. Returns the length of the longest line."""
    folded = text.folded
    at = token = 0
    longest = code_lines = code_tokens = prose_tokens = 0
    has_literal = has_fence = in_block = after_code = after_comment = after_colon = False
    last_indent = last_separators = 0
    while at < text.length:
        start = at
        indent, first = _indentation(folded, at, text.length)
        if first == text.length or folded[first] >> 28 == char.NEWLINE:
            at = first + 1
            after_comment = False
            continue
        at, after, signs, separators, bare, run, blocks = _scan_line(text, forms, first, token)
        longest = max(longest, at - start)
        last = at - 1
        while folded[last] >> 28 == char.SPACE:
            last -= 1
        is_comment = _opens_comment(folded, first)
        is_wordy = run >= _SENTENCE_RUN and not is_comment
        is_capitalised = after > token and forms[token] & form.CASE == form.CAPITAL
        is_sentence = is_capitalised and (is_wordy or folded[last] >> 28 == char.STOP)
        is_code = in_block or blocks > 0 or (is_comment and (after_comment or after_code))
        if not is_comment:
            is_code |= separators >= 2 and (separators == last_separators or separators * _TOKENS_PER_CELL >= bare)
            is_code |= not is_sentence and signs > 0 and signs * _TOKENS_PER_SIGN >= bare
            is_code |= _has_code_edges(text, forms, first, last, token, signs > 0 and run < _LONG_RUN, is_wordy)
            is_nested = indent > 1 and run < _LONG_RUN and (after_code or (after_colon and indent > last_indent))
            is_code |= is_nested and not is_sentence and not _is_bullet(folded, first)
        if blocks and not in_block:
            has_fence = code_at(folded, first) == ord("`")
        if after > token:
            forms[token] |= OPENS_LINE
        if is_code:
            add_flags(forms, token, after, CODE)
            code_lines += 1
            code_tokens += 0 if has_fence and (in_block or blocks) else after - token
        elif is_wordy:
            prose_tokens += after - token
        has_literal |= is_code or signs > 0
        in_block ^= blocks % 2 == 1
        after_code = is_code and not (blocks > 0 and has_fence)
        after_comment = is_comment
        after_colon = code_at(folded, last) == ord(":")
        last_indent = indent
        last_separators = separators
        token = after
    if not text.size:
        return longest
    if code_tokens >= _STRUCTURED_SHARE * text.size:  # beside a fenced block, there is prose
        add_flags(forms, 0, text.size, CODE)
        forms[0] |= form.STRUCTURED
    elif code_lines < 2 and 2 * prose_tokens >= text.size:
        forms[0] |= form.PROSE
    if has_literal:
        _hash_writing(text, forms)
    return longest


@inner
def _indentation(folded: Array, at: int, length: int) -> tuple[int, int]:
    """In columns, and where it ends."""
    columns = 0
    while at < length and folded[at] >> 28 == char.SPACE:
        columns += _TAB - columns % _TAB if code_at(folded, at) == ord("\t") else 1
        at += 1
    return columns, at


@inner
def _opens_comment(folded: Array, at: int) -> bool:
    if code_at(folded, at) == ord("/"):
        return code_at(folded, at + 1) == ord("/")
    return code_at(folded, at) == ord("#") and class_at(folded, at + 1) >= char.PUNCTUATION


@inner
def _is_bullet(folded: Array, at: int) -> bool:
    return class_at(folded, at) > char.SYMBOL and class_at(folded, at + 1) == char.SPACE


@inner
def _has_code_edges(text: Text, forms: Array, first: int, last: int, token: int, signs: bool, wordy: bool) -> bool:
    """Whether a line starts or ends as only those of programs, markup and settings do."""
    opening = code_at(text.folded, first)
    ending = code_at(text.folded, last)
    if ending in (ord("{"), ord("}"), ord("\\")) or opening in (ord("{"), ord("\\")):
        return True
    if (opening == ord("<") and ending == ord(">")) or (ending == ord(";") and signs):
        return True
    if not wordy and (ending == ord("[") or (opening == ord("[") and ending == ord("]"))):
        return True
    key_end = text.ends[min(token, text.size - 1)] if text.size else 0
    is_lower = token < text.size and text.starts[token] == first and forms[token] & form.LOWER != 0
    return (
        is_lower
        and not wordy
        and code_at(text.folded, key_end) == ord(":")
        and class_at(text.folded, key_end + 1) >= char.NEWLINE
    )


@inner
def _quote_after(folded: Array, at: int, quote: int) -> int:
    """The quotation mark that is open after this character; 0 for none."""
    code = code_at(folded, at)
    if code not in (ord('"'), ord("'"), ord("`")):
        return quote
    backslashes = 0
    while code_at(folded, at - 1 - backslashes) == ord("\\"):
        backslashes += 1
    if quote:
        return 0 if code == quote and backslashes % 2 == 0 else quote
    if code == ord("'") and class_at(folded, at - 1) <= char.MARK:  # an apostrophe, unless it is as in f'...'
        is_prefix = code_at(folded, at - 1) in (ord("f"), ord("r"), ord("b"), ord("u"))
        return code if is_prefix and class_at(folded, at - 2) > char.MARK else 0
    return code


@inner
def _sign_at(folded: Array, at: int) -> int:
    """Whether a character that is no letter or digit is one that prose seldom has in such a place."""
    code = code_at(folded, at)
    before = class_at(folded, at - 1)
    after = class_at(folded, at + 1)
    following = code_at(folded, at + 1)
    if code == ord(","):
        is_tight = before < char.NEWLINE and after <= char.MARK and before + after > 0
        return _SEPARATOR if is_tight and folded[at - 1] & char.CODE_POINT < 0x2000 else _NOTHING
    if code in (ord("|"), ord("\t")):
        return _NOTHING if char.OPERATOR in (before, after) else _SEPARATOR  # as in <|user|>
    if folded[at] >> 28 == char.OPERATOR or code in (ord("{"), ord("}"), ord("\\"), ord("`")):
        return _SIGN
    if code == ord("_"):
        return _SIGN if min(before, after) <= char.MARK else _NOTHING
    if code in (ord("("), ord("[")):
        if before == char.LETTER:
            return _SIGN
        comma = at + 2
        while class_at(folded, comma) == char.DIGIT and comma < at + 4:
            comma += 1
        return _SIGN if after == char.DIGIT and code_at(folded, comma) == ord(",") else _NOTHING
    if code == ord("*"):
        return _SIGN if max(before, after) <= char.MARK else _NOTHING
    if code == ord("$"):
        return _SIGN if after == char.LETTER else _NOTHING
    return _SIGN if code == ord("&") and following == code else _NOTHING


@inner
def _ends_a_clause(folded: Array, at: int) -> bool:
    code = folded[U64(at)] & char.CODE_POINT
    return bool(((code == ord(",")) | (code == ord("."))) & (folded[U64(at + 1)] >> 28 >= char.NEWLINE))


@inner
def _scan_line(text: Text, forms: Array, at: int, token: int) -> tuple[int, int, int, int, int, int, int]:
    """Flags the formulas of one line. Returns its end and the token after it; then its signs, its separators, its
    tokens outside quotation marks, their longest run of plain words, and its marks that open or close a block."""
    folded = text.folded
    starts = text.starts
    signs = separators = bare = run = longest_run = blocks = 0
    quote = depth = 0
    first_token = chunk = token  # a chunk lies between blanks
    chunk_signs = 0
    is_address = is_remark = follows_operator = False
    while True:
        kind = folded[U64(at)] >> 28
        if kind <= char.UNSPACED and at == starts[U64(token)]:
            last = token if chunk_signs or follows_operator or is_address else signed(text.skips[U64(token)])
            chunk = last if last > token else chunk
            if not quote:
                bare += last + 1 - token
                run += (last + 1 - token) * (depth == 0 and not is_remark)
                longest_run = max(longest_run, run)
            elif quote == ord("`"):
                add_flags(forms, token, last + 1, LITERAL)
            at = text.ends[U64(last)]
            token = last + 1
            continue
        if kind in (char.STOP, char.PUNCTUATION) and at != starts[U64(token)] and _ends_a_clause(folded, at):
            run = 0
            at += 1
            continue
        if kind >= char.NEWLINE:
            if chunk_signs or follows_operator or is_address:
                is_operator = chunk_signs > 0 and token > chunk and folded[starts[token - 1]] >> 28 == char.OPERATOR
                if not is_address:
                    add_flags(forms, max(chunk - is_operator, first_token), token, LITERAL)
                    signs += 0 if quote else chunk_signs
                follows_operator = is_operator and not is_address
                chunk_signs = 0
                is_address = False
            chunk = token
            if kind == char.NEWLINE or at >= text.length:
                return at, token, signs, separators, bare, longest_run, blocks
            if folded[U64(at)] & char.CODE_POINT != ord("\t"):
                at += 1
                continue
        run = 0
        code = code_at(folded, at)
        sign = _sign_at(folded, at)
        if sign == _SIGN and quote in (0, ord("`")) and code_at(folded, at + 1) != ord('"'):
            chunk_signs += 1
        elif sign == _SIGN and not quote:  # the chunk goes on into a string
            signs += 1
            add_flags(forms, chunk, token + (at == starts[token]), LITERAL)
        separators += sign == _SEPARATOR and not quote
        is_remark |= code == ord("#") and not quote
        is_address |= code == ord("@") or (code == ord(":") and code_at(folded, at + 1) == ord("/"))
        if code in (ord('"'), ord("'"), ord("`")) and code == code_at(folded, at + 1) == code_at(folded, at + 2):
            blocks += code_at(folded, at - 1) != code
        was_quoted = quote
        quote = _quote_after(folded, at, quote)
        if quote and not was_quoted and not is_address:
            signs += chunk_signs
        if kind == char.BRACKET and not quote:
            depth = max(depth + (1 if code in (ord("("), ord("["), ord("{")) else -1), 0)
        if at == starts[token]:
            at = text.ends[token]
            token += 1
        else:
            at += 1


@inner
def _hash_writing(text: Text, forms: Array) -> None:
    """Gives each literal token a hash of its case, its indentation and the marks beside it."""
    folded = text.folded
    opening = code_at(folded, _indentation(folded, 0, text.length)[1])
    last = text.length - 1
    while folded[last] >> 28 >= char.NEWLINE:
        last -= 1
    is_json = opening in (ord("{"), ord("[")) and code_at(folded, last) in (ord("}"), ord("]"))
    if is_json and forms[0] & form.STRUCTURED:
        _hash_code_line(text, forms, 0, text.size, False)
        return
    token = 0
    while token < text.size:
        after = token + 1
        while after < text.size and not forms[after] & OPENS_LINE:
            after += 1
        if forms[token] & CODE:
            _hash_code_line(text, forms, token, after, True)
        else:
            for at in range(token, after):
                if forms[at] & LITERAL:
                    _set_hash(forms, at, _marks_beside(text, at))
        token = after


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
def _hash_code_line(text: Text, forms: Array, first: int, after: int, has_layout: bool) -> None:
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
            indent, at = _indentation(folded, at, end)
            opens_line = False
            if has_layout and at < end and folded[at] >> 28 != char.NEWLINE and not _opens_comment(folded, at):
                value = value * GOLDEN + U64(indent + 1)
            continue
        kind = folded[at] >> 28
        # After code, // is more often a division.
        is_remark = not quote and _opens_comment(folded, at) and class_at(folded, at - 1) >= char.NEWLINE
        if is_remark and (token == first or code_at(folded, at) == ord("#")):
            while at < end and folded[at] >> 28 != char.NEWLINE:
                at += 1
            continue
        if at == text.starts[token] and token < after:
            if token > first:
                _set_hash(forms, token - 1, value)
                value = U64(0)
            token += 1
        if kind < char.NEWLINE or (quote and kind == char.SPACE):
            is_capital = (text.sums[at + 1] - text.sums[at]) & 0xFF000000 != 0
            value = value * GOLDEN + U64(folded[at]) + U64(is_capital)
        opens_line = kind == char.NEWLINE
        quote = 0 if opens_line else _quote_after(folded, at, quote)
        at += 1
    if token > first:
        _set_hash(forms, token - 1, value)
