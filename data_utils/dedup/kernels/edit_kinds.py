"""What one edit means where it stands."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels import lexicon as words
from data_utils.dedup.kernels.forms import ASKS, CODE, LITERAL, OPENS, flags_in
from data_utils.dedup.kernels.hashing import Array, equal, kernel
from data_utils.dedup.kernels.lexicon import are_opposites, is_listed
from data_utils.dedup.kernels.sides import (
    ANSWER,
    CONTRASTED,
    ONE_SENTENCE,
    PLAIN,
    PROMPT,
    WITNESSED,
    Judge,
    Side,
    is_function_word,
    part_of,
)
from data_utils.dedup.kernels.statistics import slot_of
from data_utils.dedup.kernels.token_sets import of_classes, surplus
from data_utils.dedup.kernels.tokens import NUMBER, TERM, WORD

# A DOUBTFUL edit changes the meaning, unless as many others are scattered slips or noise.
FILLER, SLIP, PASSAGE, NOISE, DOUBTFUL, DECISIVE = range(6)
# All in tokens.
FEW_WORDS = 2
AROUND_A_REQUEST = 40
_SHORT_TEXT = 64
_LONG_TEXT = 300  # beyond it, a changed number or name in plain text is a date stamp or the like
_SHORTEST_EXCERPT = 20
_SHORTEST_PASSAGE = 4
_SHORT_SENTENCE = 10
_ENDING = 8


class Edit(NamedTuple):
    new: Side  # of the later text, which may be removed
    old: Side
    added: int  # words that only the new side has
    dropped: int
    start: int  # tokens of the later text before it
    to_the_end: int  # and after it
    role: int
    is_task: bool  # whether it stands in a text that asks for something
    asks: bool  # and in the very request
    size: int  # of the shorter text


@kernel
def edit_at(own: Side, other: Side, place: Array, role: int) -> Edit:
    """`place` is a line of `alignment.edits`."""
    start, end, other_start, other_end = place
    new = part_of(own, start, end)
    old = part_of(other, other_start, other_end)
    is_whole = len(own.tokens) == own.size
    if role in (WITNESSED, PROMPT) and start and own.forms[start - 1] & form.ANSWERS:
        role = ANSWER
    is_task = (own.traits | other.traits) & form.TASK != 0 and role != ANSWER
    if is_whole and end - start == 1 and len(old.tokens) >= _SHORTEST_PASSAGE and _is_broken_off(own, start, role):
        new = part_of(own, start, start)
    asks = flags_in(new.forms, 0, len(new.forms))
    if len(new.tokens) or (end < len(own.tokens) and (start or own.traits & form.TASK)):  # else it is merely truncated
        asks |= flags_in(old.forms, 0, len(old.forms))
    is_a_clause = not len(new.tokens) and len(old.tokens) <= _SHORT_SENTENCE
    if is_a_clause and start and not flags_in(old.forms, 0, len(old.forms)) & OPENS:
        asks |= own.forms[start - 1]
    added, dropped, _ = surplus(new.tokens, old.tokens, WORD, False)
    before = start if is_whole else own.size
    after = own.size - end if is_whole else own.size
    size = min(own.size, other.size)
    return Edit(new, old, added, dropped, before, after, role, is_task, asks & ASKS != 0 and role != ANSWER, size)


@kernel
def _is_broken_off(own: Side, token: int, role: int) -> bool:
    """Whether it may be half a word at the start or the end of a truncated text."""
    may_be_a_slot = ASKS | LITERAL | (form.CASE if role == ANSWER or own.traits & form.TASK else 0)
    is_plain_word = own.tokens[token] & 3 == WORD and not own.forms[token] & may_be_a_slot
    return role <= ANSWER and token in (0, own.size - 1) and is_plain_word and not own.traits & form.LABELLED


@kernel
def is_watched(edit: Edit) -> bool:
    """Whether one word can make this another text."""
    return edit.role != PLAIN or edit.is_task or edit.size <= _LONG_TEXT


@kernel
def kind_of(edit: Edit, own: Side, judge: Judge) -> int:
    new = edit.new
    old = edit.old
    traits = new.traits | old.traits
    is_one_sided = not len(new.tokens) or not len(old.tokens)
    is_passage = is_one_sided and edit.added + edit.dropped >= _SHORTEST_PASSAGE
    is_strict = edit.role != PLAIN or judge.always_strict or traits & (form.LABELLED | form.TERSE) != 0
    if edit.role == CONTRASTED:
        return DECISIVE
    if is_one_sided and not is_strict and not edit.asks and _is_a_frame(edit):
        return PASSAGE
    flags = flags_in(new.forms, 0, len(new.forms)) | flags_in(old.forms, 0, len(old.forms))
    if _has_code(new) or _has_code(old) or (flags & LITERAL and not is_passage):
        return DECISIVE
    doubt = _kind_by_numbers(edit, own, is_strict, is_passage)
    if doubt == DECISIVE:
        return DECISIVE
    if doubt == FILLER and _is_filler(new, old, judge):
        return FILLER
    if doubt == FILLER and _is_misspelt(new, old, judge):
        is_slot = edit.role == PROMPT or (edit.role == PLAIN and edit.asks and _has_name(new))
        return DOUBTFUL if (is_slot or not flags & form.LONG_WORD) and not _is_one_unknown(new, old, judge) else SLIP
    if edit.role == PROMPT:
        return DECISIVE
    is_large = max(edit.added, edit.dropped) > FEW_WORDS
    if traits & form.TERSE and not (is_one_sided and edit.role == ANSWER):  # a line of a script, a log or a list
        return DECISIVE if is_large else DOUBTFUL
    if edit.asks and (is_large or edit.role == WITNESSED or traits & form.LABELLED):
        return DECISIVE
    if is_large and edit.role == WITNESSED:
        return DECISIVE
    if is_large and not is_one_sided and (edit.is_task or not old.traits & form.KNOWN):
        return DECISIVE
    if is_passage:
        return PASSAGE
    is_instruction = doubt == FILLER and _is_in_a_short_outer_sentence(edit, own, judge)
    return DOUBTFUL if is_instruction or _may_fill_a_slot(edit, judge) else max(doubt, NOISE)


@kernel
def is_idle(edit: Edit, kind: int, judge: Judge) -> bool:
    """Whether it is so surely harmless that the texts need have less in common."""
    if kind == SLIP:
        return _is_one_unknown(edit.new, edit.old, judge)
    if kind != NOISE or max(edit.added, edit.dropped) != 1 or edit.asks:
        return kind == FILLER and edit.role <= ANSWER
    if edit.role == ANSWER:
        return edit.size >= _SHORTEST_EXCERPT
    has_any_content = has_content(edit.new, judge) or has_content(edit.old, judge)
    return edit.role == PLAIN and edit.size > ONE_SENTENCE and not has_any_content


@kernel
def _is_a_frame(edit: Edit) -> bool:
    """Whether the later text is an excerpt of the other, or just has a short line such as a menu around its prose."""
    if (edit.start and edit.to_the_end) or edit.size < _SHORTEST_EXCERPT:
        return False
    if not len(edit.new.tokens):
        return not edit.new.traits & form.STRUCTURED and (not edit.to_the_end or edit.dropped >= _SHORTEST_PASSAGE)
    is_a_line = edit.new.forms[0] & form.OPENS_LINE != 0 and len(edit.new.tokens) <= _SHORT_SENTENCE
    has_figures = len(of_classes(edit.new.tokens, NUMBER, TERM)) > FEW_WORDS
    return is_a_line and _has_code(edit.new) and edit.old.traits & form.PROSE != 0 and not has_figures


@kernel
def _kind_by_numbers(edit: Edit, own: Side, is_strict: bool, is_passage: bool) -> int:
    """By its numbers, operators and negations alone. FILLER if those are the same."""
    new = of_classes(edit.new.tokens, NUMBER, TERM)
    old = of_classes(edit.old.tokens, NUMBER, TERM)
    if equal(new, old):
        return FILLER
    end = min(edit.start + len(edit.new.tokens) + AROUND_A_REQUEST, len(own.forms))
    is_near = edit.is_task and (edit.to_the_end < _ENDING or flags_in(own.forms, edit.start, end) & ASKS != 0)
    counts = edit.size <= _LONG_TEXT or (not is_passage and (edit.asks or is_near))
    if is_strict or edit.size <= _SHORT_TEXT or (counts and len(new) and len(old)):
        return DECISIVE
    return DOUBTFUL if counts else NOISE


@kernel
def _may_fill_a_slot(edit: Edit, judge: Judge) -> bool:
    """Whether a few plain words may be what a template was filled with."""
    new = edit.new
    old = edit.old
    is_statement = edit.role == PLAIN and edit.size <= ONE_SENTENCE
    is_known = old.traits & form.KNOWN != 0
    is_at_an_edge = edit.to_the_end < _SHORT_TEXT or (edit.is_task and edit.start < _SHORT_TEXT)
    if not edit.added + edit.dropped:  # the same words in another order
        return edit.asks or edit.is_task or edit.role != PLAIN
    if not edit.added or not edit.dropped:
        is_telling = (edit.asks and is_at_an_edge) or (is_statement and (_has_name(new) or _has_name(old)))
        return is_telling and (has_content(new, judge) or has_content(old, judge))
    if _has_opposites(new, old, judge) and (edit.asks or is_watched(edit)):
        return True
    if has_content(new, judge) != has_content(old, judge):
        return False  # a slot takes words of one kind
    if edit.asks and (edit.is_task or is_at_an_edge):
        return True
    if _has_name(new) and (_has_name(old) or not is_known) and is_watched(edit):
        return True
    if is_statement:
        return True
    return edit.to_the_end < (FEW_WORDS if edit.role == ANSWER else _ENDING) and (edit.is_task or edit.role != PLAIN)


@kernel
def _is_in_a_short_outer_sentence(edit: Edit, own: Side, judge: Judge) -> bool:
    """That is where an instruction stands, in whatever language. One that is replaced whole is more often a footer."""
    is_exchange = has_content(edit.new, judge) and has_content(edit.old, judge)
    if edit.role != PLAIN or not is_exchange or max(edit.added, edit.dropped) > FEW_WORDS:
        return False
    opens = OPENS | form.OPENS_LINE
    end = own.size - edit.to_the_end
    if edit.start < _SHORT_SENTENCE and not flags_in(own.forms, 1, end) & opens:
        return flags_in(own.forms, end, min(_SHORT_SENTENCE + 1, own.size)) & opens != 0
    if edit.to_the_end < _SHORT_SENTENCE and not flags_in(own.forms, end, own.size) & opens:
        return flags_in(own.forms, max(own.size - _SHORT_SENTENCE, 0), end) & opens != 0
    return False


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
def has_content(side: Side, judge: Judge) -> bool:
    for at in range(len(side.tokens)):
        if not is_function_word(side, at, judge):
            return True
        if side.forms[at] & ASKS and is_listed(judge.lexicon, words.INTERROGATIVE, side.tokens[at]):
            return True
    return False


@kernel
def _is_misspelt(new: Side, old: Side, judge: Judge) -> bool:
    """Whether one word is the other with its letters in another order, or with one more."""
    if len(new.tokens) != 1 or len(old.tokens) != 1 or not old.traits & form.KNOWN:
        return False
    gap = (np.int64(new.forms[0] >> form.DETAIL_SHIFT) - np.int64(old.forms[0] >> form.DETAIL_SHIFT)) & 0xFFFF
    return gap == 0 or bool(np.any((judge.letters == gap) | (judge.letters == 0x10000 - gap)))


@kernel
def _is_one_unknown(new: Side, old: Side, judge: Judge) -> bool:
    """Whether the corpus has just one of two words elsewhere. "Trail" is no misspelling of "trial"."""
    first = judge.weights[slot_of(new.tokens[0])]
    second = judge.weights[slot_of(old.tokens[0])]
    return bool(max(first, second) >= judge.unique_weight and min(first, second) <= judge.attested_weight)
