"""Turns the UTF-8 buffers of Arrow strings into token hashes, and finds the pieces of the paragraph layer."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_utils.dedup.kernels import characters as char
from data_utils.dedup.kernels.folded_text import Text
from data_utils.dedup.kernels.forms import KNOWN
from data_utils.dedup.kernels.hashing import (
    GOLDEN,
    U64,
    Array,
    bounds_of,
    find_slot,
    inner,
    kernel,
    mix,
    read_only,
    signed,
)
from data_utils.dedup.kernels.lexicon import make_lexicon
from data_utils.dedup.kernels.sentences import describe
from data_utils.dedup.kernels.word_lists import CHOICE_LETTERS, NUMBER_WORDS, POLARITY_WORDS

# A token is 30 bits of hash above its class. A difference in any class but WORD can change what a text says.
WORD, NUMBER, POLARITY, TERM = range(4)
_SHORTEST_PIECE = 200  # characters
_LONGEST_PIECE = 300
_SHORTEST_OPENING = 4  # tokens of a sentence that may start a piece
_SCRIPT_SAMPLE = 200
_NO_WORDS = np.zeros(1, np.uint64)


class Tokenised(NamedTuple):
    tokens: Array
    bounds: Array  # of each text's tokens
    contents: Array  # a hash of each text that leaves out only case and spacing; 0 if it is blank
    scripts: Array
    pieces: Array  # each piece's first token << 8 | its count of tokens
    byte_ranges: Array  # [tokens, 2], if they were asked for
    forms: Array
    traits: Array


def utf8_of(texts: pa.Array | pa.ChunkedArray | Sequence[str]) -> tuple[Array, Array]:
    """The texts' bytes, end to end, and their bounds."""
    array = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts, pa.large_string())
    array = array.cast(pa.large_string())
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    array = array.fill_null("") if array.null_count else array
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def tokenise(
    data: Array, bounds: Array, by_character: bool = False, terms: tuple[str, ...] = (), with_bytes: bool = False
) -> Tokenised:
    """Of texts as `utf8_of` gives them. Tokens that belong to one of `terms` get the class TERM."""
    found = _tokenised(data, bounds, _classes(), by_character, with_bytes, lexicon())
    if terms:
        _mark_terms(found.tokens, found.bounds, *_term_table(terms, by_character))
    return found


def _tokenised(
    data: Array, bounds: Array, classes: Array, by_character: bool, with_bytes: bool, words: Array = _NO_WORDS
) -> Tokenised:
    data = read_only(data)
    room = 1
    tables = char.tables_for(data)
    while (found := _tokenise(data, bounds, tables, classes, words, by_character, with_bytes, room))[1][-1] < 0:
        room *= 4  # a few characters fold to more than their bytes, and a few texts are all tokens
    return Tokenised(*found)


@cache
def lexicon() -> Array:
    """The table that `is_listed` asks."""

    def first_tokens(words: Sequence[str]) -> Array:
        found = _tokenised(*utf8_of(words), _classes(), False, False)
        return found.tokens[found.bounds[:-1]]

    return make_lexicon(first_tokens)


@cache
def _classes() -> Array:
    """The listed words as tokens with their class, each in the slot that its top bits name."""
    for bits in range(12, 24):
        table = np.zeros(2**bits, np.uint32)
        count = 0
        for words, kind in ((sorted({*NUMBER_WORDS, *CHOICE_LETTERS}), NUMBER), (sorted(POLARITY_WORDS), POLARITY)):
            tokens = _tokenised(*utf8_of(words), np.zeros(1, np.uint32), False, False).tokens
            table[tokens >> 2 & len(table) - 1] = tokens | kind
            count += len(tokens)
        if np.count_nonzero(table) == count:
            break
    return table


@cache
def _term_table(terms: tuple[str, ...], by_character: bool) -> tuple[Array, int]:
    found = _tokenised(*utf8_of(terms), _classes(), by_character, False)
    table = np.zeros(2 ** (len(found.tokens) * 4).bit_length(), np.uint64)
    _add_terms(found.tokens, found.bounds, table)
    return table, int(np.diff(found.bounds).max())


@kernel
def _add_terms(tokens: Array, bounds: Array, table: Array) -> None:
    """Each term's hash, and that of each of its beginnings. The low bits tell them apart."""
    for term in range(len(bounds) - 1):
        running = U64(0)
        for at in range(bounds[term], bounds[term + 1]):
            running = mix(running + U64(tokens[at])) << U64(2)
            table[find_slot(table, running | U64(1))] = running | U64(1)
        table[find_slot(table, running | U64(2))] = running | U64(2)


