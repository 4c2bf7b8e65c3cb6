"""Tokens as a reader sees them: words and numbers, without tags or annotations, and with the signs set beside them."""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels.hashing import U64, Array, inner, kernel, signed
from data_utils.dedup.kernels.tokens import NUMBER, tokenise, utf8_of
from data_utils.dedup.kernels.word_lists import CHOICE_LETTERS, FUNCTION_WORDS, NEGATIONS, NUMBER_WORDS

# A word's marks. The lowest bits have the signs that follow it, and the next those of them that stand in a formula.
_SIGN_BITS = 10
PLUS, MINUS, TIMES, DIVIDED, POWER, PERCENT, LESS, GREATER, EQUALS, OTHER_SIGN = (1 << bit for bit in range(_SIGN_BITS))
ARITHMETIC = OTHER_SIGN - 1
_ANY_SIGN = ARITHMETIC | OTHER_SIGN
IN_FORMULA = _ANY_SIGN << _SIGN_BITS
NUMERIC, FUNCTION, NEGATION, REQUESTS, MAYBE_MARKUP = (1 << bit for bit in range(20, 25))
UNSPACED, NAME, ENDS_SENTENCE, ENDS_LINE, ASKS, INTRODUCES = (1 << bit for bit in range(25, 31))
_SHOWN = 1 << 31  # the name of an attribute that holds text for a reader
_TAG_SHIFT = 32
_TAG_BITS = 31
TAGS = -1 << _TAG_SHIFT  # a bit for the name of each tag that follows
# Only in the lexicon, with a spelled number's value above them.
_SIGN, _NO_NUMBER, _SPELLED = (1 << bit for bit in range(_TAG_SHIFT, _TAG_SHIFT + 3))
_VALUE_SHIFT = _TAG_SHIFT + 3

_SIGNS = {
    PLUS: "+",
    MINUS: "-",
    TIMES: "* \u00d7 \u22c5 \u2217",
    DIVIDED: "/ \u00f7 \u2044",
    LESS: "< \u2264",
    GREATER: "> \u2265",
    EQUALS: "=",
    POWER: "^",
    PERCENT: "% percent",
    0: "$ |",
}
# What is left of LaTeX's commands and HTML's entities in stored tokens, which have no backslash or ampersand.
LAYOUT_COMMANDS = """text textbf textit textrm texttt emph mathrm mathbf mathit mathsf mathtt mbox boxed underline frac
    dfrac tfrac left right quad qquad displaystyle operatorname item noindent newline par"""
_LEFT_OF_MARKUP = f"""{LAYOUT_COMMANDS} times cdot div le leq ge geq textdollar amp nbsp quot apos lt gt rsquo lsquo
    rdquo ldquo ndash mdash dollar x27 x2019 34 36 39 039 160 8217"""
_QUESTION_WORDS = {"who", "whom", "whose", "which", "what", "when", "where"}
_REQUESTS = """how why please answer summarize summarise extract list name give tell find explain describe write provide
    mention identify classify translate rewrite compare create calculate compute solve 请 什 哪 谁"""
_SHOWN_ATTRIBUTES = "alt title content placeholder value label caption description text question prompt answer"
_LONGEST_TAG = 64  # tokens
_SHORTEST_SHOWN = 6  # tokens of such an attribute that make its tag text
_LARGEST_SPELLED = 20_000
_SLOTS = 2**14


class Lexicon(NamedTuple):
    """An open table of the tokens that are more than a plain word."""

    tokens: Array  # without their class
    entries: Array
    numerals: Array  # the token of each whole number


@cache
def lexicon() -> Lexicon:
    """Made once in a process."""
    symbols = [chr(code) for code in (*range(33, 256), *range(0x2190, 0x2300))]
    symbols = [char for char in symbols if unicodedata.category(char)[0] == "S" and not unicodedata.decomposition(char)]
    entries = dict.fromkeys(words_of([*symbols, *"()[]"]), _SIGN | OTHER_SIGN) | dict.fromkeys(
        words_of(["{", "}"]), _SIGN
    )
    for sign, spellings in _SIGNS.items():
        entries |= dict.fromkeys(words_of(spellings.split()), _SIGN | sign)
    lists = {
        FUNCTION: sorted(FUNCTION_WORDS - _QUESTION_WORDS | {"and"}),
        NEGATION: sorted(NEGATIONS),
        REQUESTS: [*sorted(_QUESTION_WORDS), *_REQUESTS.split()],
        MAYBE_MARKUP: [*_LEFT_OF_MARKUP.split(), *"abcde"],
        _SHOWN: _SHOWN_ATTRIBUTES.split(),
        _NO_NUMBER: list(CHOICE_LETTERS),
    }
    for mark, words in lists.items():
        entries |= {token: entries.get(token, 0) | mark for token in words_of(words)}
    for word, value in NUMBER_WORDS.items():
        if value <= 1000 and _is_cardinal(word):
            entries[words_of([word])[0]] = _SPELLED | int(value) << _VALUE_SHIFT
    found = Lexicon(np.zeros(_SLOTS, np.uint32), np.zeros(_SLOTS, np.int64), np.empty(0, np.uint32))
    for token, entry in entries.items():
        slot = token % _SLOTS
        while found.tokens[slot]:
            slot = (slot + 1) % _SLOTS
        found.tokens[slot] = token
        found.entries[slot] = entry
    return found._replace(numerals=tokenise(*utf8_of(list(map(str, range(_LARGEST_SPELLED))))).tokens >> 2)


