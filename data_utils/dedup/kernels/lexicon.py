"""The English and Chinese words that show what a sentence is for, in a table that kernels can ask."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from data_utils.dedup.kernels import word_lists
from data_utils.dedup.kernels.hashing import U64, Array, find_slot, inner

# Long lists of words are easier to read as text.
# ruff: noqa: SIM905

FUNCTION, FILLER, ABBREVIATION, ANAPHOR, UNIT, OPPOSITE = range(6)
INTERROGATIVE, IMPERATIVE, POINTER, LEAD_IN, QUESTION_LABEL, ANSWER_LABEL = range(6, 12)
# These open more footers and statements than instructions.
_EVERYDAY = "add check given let print read return say take think use".split()
_WORDS = {
    FUNCTION: [*word_lists.FUNCTION_WORDS, "and", "or", "been", "other", "their", "after", "some", "more"],
    FILLER: "please kindly thanks a an the 请".split(),
    # A capitalised word of up to four letters is taken for one too.
    ABBREVIATION: "vs etc cf approx no fig al pp vol eg ie ca est dept calif messrs lieut comdr assoc figs".split(),
    INTERROGATIVE: "what which who whom whose when where why how".split(),
    IMPERATIVE: [*(word for word in word_lists.COMMANDS if word not in _EVERYDAY), "请"],
    LEAD_IN: "according based considering from given now using 根".split(),  # a request may follow its comma
    POINTER: ["above", "below"],
    # In another case, each is another unit.
    UNIT: "kb mb gb tb pb kbps mbps gbps mw mwh mv ma mah mj mhz mpa mn mm mg ml ms nm pa".split(),
    ANAPHOR: "he she they his her their then but however therefore also 他 她".split(),
    QUESTION_LABEL: "question q instruction input task prompt query problem user human 题 问".split(),
    ANSWER_LABEL: "answer response output assistant inst solution".split(),
}
_SIZE = 2**12


@inner
def _key(kind: int, token: Any, other: Any) -> Any:
    return U64(min(token, other)) >> U64(2) << U64(34) | U64(max(token, other)) >> U64(2) << U64(4) | U64(kind)


@inner
def is_listed(lexicon: Array, kind: int, token: Any) -> bool:
    return bool(lexicon[find_slot(lexicon, _key(kind, token, token))])


@inner
def are_opposites(lexicon: Array, token: Any, other: Any) -> bool:
    return bool(lexicon[find_slot(lexicon, _key(OPPOSITE, token, other))])


def make_lexicon(first_tokens: Callable[[Sequence[str]], Array]) -> Array:
    """`first_tokens` gives the token of each word."""
    entries = [(kind, token, token) for kind, words in _WORDS.items() for token in first_tokens(words)]
    sides = map(first_tokens, zip(*word_lists.OPPOSITES, strict=True))
    entries += [(OPPOSITE, token, other) for token, other in zip(*sides, strict=True)]
    table = np.zeros(_SIZE, np.uint64)
    for entry in entries:
        key = U64(_key(*entry))
        table[find_slot(table, key)] = key
    return table
