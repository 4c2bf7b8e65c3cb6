"""Tells code, data and formulas from prose, by their signs. Only text that is shown to be sentences counts as prose."""

from typing import NamedTuple

from data_utils.dedup.kernels import characters as char
from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.folded_text import Text, class_at, code_at, indentation, opens_comment, quote_after
from data_utils.dedup.kernels.forms import CODE, LITERAL, OPENS_LINE, add_flags
from data_utils.dedup.kernels.hashing import U64, Array, inner, signed
from data_utils.dedup.kernels.literals import hash_literals

_SENTENCE_RUN = 5  # words with nothing but blanks between them
_LONG_RUN = 16  # more than any statement has
_TOKENS_PER_SIGN = 6
_TOKENS_PER_CELL = 3
_STRUCTURED_SHARE = 0.3
_FEWEST_LINES = 2  # that directly follow another
_LINES_PER_STOP = 12  # wrapped prose has more lines that end a sentence
_LONGEST_FIELD = 30
_NOTHING, _SIGN, _SEPARATOR = range(3)


class _Line(NamedTuple):
    first: int  # its first and last character that is no blank
    last: int
    token: int  # its first, and the one after its last
    after: int
    signs: int
    separators: int
    bare: int  # tokens outside quotation marks
    run: int  # the longest of plain words
    blocks: int  # marks that open or close a fenced block or a long string
    has_markup: bool


@inner
def mark_structure(text: Text, forms: Array) -> int:
    """Flags the tokens that open lines, and those of code, formulas, lists and labelled lines. Returns the traits."""
    folded = text.folded
    at = token = 0
    code_tokens = prose_tokens = adjacent_lines = stops = labels = 0
    has_literal = has_markup = has_fence = in_block = after_code = after_comment = after_colon = after_line = False
    last_indent = last_separators = 0
    label = (0, 0)  # the tokens of the last labelled line
    while at < text.length:
        indent, first = indentation(folded, at, text.length)
        if first == text.length or folded[first] >> 28 == char.NEWLINE:
            at = first + 1 + (code_at(folded, first) == ord("\r") and code_at(folded, first + 1) == ord("\n"))
            after_comment = after_line = False
            continue
        at, line = _scan_line(text, forms, first, token)
        at += 1 + (code_at(folded, at) == ord("\r") and code_at(folded, at + 1) == ord("\n"))
        token = line.after
        is_comment = opens_comment(folded, first)
        is_nested = indent > 1 and (after_code or (after_colon and indent > last_indent))
        is_code = after_comment or after_code if is_comment else _is_code(text, forms, line, is_nested, last_separators)
        is_code |= in_block or line.blocks > 0
        if line.blocks and not in_block:
            has_fence = code_at(folded, first) == ord("`")
        is_item = _is_bullet(folded, first) or (line.after > line.token and _is_numbered(text, line))
        if line.after > line.token:
            forms[line.token] |= OPENS_LINE
            if _is_numbered(text, line):
                add_flags(forms, line.token, line.after, form.ITEM)
            if not is_code and _is_labelled(text, line):
                labels += 1
                _ask(forms, label)
                label = (line.token, line.after)
        if is_code:
            add_flags(forms, line.token, line.after, CODE)
            is_fenced = has_fence and (in_block or line.blocks > 0)
            code_tokens += 0 if is_fenced else line.after - line.token
        elif line.run >= _SENTENCE_RUN:
            prose_tokens += line.after - line.token
        has_literal |= is_code or line.signs > 0
        has_markup |= is_code or line.has_markup or _opens_other_comment(folded, first)
        adjacent_lines += after_line and not is_item
        stops += _ends_a_sentence(folded, line.last)
        in_block ^= line.blocks % 2 == 1
        after_code = is_code and not (line.blocks > 0 and has_fence)
        after_comment = is_comment
        after_colon = code_at(folded, line.last) == ord(":")
        after_line = True
        last_indent = indent
        last_separators = line.separators
    if not text.size:
        return 0
    has_fields = labels > 1 or (label[0] > 0 and label[1] == text.size)
    if has_fields:
        _ask(forms, label)
    is_wordy = 2 * prose_tokens >= text.size
    traits = 0
    if code_tokens >= _STRUCTURED_SHARE * text.size:  # beside a fenced block, there is prose
        add_flags(forms, 0, text.size, CODE)
        traits = form.STRUCTURED
    elif adjacent_lines >= _FEWEST_LINES and not has_fence and stops * _LINES_PER_STOP < adjacent_lines:
        traits = form.TERSE
    elif is_wordy and not has_markup and not has_fields:
        traits = form.PROSE
    if has_literal:
        hash_literals(text, forms, traits == form.STRUCTURED)
    return traits