@inner
def _mark_terms(tokens: Array, bounds: Array, table: Array, longest: int) -> None:
    for text in range(len(bounds) - 1):
        marked_until = 0
        for start in range(bounds[text], bounds[text + 1]):
            running = U64(0)
            for at in range(start, min(start + longest, bounds[text + 1])):
                running = mix(running + U64(tokens[at])) << U64(2)
                if not table[find_slot(table, running | U64(1))]:
                    break
                if table[find_slot(table, running | U64(2))]:
                    marked_until = max(marked_until, at + 1)
            if start < marked_until:
                tokens[start] |= TERM


@kernel
def _tokenise(
    data: Array,
    bounds: Array,
    tables: tuple[Array, Array, Array],
    classes: Array,
    words: Array,
    by_character: bool,
    with_bytes: bool,
    room: int,
) -> Any:
    """The fields of `Tokenised`. The last bound is -1 if the `room` for each byte was too little."""
    texts = len(bounds) - 1
    longest = 0
    for text in range(texts):
        longest = max(longest, bounds[text + 1] - bounds[text])
    size = longest * room + 64
    folded = np.empty(size, np.uint32)
    origins = np.empty(size, np.int32)
    sums = np.empty(size, np.uint32)
    starts = np.empty(size, np.int32)
    ends = np.empty(size, np.int32)
    skips = np.empty(size, np.int32)
    opens = np.empty(size, np.bool_)
    tokens = np.empty(len(data) * room // 2 + size, np.uint32)
    forms = np.empty_like(tokens)
    pieces = np.empty(len(data) * room // 3 + size, np.int64)
    byte_ranges = np.empty((len(tokens) if with_bytes else 0, 2), np.int32)
    token_bounds = np.zeros(texts + 1, np.int64)
    contents = np.zeros(texts, np.uint64)
    scripts = np.zeros(texts, np.uint8)
    traits = np.full(texts, KNOWN, np.uint32)
    votes = np.zeros(128, np.int64)
    filled = piece_count = 0
    for text in range(texts):
        if bounds[text + 1] > bounds[text]:
            length = char.fold(data[bounds[text] : bounds[text + 1]], tables, folded, origins, sums)
            if length < 0 or filled + length > len(tokens):
                token_bounds[-1] = -1
                break
            count, contents[text] = _split(folded, length, classes, by_character, tokens[filled:], starts, ends, opens)
            if not by_character:
                split = Text(folded, sums, length, starts, ends, count, skips)
                traits[text] |= describe(split, tokens[filled:], words, forms[filled:])
            piece_count += _find_pieces(tokens[filled : filled + count], starts, opens, filled, pieces[piece_count:])
            scripts[text] = _script(folded[: min(length, _SCRIPT_SAMPLE)], votes)
            for token in range(count if with_bytes else 0):
                end = ends[token]
                while origins[end] == origins[ends[token] - 1]:  # never inside a character that folds to several
                    end += 1
                byte_ranges[filled + token, 0] = origins[starts[token]]
                byte_ranges[filled + token, 1] = origins[end]
            filled += count
        token_bounds[text + 1] = filled
    return (
        tokens[:filled],
        token_bounds,
        contents,
        scripts,
        pieces[:piece_count],
        byte_ranges[:filled],
        forms[:filled],
        traits,
    )


@inner
def _split(
    folded: Array,
    length: int,
    classes: Array,
    by_character: bool,
    tokens: Array,
    starts: Array,
    ends: Array,
    opens: Array,
) -> tuple[int, Any]:
    """Fills in each token, its characters and whether it opens a sentence. Returns their count, and the content."""
    one = U64(1)
    at = U64(0)
    count = U64(0)
    content = U64(0)
    opening = True
    last_class = WORD
    slots = U64(len(classes) - 1)
    while at < U64(length):
        start = at
        value = U64(folded[at])
        kind = folded[at] >> 28
        token_class = WORD
        at += one
        if kind == char.LETTER and not by_character:
            lowest = entry = U64(folded[at])
            while entry >> U64(28) <= U64(char.MARK):
                value = value * GOLDEN + entry
                lowest = min(lowest, entry)
                at += one
                entry = U64(folded[at])
            token_class = NUMBER if lowest >> U64(28) == U64(char.DIGIT) else WORD
        elif kind == char.DIGIT:
            token_class = NUMBER
            while True:
                while folded[at] >> 28 <= (char.DIGIT if by_character else char.MARK):
                    value = value * GOLDEN + U64(folded[at])
                    at += one
                if not _continues_number(folded, signed(at)):
                    break
                if folded[at] & char.CODE_POINT == ord("."):
                    value = value * GOLDEN + U64(folded[at])
                at += one
        elif kind <= char.SYMBOL:
            while folded[at] >> 28 == char.MARK:
                value = value * GOLDEN + U64(folded[at])
                at += one
        elif kind >= char.NEWLINE:
            opening |= kind == char.NEWLINE
            continue
        else:
            token_class = _sign_class(folded, signed(start), last_class, by_character)
            if token_class < 0:
                content = (content + value) * GOLDEN + one
                opening |= kind == char.STOP and (folded[at] >> 28 > char.MARK or value & U64(0x1FFF80) != 0)
                continue
        value = mix(value)
        content = (content + value) * GOLDEN + one
        token = (value >> U64(34) | U64(2**29)) << U64(2)
        listed = U64(classes[token >> U64(2) & slots])
        if listed >> U64(2) == token >> U64(2) and not by_character:
            token_class = signed(listed & U64(3))
        tokens[count] = token | U64(token_class)
        starts[count] = start
        ends[count] = at
        opens[count] = opening
        count += one
        opening = False
        last_class = token_class
        at += U64(folded[at] >> 28 == char.SPACE)
    starts[count] = length
    opens[count] = True
    return signed(count), mix(content)


@inner
def _continues_number(folded: Array, at: int) -> bool:
    """Whether a decimal point or a thousands comma stands at `at`."""
    if folded[at - 1] >> 28 != char.DIGIT or folded[at + 1] >> 28 != char.DIGIT:
        return False
    digits = 1
    while digits < 4 and folded[at + 1 + digits] >> 28 == char.DIGIT:
        digits += 1
    code = folded[at] & char.CODE_POINT
    return bool(code == ord(".") or (code == ord(",") and digits == 3))


@inner
def _sign_class(folded: Array, at: int, last_class: int, by_character: bool) -> int:
    """The class of an operator, bracket or punctuation mark as a token; -1 where it is none."""
    kind = folded[at] >> 28
    code = folded[at] & char.CODE_POINT
    if by_character:
        return -1
    if kind == char.OPERATOR:
        return NUMBER
    before = folded[at - 1] if at else np.uint32(char.SPACE << 28)
    if kind >= char.STOP:
        return NUMBER if _is_notation(before, code, folded[at + 1]) else -1
    if code == ord("-") and before >> 28 == char.LETTER and folded[at + 1] >> 28 == char.LETTER:
        return -1
    before = folded[at - 2] if at > 1 and before >> 28 == char.SPACE else before
    after = folded[at + 2] if folded[at + 1] >> 28 == char.SPACE else folded[at + 1]
    if kind == char.LOOSE_OPERATOR:
        return NUMBER if last_class == NUMBER or after >> 28 == char.DIGIT else WORD
    in_formula = (
        char.OPERATOR <= before >> 28 <= char.LOOSE_OPERATOR or char.OPERATOR <= after >> 28 <= char.LOOSE_OPERATOR
    )
    return NUMBER if in_formula else -1


@inner
def _is_notation(before: Any, code: Any, after: Any) -> bool:
    """Whether a punctuation mark is part of a formula or a name: .5, 5!, !=, f'(x), && or C#."""
    following = after & char.CODE_POINT
    if code == ord("."):
        return bool(after >> 28 == char.DIGIT and before >> 28 > char.SYMBOL and before >> 28 != char.STOP)
    if code == ord("!"):
        return bool(before >> 28 == char.DIGIT or following == ord("="))
    if before >> 28 == char.LETTER and (code == ord("#") or (code == ord("'") and following == ord("("))):
        return True
    return bool(code == ord("&") and following == code)


@inner
def _find_pieces(tokens: Array, starts: Array, opens: Array, first_token: int, pieces: Array) -> int:
    """A piece starts at each sentence, so that the same ones arise wherever a passage stands."""
    count = last_start = end = 0
    for start in range(len(tokens)):
        if opens[U64(start)]:
            after = start + 1
            while after - start < _SHORTEST_OPENING and not opens[after]:
                after += 1
            if after - start < _SHORTEST_OPENING:
                continue
        elif starts[U64(start)] - last_start <= _LONGEST_PIECE or tokens[start] >> 2 & 7:
            continue  # where sentences do not end, certain tokens stand in for their starts
        if starts[len(tokens)] - starts[start] < _SHORTEST_PIECE:
            break
        last_start = starts[start]
        end = max(end, start + 1)
        while starts[U64(end)] - last_start < _SHORTEST_PIECE:
            end += 1
        while not opens[U64(end)] and starts[U64(end + 1)] - last_start <= _LONGEST_PIECE:
            end += 1
        pieces[count] = (first_token + start) << 8 | min(end - start, 255)
        count += 1
    return count


@kernel
def _script(folded: Array, votes: Array) -> int:
    votes[:] = 0
    for entry in folded:
        votes[entry >> 21 & 127] += 3 if entry >> 28 == char.UNSPACED else 1  # such a character is half a word
    votes[0] = 0
    return int(votes.argmax())


def spread_bounds(bounds: Array, slot: int, slots: int) -> Array:
    """The bounds of texts that each fill one of a row's `slots`."""
    lengths = np.zeros((len(bounds) - 1, slots), np.int64)
    lengths[:, slot] = np.diff(bounds)
    return bounds_of(lengths)
