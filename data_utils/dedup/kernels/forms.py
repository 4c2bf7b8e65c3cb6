"""A token's form: what its hash leaves out, and the part that it plays in its text. Indexes store these bits."""

from typing import Any

from data_utils.dedup.kernels.hashing import Array, inner

KNOWN = 1 << 0  # unset in an index of release 0.1.0
OPENS = 1 << 1  # a sentence or a paragraph
OPENS_LINE = 1 << 2
CODE = 1 << 3  # in a line of code or data
LITERAL = 1 << 4  # in code, comments aside, or in a formula: how it is written is its meaning
ASKS = 1 << 5  # in a question or an instruction
LONG_WORD = 1 << 6  # of five letters or more, or a character of an unspaced script
CAPITAL = 1 << 7  # its first letter is one
INNER_CAPITAL = 1 << 8
ALL_CAPITALS = 1 << 9
CASE = CAPITAL | INNER_CAPITAL | ALL_CAPITALS
LOWER = 1 << 10  # it opens with a small letter
ANSWERS = 1 << 11  # after the label of a transcript's last answer
# On a text's first token, and true of the whole text:
PROSE = 1 << 12  # sentences, with no code or data among them
STRUCTURED = 1 << 13  # code or data throughout
TASK = 1 << 14  # it opens or ends with a request, or has a labelled one
LABELLED = 1 << 15
# Above these bits lies a hash of a literal token's writing, or else the sum of a word's letters.
DETAIL_SHIFT = 16
FLAGS = 2**DETAIL_SHIFT - 1


@inner
def is_unspaced(flags: Any) -> bool:
    """Whether it is a character of an unspaced script, or a long word of another script without case."""
    return bool(flags & (LONG_WORD | LOWER | CASE) == LONG_WORD)


@inner
def flags_in(forms: Array, start: int, end: int) -> Any:
    """Those that any token of the range has."""
    found = 0
    for at in range(start, end):
        found |= forms[at]
    return found & FLAGS


@inner
def add_flags(forms: Array, start: int, end: int, flags: int) -> None:
    for at in range(start, end):
        forms[at] |= flags
