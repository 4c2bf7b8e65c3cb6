"""Reads the characters of one folded text."""

from typing import NamedTuple

from data_utils.dedup.kernels import characters as char
from data_utils.dedup.kernels.hashing import Array, inner, signed

_TAB = 4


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
def indentation(folded: Array, at: int, length: int) -> tuple[int, int]:
    """In columns, and where it ends."""
    columns = 0
    while at < length and folded[at] >> 28 == char.SPACE:
        columns += _TAB - columns % _TAB if code_at(folded, at) == ord("\t") else 1
        at += 1
    return columns, at


@inner
def opens_comment(folded: Array, at: int) -> bool:
    if code_at(folded, at) == ord("/"):
        return code_at(folded, at + 1) == ord("/")
    return code_at(folded, at) == ord("#") and class_at(folded, at + 1) >= char.PUNCTUATION


@inner
def quote_after(folded: Array, at: int, quote: int) -> int:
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
