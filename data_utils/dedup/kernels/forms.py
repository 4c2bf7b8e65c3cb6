"""A token's form: what its hash leaves out, and the part that it plays in its text. Indexes store these bits."""

from typing import Any

from data_utils.dedup.kernels.hashing import Array, inner

OPENS = 1 << 0  # a sentence or a paragraph
OPENS_LINE = 1 << 1
CODE = 1 << 2  # in a line of code or data
LITERAL = 1 << 3  # in code, comments aside, or in a formula: how it is written is its meaning
ASKS = 1 << 4  # in a question or an instruction
ANSWERS = 1 << 5  # after the label of a transcript's last answer
ITEM = 1 << 6  # in a numbered line
LONG_WORD = 1 << 7  # of five letters or more, or a character of an unspaced script
LOWER = 1 << 8  # it opens with a small letter
CAPITAL = 1 << 9
INNER_CAPITAL = 1 << 10
ALL_CAPITALS = 1 << 11
INTRODUCED = 1 << 12  # it follows a colon
CASE = CAPITAL | INNER_CAPITAL | ALL_CAPITALS
# Above these bits lies a hash of a literal token's writing, or else the sum of a word's letters.
DETAIL_SHIFT = 16
FLAGS = 2**DETAIL_SHIFT - 1

# The traits of a whole text.
KNOWN = 1 << 0  # unset in an index of release 0.1.0, which has no forms
PROSE = 1 << 1  # sentences, with no code, markup or labels among them
STRUCTURED = 1 << 2  # code or data throughout
TERSE = 1 << 3  # lines that are no sentences
TASK = 1 << 4  # it opens or ends with a request, or has a labelled one
LABELLED = 1 << 5
MARKS_SHIFT = 8  # above it lies a hash of the marks that are not a sentence's punctuation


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