def _is_cardinal(word: str) -> bool:
    others = "first second third dozen half quarter twice double thrice triple 半"
    return not word.endswith("th") and word not in others.split()


def words_of(spellings: list[str]) -> list[int]:
    """The word that each of these is. Some signs are tokens only inside a formula."""
    found = tokenise(*utf8_of([f"= {spelling}" for spelling in spellings]))
    return (found.tokens[found.bounds[1:] - 1] >> 2).tolist()


@inner
def _entry(known: Lexicon, token: int) -> int:
    word = U64(token) >> U64(2)
    slot = word & U64(_SLOTS - 1)
    while known.tokens[slot]:
        if known.tokens[slot] == word:
            return signed(known.entries[slot])
        slot = (slot + U64(1)) & U64(_SLOTS - 1)
    return 0


@inner
def _sign_at(known: Lexicon, tokens: Array, at: int) -> int:
    """0 for a word, and -1 past the end."""
    if at >= len(tokens):
        return -1
    entry = _entry(known, tokens[at])
    return entry & (_SIGN | _ANY_SIGN) if entry & _SIGN else 0


@inner
def _end_of_markup(known: Lexicon, tokens: Array, start: int) -> int:
    """Where the tag, or the annotation such as <<3*4=12>>, that opens at `start` ends; `start` if none does."""
    is_annotation = _sign_at(known, tokens, start + 1) == _SIGN | LESS
    name = start + 1 + (is_annotation or _sign_at(known, tokens, start + 1) == _SIGN | DIVIDED)
    if not is_annotation and _sign_at(known, tokens, name):
        return start
    has_value = False
    shown_from = len(tokens)
    for at in range(name + 1, min(start + _LONGEST_TAG, len(tokens))):
        sign = _sign_at(known, tokens, at) & ~_SIGN
        if sign == GREATER and is_annotation:
            return at + 2 if has_value and _sign_at(known, tokens, at + 1) == _SIGN | GREATER else start
        if sign == GREATER:
            is_bare = at == name + 1 or (at == name + 2 and _sign_at(known, tokens, at - 1) == _SIGN | DIVIDED)
            return at + 1 if is_bare or has_value else start
        if sign == EQUALS and not has_value and not is_annotation and _sign_at(known, tokens, at + 1) > 0:
            break  # a comparison in code
        if sign == EQUALS:
            shown_from = at if _entry(known, tokens[at - 1]) & _SHOWN else len(tokens)
        if at - shown_from >= _SHORTEST_SHOWN:
            break
        has_value |= sign == EQUALS and (is_annotation or at > name + 1)
        if sign == LESS or not (is_annotation or has_value or (at < name + 4 and sign in (0, DIVIDED))):
            break
    return start


@inner
def _spelled_number(known: Lexicon, tokens: Array, start: int) -> tuple[int, int]:
    """The value and the end of a number in English or Chinese words."""
    total = last = _entry(known, tokens[start]) >> _VALUE_SHIFT
    end = start + 1
    while end < len(tokens) and _entry(known, tokens[end]) & _SPELLED:
        value = _entry(known, tokens[end]) >> _VALUE_SHIFT
        if value in (10, 100, 1000) and 0 < last < value and total + last * (value - 1) < _LARGEST_SPELLED:
            total += last * (value - 1)
            last *= value
        elif last >= 10 and last % 10 == 0 and 0 < value < (100 if last % 100 == 0 else 10):
            total += value
            last = value
        else:
            break
        end += 1
    return min(total, _LARGEST_SPELLED - 1), end


