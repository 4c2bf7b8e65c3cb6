"""Judges two similar texts on what differs between them. However much they share, that counts for nothing here."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels import lexicon as words
from data_utils.dedup.kernels.alignment import edits
from data_utils.dedup.kernels.forms import ASKS, CODE, LITERAL, flags_in, is_unspaced
from data_utils.dedup.kernels.hashing import U64, Array, equal, find_slot, kernel, shingles, signed, tally
from data_utils.dedup.kernels.lexicon import are_opposites, is_listed
from data_utils.dedup.kernels.statistics import slot_of
from data_utils.dedup.kernels.token_sets import of_classes, surplus
from data_utils.dedup.kernels.tokens import NUMBER, TERM, WORD

# What a text is, in the order of how little may differ. A prompt is WITNESSED where the answers show that it asks the
# same. The answers of a pair are CONTRASTED where they are nearly equal, so that a detail is the whole preference.
PLAIN, ANSWER, WITNESSED, PROMPT, CONTRASTED = range(5)
# How much two texts share. An EXCERPT may lack the other's start and end. LOOSE ones may differ in typing alone.
CLOSE, EXCERPT, LOOSE = range(3)
# What an edit is. A DOUBTFUL one changes the meaning, unless as many are scattered slips or noise.
_FILLER, _SLIP, _PASSAGE, _NOISE, _DOUBTFUL, _DECISIVE = range(6)
_ONE_SENTENCE = 40
_SHORT_TEXT = 64
_LONG_TEXT = 300  # tokens of plain text; beyond them, a changed number or name is a date stamp or the like
_SHORTEST_PREFIX = 20
_FEW_WORDS = 2
_SHORTEST_PASSAGE = 4
_AROUND_A_REQUEST = 40
_ENDING = 8
_RELATED_SHARE = 0.25
_REMEMBERED = 64


class Judge(NamedTuple):
    """What the verdicts of one job depend on."""

    threshold: float
    always_strict: bool
    weights: Array
    unique_weight: float  # of a word that one row has
    attested_weight: float  # of one that more rows have than the two in question
    top_weight: float
    lexicon: Array
    letters: Array  # the codes of a to z


class Side(NamedTuple):
    """A text or a part of one."""

    tokens: Array
    forms: Array
    flags: int  # those of the whole text
    size: int  # and its length


@kernel
def side_of(tokens: Array, forms: Array) -> Side:
    return Side(tokens, forms, signed(forms[0] if len(forms) else 0), len(tokens))


@kernel
def part_of(side: Side, start: int, end: int) -> Side:
    return Side(side.tokens[start:end], side.forms[start:end], side.flags, side.size)


@kernel
def chosen_of(side: Side, wanted: Array) -> Side:
    places = np.flatnonzero(wanted)
    return Side(side.tokens[places], side.forms[places], side.flags, side.size)


@kernel
def differ(own: Side, other: Side, role: int, likeness: int, judge: Judge) -> bool:
    """Whether `own` says something else than `other`."""
    if own.flags & other.flags & form.STRUCTURED:  # comments would lead the alignment astray
        if differ_in_code(own, other):
            return True
        own = chosen_of(own, own.forms & LITERAL == 0)
        other = chosen_of(other, other.forms & LITERAL == 0)
    found = edits(own.tokens, other.tokens)
    if _differ_in_writing(own, other, found, role, judge):
        return True
    doubts = 0
    vocabulary = np.empty(0, np.uint64)
    for number in range(len(found)):
        start, end, other_start, other_end = found[number]
        if likeness == EXCERPT and start == end and start in (0, len(own.tokens)):
            continue
        added, dropped, _ = surplus(own.tokens[start:end], other.tokens[other_start:other_end], WORD, False)
        new = part_of(own, start, end)
        old = part_of(other, other_start, other_end)
        is_answer = role in (WITNESSED, PROMPT) and start > 0 and own.forms[start - 1] & form.ANSWERS != 0
        kind = _kind_of_edit(own, other, found[number], added, dropped, ANSWER if is_answer else role, judge)
        if kind == _NOISE and role == PLAIN and min(added, dropped) > 0 and max(added, dropped) > _FEW_WORDS:
            vocabulary = vocabulary if len(vocabulary) else vocabulary_of(other.tokens)
            kind = _DECISIVE if is_related(_not_in(new, old), vocabulary, judge) else kind
        may_be_slot = kind == _NOISE and _has_content(new, judge) and _has_content(old, judge)
        if may_be_slot and _is_watched(own, other, role) and _is_repeated(own, other, found, number):
            kind = _DECISIVE
        is_certain = kind == _FILLER or (kind == _SLIP and _is_one_unknown(new, old, judge))
        if kind == _DECISIVE or (likeness == LOOSE and not is_certain):
            return True
        # What differs at the end may follow from the doubtful edit, as an answer does from its question.
        is_scattered = kind == _SLIP or (kind == _NOISE and end <= len(own.tokens) - _AROUND_A_REQUEST)
        doubts += (kind == _DOUBTFUL) - is_scattered
    return doubts > 0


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
def _not_in(side: Side, other: Side) -> Side:
    vocabulary = vocabulary_of(other.tokens)
    is_new = np.empty(len(side.tokens), np.bool_)
    for token in range(len(is_new)):
        is_new[token] = not vocabulary[find_slot(vocabulary, U64(side.tokens[token]))]
    return chosen_of(side, is_new)


@kernel
def _differ_in_writing(own: Side, other: Side, found: Array, role: int, judge: Judge) -> bool:
    """Among the tokens that agree: in their case, their indentation or the marks beside them."""
    if len(other.tokens) and not other.flags & form.KNOWN:
        return depends_on_writing(own, role, judge)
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
    is_request = role >= WITNESSED or either & ASKS != 0
    is_name = other_form & form.ALL_CAPITALS != 0 or not _is_function_word(side, token, judge)
    return _is_unit(side, token, judge) or (is_request and is_name)


@kernel
def _is_function_word(side: Side, token: int, judge: Judge) -> bool:
    return is_listed(judge.lexicon, words.FUNCTION, side.tokens[token]) and side.forms[token] & form.ALL_CAPITALS == 0


@kernel
def _is_unit(side: Side, token: int, judge: Judge) -> bool:
    """Whether it is a short word after a number, or joined to one."""
    if side.forms[token] & form.LONG_WORD or not side.forms[token] & (form.CASE | form.LOWER):
        return False
    if side.tokens[token] & 3 == NUMBER:
        return side.forms[token] & form.INNER_CAPITAL != 0
    return token > 0 and side.tokens[token - 1] & 3 == NUMBER and not _is_function_word(side, token, judge)


@kernel
def _has_one_case(side: Side) -> bool:
    flags = flags_in(side.forms, 0, len(side.forms))
    return not flags & form.CASE or not flags & form.LOWER


@kernel
def depends_on_writing(side: Side, role: int, judge: Judge) -> bool:
    """Whether it could differ from a text with the same tokens, of which nothing else is known."""
    is_strict = role != PLAIN or side.size <= _SHORT_TEXT
    for token in range(len(side.tokens)):
        flags = side.forms[token]
        if flags & CODE and flags & LITERAL:
            return True
        if (flags & LITERAL or _is_unit(side, token, judge)) and (is_strict or flags & form.INNER_CAPITAL):
            return True
    return False


@kernel
def _is_watched(own: Side, other: Side, role: int) -> bool:
    """Whether one word can make this another text."""
    return role != PLAIN or (own.flags | other.flags) & form.TASK != 0 or min(own.size, other.size) <= _LONG_TEXT


@kernel
def _kind_of_edit(own: Side, other: Side, edit: Array, added: int, dropped: int, role: int, judge: Judge) -> int:
    """`added` and `dropped` count the words that only one side of it has."""
    start, end, other_start, other_end = edit
    new = part_of(own, start, end)
    old = part_of(other, other_start, other_end)
    new_flags = flags_in(new.forms, 0, end - start)
    flags = new_flags | flags_in(old.forms, 0, other_end - other_start)
    is_passage = (start == end or other_start == other_end) and added + dropped >= _SHORTEST_PASSAGE
    text_flags = own.flags | other.flags
    is_task = text_flags & form.TASK != 0 and role != ANSWER
    is_strict = role != PLAIN or judge.always_strict or text_flags & form.LABELLED != 0
    size = min(own.size, other.size)
    if role == CONTRASTED or (flags & LITERAL and not is_passage):
        return _DECISIVE
    if _has_code(new) or (_has_code(old) and (is_strict or not other.flags & form.PROSE)):
        return _DECISIVE
    to_the_end = own.size - end if len(own.tokens) == own.size else own.size
    if start == end and start and not (len(old.forms) and old.forms[0] & form.OPENS):
        new_flags = own.forms[start - 1] & (ASKS if start < len(own.forms) or is_task else 0)  # it lacks a clause
    is_cut_short = start == end == len(own.tokens)
    asks = (new_flags if is_passage and is_cut_short else flags | new_flags) & ASKS != 0 and role != ANSWER
    if is_cut_short and not is_strict and not asks and size >= _SHORTEST_PREFIX:
        return _PASSAGE  # the other has all of it
    doubt = _NOISE
    new_guards = of_classes(new.tokens, NUMBER, TERM)
    old_guards = of_classes(old.tokens, NUMBER, TERM)
    if not equal(new_guards, old_guards):
        ahead = flags_in(own.forms, start, min(end + _AROUND_A_REQUEST, len(own.forms)))
        is_posed = not is_passage and (asks or (is_task and (to_the_end < _ENDING or ahead & ASKS != 0)))
        is_exchanged = len(new_guards) > 0 and len(old_guards) > 0
        if is_strict or size <= _SHORT_TEXT or (is_exchanged and (is_posed or size <= _LONG_TEXT)):
            return _DECISIVE
        doubt = _DOUBTFUL if is_posed or size <= _LONG_TEXT else doubt
    elif _is_filler(new, old, judge):
        return _FILLER
    elif _is_misspelt(new, old, judge):
        is_slot = role == PROMPT or (role == PLAIN and asks and _has_name(new)) or not flags & form.LONG_WORD
        return _DOUBTFUL if is_slot and not _is_one_unknown(new, old, judge) else _SLIP
    if role == PROMPT:
        return _DECISIVE
    if is_passage:
        return _DECISIVE if role == WITNESSED or asks else _PASSAGE
    if max(added, dropped) > _FEW_WORDS and (asks or role == WITNESSED or (is_task and min(added, dropped) > 0)):
        return _DECISIVE
    if asks and (role == WITNESSED or text_flags & form.LABELLED):
        return _DECISIVE
    if not added + dropped:  # the same words in another order
        return _DOUBTFUL if asks or is_task or role != PLAIN else doubt
    is_at_an_edge = to_the_end < _SHORT_TEXT or (is_task and start < _SHORT_TEXT)
    if not added or not dropped:
        is_telling = (asks and is_at_an_edge) or (size <= _SHORT_TEXT and (_has_name(new) or _has_name(old)))
        return _DOUBTFUL if is_telling and (_has_content(new, judge) or _has_content(old, judge)) else doubt
    if _has_opposites(new, old, judge) and (asks or _is_watched(own, other, role)):
        return _DOUBTFUL
    if _has_content(new, judge) != _has_content(old, judge) and other.flags & form.KNOWN:
        return doubt  # a template's slot takes words of one kind
    is_last = to_the_end < (_FEW_WORDS if role == ANSWER else _ENDING) and (is_task or role != PLAIN)
    is_renamed = _has_name(new) and (_has_name(old) or not other.flags & form.KNOWN) and _is_watched(own, other, role)
    is_statement = role == PLAIN and size <= _ONE_SENTENCE
    return _DOUBTFUL if (asks and (is_task or is_at_an_edge)) or is_last or is_renamed or is_statement else doubt


@kernel
def _has_code(side: Side) -> bool:
    return bool(np.any(side.forms & (CODE | LITERAL) == CODE | LITERAL))


@kernel
def _has_name(side: Side) -> bool:
    return bool(np.any(side.forms & (form.CAPITAL | form.OPENS) == form.CAPITAL))


@kernel
def _has_opposites(new: Side, old: Side, judge: Judge) -> bool:
    for token in new.tokens[:_ENDING]:
        for other in old.tokens[:_ENDING]:
            if are_opposites(judge.lexicon, token, other):
                return True
    return False


@kernel
def _is_filler(new: Side, old: Side, judge: Judge) -> bool:
    """Whether both are nothing but articles and courtesies. A capital A within a sentence is neither."""
    for side in (new, old):
        for token in range(len(side.tokens)):
            is_name = side.forms[token] & (form.CAPITAL | form.OPENS | form.LONG_WORD) == form.CAPITAL
            if is_name or not is_listed(judge.lexicon, words.FILLER, side.tokens[token]):
                return False
    return True


@kernel
def _has_content(side: Side, judge: Judge) -> bool:
    at = 0
    while at < len(side.tokens) and _is_function_word(side, at, judge):
        at += 1
    return at < len(side.tokens)


@kernel
def _is_misspelt(new: Side, old: Side, judge: Judge) -> bool:
    """Whether one word is the other with its letters in another order, or with one more."""
    if len(new.tokens) != 1 or len(old.tokens) != 1 or not new.forms[0] & old.forms[0] & form.KNOWN:
        return False
    gap = (np.int64(new.forms[0] >> form.DETAIL_SHIFT) - np.int64(old.forms[0] >> form.DETAIL_SHIFT)) & 0xFFFF
    return gap == 0 or bool(np.any((judge.letters == gap) | (judge.letters == 0x10000 - gap)))


@kernel
def _is_one_unknown(new: Side, old: Side, judge: Judge) -> bool:
    """Whether the corpus has just one of two words elsewhere. "Trail" is no misspelling of "trial"."""
    first = judge.weights[slot_of(new.tokens[0])]
    second = judge.weights[slot_of(old.tokens[0])]
    return bool(max(first, second) >= judge.unique_weight and min(first, second) <= judge.attested_weight)


@kernel
def _is_repeated(own: Side, other: Side, found: Array, number: int) -> bool:
    """Whether an earlier edit made the same exchange."""
    start, end, other_start, other_end = found[number]
    for earlier in found[max(number - _REMEMBERED, 0) : number if start < end and other_start < other_end else 0]:
        is_same = equal(own.tokens[earlier[0] : earlier[1]], own.tokens[start:end])
        if is_same and equal(other.tokens[earlier[2] : earlier[3]], other.tokens[other_start:other_end]):
            return True
    return False


@kernel
def vocabulary_of(tokens: Array) -> Array:
    """A table of the tokens, and of each two that follow one another."""
    return tally(tokens.astype(np.uint64), shingles(tokens, 2))[0]


@kernel
def is_related(side: Side, vocabulary: Array, judge: Judge) -> bool:
    """Whether it is about the vocabulary's text: that has a good share of its names and long words, by their rarity."""
    pairs = shingles(side.tokens, 2)
    shared = total = 0.0
    for token in range(len(side.tokens)):
        flags = side.forms[token]
        is_content = flags & form.LONG_WORD != 0 or flags & (form.CAPITAL | form.OPENS) == form.CAPITAL
        if is_content and not is_listed(judge.lexicon, words.FUNCTION, side.tokens[token]):
            # One character of an unspaced script is too little of a word.
            key = pairs[min(token, len(pairs) - 1)] if is_unspaced(flags) else U64(side.tokens[token])
            weight = judge.weights[slot_of(side.tokens[token])]
            total += weight
            shared += weight * (vocabulary[find_slot(vocabulary, key)] != 0)
    return shared > _RELATED_SHARE * total