@inner
def _is_code(text: Text, forms: Array, line: _Line, is_nested: bool, last_separators: int) -> bool:
    """Whether a line is code or data by itself, or as one that is indented under such a line."""
    folded = text.folded
    is_wordy = line.run >= _SENTENCE_RUN
    if line.separators >= 2 and (line.separators == last_separators or line.separators * _TOKENS_PER_CELL >= line.bare):
        return True
    is_capitalised = line.after > line.token and forms[line.token] & form.CASE == form.CAPITAL
    if not (is_capitalised and (is_wordy or folded[line.last] >> 28 == char.STOP)):
        is_dense = line.signs > 0 and line.signs * _TOKENS_PER_SIGN >= line.bare
        if is_dense or (is_nested and line.run < _LONG_RUN and not _is_bullet(folded, line.first)):
            return True
    opening = code_at(folded, line.first)
    ending = code_at(folded, line.last)
    if ending in (ord("{"), ord("}"), ord("\\")) or opening in (ord("{"), ord("\\")):
        return True
    if (opening == ord("<") and ending == ord(">")) or (
        opening == ord("#") and code_at(folded, line.first + 1) == ord("!")
    ):
        return True
    if ending == ord(";") and (line.after == text.size or (line.signs and line.run < _LONG_RUN)):
        return True
    if is_wordy:
        return False
    if ending == ord("[") or (opening == ord("[") and ending == ord("]")):
        return True
    is_key = line.after > line.token and forms[line.token] & form.LOWER != 0 and text.starts[line.token] == line.first
    return is_key and _is_colon(folded, text.ends[line.token])


@inner
def _is_colon(folded: Array, at: int) -> bool:
    return (
        code_at(folded, at) == ord(":")
        and class_at(folded, at + 1) >= char.UNSPACED
        and code_at(folded, at + 1) != ord("/")
    )


@inner
def _is_labelled(text: Text, line: _Line) -> bool:
    """Whether it opens with a word or two and a colon."""
    is_second = line.after > line.token + 1 and _is_colon(text.folded, text.ends[line.token + 1])
    return is_second or _is_colon(text.folded, text.ends[line.token])


@inner
def _ask(forms: Array, line: tuple[int, int]) -> None:
    """A short labelled line among others is a field of a task."""
    if line[1] - line[0] <= _LONGEST_FIELD:
        add_flags(forms, line[0], line[1], form.ASKS)


@inner
def _is_numbered(text: Text, line: _Line) -> bool:
    end = text.ends[line.token]
    is_number = class_at(text.folded, line.first) == char.DIGIT and end - line.first <= 2
    return is_number and code_at(text.folded, end) in (ord("."), ord(")"))


@inner
def _ends_a_sentence(folded: Array, last: int) -> bool:
    return char.STOP in (class_at(folded, last), class_at(folded, last - 1))


@inner
def _opens_other_comment(folded: Array, at: int) -> bool:
    """As in C, SQL or Lisp. Prose has some of these too, so they only keep a text from being cut."""
    code = code_at(folded, at)
    following = code_at(folded, at + 1)
    return (code == ord("/") and following == ord("*")) or (
        code == following and code in (ord("-"), ord(";"), ord("%"))
    )


@inner
def _is_bullet(folded: Array, at: int) -> bool:
    return class_at(folded, at) > char.SYMBOL and class_at(folded, at + 1) == char.SPACE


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
    if code == ord(")"):
        return _SIGN if following == code and code_at(folded, at - 1) != ord(":") else _NOTHING
    if code == ord("*"):
        return _SIGN if max(before, after) <= char.MARK else _NOTHING
    if code == ord("$"):
        return _SIGN if after == char.LETTER else _NOTHING
    return _SIGN if code == ord("&") and following == code else _NOTHING


@inner
def _is_markup(folded: Array, at: int) -> bool:
    """Whether a tag or a table's cell opens here."""
    after = class_at(folded, at + 1)
    if code_at(folded, at) == ord("<"):
        return after == char.LETTER or code_at(folded, at + 1) == ord("/")
    return code_at(folded, at) == ord("\t") and after < char.NEWLINE


@inner
def _ends_a_clause(folded: Array, at: int) -> bool:
    code = folded[U64(at)] & char.CODE_POINT
    return bool(((code == ord(",")) | (code == ord("."))) & (folded[U64(at + 1)] >> 28 >= char.NEWLINE))


@inner
def _scan_line(text: Text, forms: Array, at: int, token: int) -> tuple[int, _Line]:
    """Flags the formulas of one line. Also returns where it ends."""
    folded = text.folded
    starts = text.starts
    signs = separators = bare = run = longest_run = blocks = 0
    first = at
    tags = 0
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
                last = at - 1
                while folded[last] >> 28 == char.SPACE:
                    last -= 1
                has_markup = tags > 0 or separators >= 2
                run = 0 if opens_comment(folded, first) else longest_run
                return at, _Line(first, last, first_token, token, signs, separators, bare, run, blocks, has_markup)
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
            chunk = token
        separators += sign == _SEPARATOR and not quote
        tags += _is_markup(folded, at)
        is_remark |= code == ord("#") and not quote
        is_address |= code == ord("@") or (code == ord(":") and code_at(folded, at + 1) == ord("/"))
        if code in (ord('"'), ord("'"), ord("`")) and code == code_at(folded, at + 1) == code_at(folded, at + 2):
            blocks += code_at(folded, at - 1) != code
        was_quoted = quote
        quote = quote_after(folded, at, quote)
        if quote and not was_quoted and not is_address:
            signs += chunk_signs
        if kind == char.BRACKET and not quote:
            depth = max(depth + (1 if code in (ord("("), ord("["), ord("{")) else -1), 0)
        if at == starts[token]:
            at = text.ends[token]
            token += 1
        else:
            at += 1