@inner
def _punctuation(data: Array, start: int, end: int) -> int:
    """The marks for what stands between two tokens."""
    marks = 0
    for at in range(start, end):
        code = signed(data[at])
        if code >= 0xE0 and at + 2 < end:  # Chinese punctuation
            code = (code & 15) << 12 | signed(data[at + 1] & 63) << 6 | signed(data[at + 2] & 63)
            code = ord(".") if code == 0x3002 else code - 0xFEE0
        if code == ord("\n"):
            marks |= ENDS_SENTENCE | ENDS_LINE
        elif code == ord(":") and not (at + 1 < len(data) and ord("0") <= data[at + 1] <= ord("9")):
            marks |= ENDS_SENTENCE | INTRODUCES
        elif code == ord("?"):
            marks |= ENDS_SENTENCE | ASKS
        elif code in (ord("."), ord("!")):
            marks |= ENDS_SENTENCE
    return marks


@inner
def _read_text(
    known: Lexicon, tokens: Array, data: Array, ranges: Array, words: Array, marks: Array, origins: Array
) -> int:
    count = 0
    at = 0
    while at < len(tokens):
        start = at
        at += 1
        word = tokens[start] >> 2
        entry = _entry(known, tokens[start])
        is_number = tokens[start] & 3 == NUMBER
        after = 0
        if entry & _SIGN:
            sign = entry & _ANY_SIGN
            end = _end_of_markup(known, tokens, start) if sign == LESS else start
            if end > start:
                name = tokens[start + 1] >> 2
                after = 0 if _entry(known, tokens[start + 1]) & _SIGN else 1 << _TAG_SHIFT + name % _TAG_BITS
                at = end
            elif sign == TIMES and at < len(tokens) and tokens[at] >> 2 == word:
                at += 1  # bold
            elif count and not marks[count - 1] & ENDS_SENTENCE:
                after = sign | sign << _SIGN_BITS if is_number or marks[count - 1] & NUMERIC else sign
        else:
            if entry & _SPELLED:
                value, at = _spelled_number(known, tokens, start)
                word = known.numerals[value]
                entry = _entry(known, word << 2)
            words[count] = word
            marks[count] = entry & _SIGN - 1 | (NUMERIC if is_number and not entry & _NO_NUMBER else 0)
            if count and marks[count] & NUMERIC:  # markup may have hidden the number from the signs before it
                marks[count - 1] |= (marks[count - 1] & _ANY_SIGN) << _SIGN_BITS
            if len(ranges):
                origins[count, 0] = ranges[start, 0]
                origins[count, 1] = ranges[at - 1, 1]
                is_one_character = ranges[start, 1] - ranges[start, 0] == 3 and data[ranges[start, 0]] >= 0xE0
                marks[count] |= UNSPACED if is_one_character else 0
                if ord("A") <= data[ranges[start, 0]] <= ord("Z") and count and not entry & FUNCTION:
                    marks[count] |= 0 if marks[count - 1] & ENDS_SENTENCE else NAME
            count += 1
        if len(ranges) and at < len(tokens):
            after |= _punctuation(data, ranges[at - 1, 1], ranges[at, 0])
        elif len(ranges):
            after |= _punctuation(data, ranges[at - 1, 1], len(data)) | ENDS_SENTENCE | ENDS_LINE
        if after and count:
            marks[count - 1] |= after
    return count


@kernel
def read_words(
    known: Lexicon, tokens: Array, bounds: Array, data: Array, data_bounds: Array, ranges: Array
) -> tuple[Array, Array, Array, Array]:
    """The words of texts, their marks, the texts' bounds, and each word's bytes: [words, 2].

    Stored tokens come without `data` and `ranges`, and give neither punctuation nor bytes.
    """
    words = np.empty(len(tokens), np.uint32)
    marks = np.empty(len(tokens), np.int64)
    origins = np.empty((len(ranges), 2), np.int32)
    word_bounds = np.zeros(len(bounds), np.int64)
    filled = 0
    for text in range(len(bounds) - 1):
        start = bounds[text]
        end = bounds[text + 1]
        if end > start:
            own = data[data_bounds[text] : data_bounds[text + 1]] if len(ranges) else data
            filled += _read_text(
                known, tokens[start:end], own, ranges[start:end], words[filled:], marks[filled:], origins[filled:]
            )
        word_bounds[text + 1] = filled
    return words[:filled], marks[:filled], word_bounds, origins[:filled]


@kernel
def outline(words: Array, marks: Array, bounds: Array) -> tuple[Array, Array]:
    """The words and their bounds, less what may be markup or a choice's letter: tokens alone cannot tell."""
    left = np.empty(len(words), np.uint32)
    left_bounds = np.zeros(len(bounds), np.int64)
    filled = U64(0)
    for text in range(len(bounds) - 1):
        for at in range(U64(bounds[text]), U64(bounds[text + 1])):
            left[filled] = words[at]
            filled += U64(marks[at] & MAYBE_MARKUP == 0)
        left_bounds[text + 1] = filled
    return left[: signed(filled)], left_bounds
