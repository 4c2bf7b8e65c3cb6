"""One text of a pair, as the kernels that judge the pair see it."""

from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels import lexicon as words
from data_utils.dedup.kernels.forms import is_unspaced
from data_utils.dedup.kernels.hashing import U64, Array, find_slot, kernel, shingles, signed, tally
from data_utils.dedup.kernels.lexicon import is_listed
from data_utils.dedup.kernels.row_tokens import FIELDS, RowTokens, field, field_forms
from data_utils.dedup.kernels.statistics import slot_of

# What a text is, in the order of how little may differ. A prompt is WITNESSED where the answers show that it asks the
# same. The answers of a pair are CONTRASTED where they are nearly equal, so that a detail is the whole preference.
PLAIN, ANSWER, WITNESSED, PROMPT, CONTRASTED = range(5)
ONE_SENTENCE = 40  # tokens
_RELATED_SHARE = 0.25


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
    traits: int  # those of the whole text
    size: int  # and its length


@kernel
def side(rows: RowTokens, row: int, slot: int) -> Side:
    tokens = field(rows, row, slot)
    return Side(tokens, field_forms(rows, row, slot), signed(rows.traits[row * FIELDS + slot]), len(tokens))


@kernel
def part_of(text: Side, start: int, end: int) -> Side:
    return Side(text.tokens[start:end], text.forms[start:end], text.traits, text.size)


@kernel
def chosen_of(text: Side, wanted: Array) -> Side:
    places = np.flatnonzero(wanted)
    return Side(text.tokens[places], text.forms[places], text.traits, text.size)


@kernel
def is_function_word(text: Side, token: int, judge: Judge) -> bool:
    return is_listed(judge.lexicon, words.FUNCTION, text.tokens[token]) and text.forms[token] & form.ALL_CAPITALS == 0


@kernel
def vocabulary_of(tokens: Array) -> Array:
    """A table of the tokens, and of each two that follow one another."""
    return tally(tokens.astype(np.uint64), shingles(tokens, 2))[0]


@kernel
def is_related(text: Side, vocabulary: Array, judge: Judge) -> bool:
    """Whether it is about the vocabulary's text: that has a good share of its names and long words, by their rarity."""
    pairs = shingles(text.tokens, 2)
    shared = total = 0.0
    for token in range(len(text.tokens)):
        flags = text.forms[token]
        is_content = flags & form.LONG_WORD != 0 or flags & (form.CAPITAL | form.OPENS) == form.CAPITAL
        if is_content and not is_listed(judge.lexicon, words.FUNCTION, text.tokens[token]):
            # One character of an unspaced script is too little of a word.
            key = pairs[min(token, len(pairs) - 1)] if is_unspaced(flags) else U64(text.tokens[token])
            weight = judge.weights[slot_of(text.tokens[token])]
            total += weight
            shared += weight * (vocabulary[find_slot(vocabulary, key)] != 0)
    return shared > _RELATED_SHARE * total
