"""What an encoder is nearly blind to: numbers, negations, names, opposites, and who does what to whom."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from data_utils.dedup.kernels import word_lists

CONTENT, NAME, NUMBER, NEGATION, FUNCTION, COORDINATOR = range(6)
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(
    rf"(?:(?<![\w)])-)?\d+(?:,\d{{3}})*(?:\.\d+)?|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|[+*=<>^\u00d7\u00f7,&/\u3001.!?\n]"
    r"|(?<=\d )-(?= \d)"
)
_ENDING = re.compile(r"(?<=...)(?:ing|ed|es|ly|s|e)$")
_PREFIX = re.compile(f"^(?:{'|'.join(word_lists.NEGATING_PREFIXES)})(?=...)")
_NEGATED = 0x15555555  # "unsafe" has the hash of "safe" with these bits flipped, since an index keeps no text
_SHORTEST_RATIO = 0.6
Gap = tuple[int, ...]


def words_of(text: str) -> list[int]:
    """Each word as the hash of its stem above its kind."""
    words = []
    opens_sentence = True
    for word in _WORD.findall(unicodedata.normalize("NFKC", text)):
        if word not in ".!?\n":
            words.append(_word(word, opens_sentence))
        opens_sentence = word in ".!?\n"
    return words


@lru_cache(maxsize=2**16)
def _word(written: str, opens_sentence: bool = True) -> int:
    word = written.casefold()
    if word in word_lists.COORDINATORS:
        kind = COORDINATOR
    elif word in word_lists.NEGATIONS or word in word_lists.OTHER_NEGATIONS:
        kind = NEGATION
    elif word in word_lists.FUNCTION_WORDS:
        kind = FUNCTION
    elif word in word_lists.NUMBER_WORDS or not word[0].isalpha():
        kind = NUMBER
        word = f"{word_lists.NUMBER_WORDS[word]:.10g}" if word in word_lists.NUMBER_WORDS else word.replace(",", "")
    else:
        kind = NAME if written[0].isupper() and not opens_sentence else CONTENT
        rest = _PREFIX.sub("", word)
        return (zlib.crc32(_ENDING.sub("", rest).encode()) >> 3 ^ _NEGATED * (rest != word)) << 3 | kind
    return zlib.crc32(word.encode()) >> 3 << 3 | kind


_OPPOSITES = [(_word(first) >> 3, _word(second) >> 3) for first, second in word_lists.OPPOSITES]
_ARTICLES = set(map(_word, ("a", "an", "the")))
_DIRECTIONS = set(map(_word, ("from", "to")))


def may_mean_the_same(first: Sequence[int], second: Sequence[int], same_script: bool) -> bool:
    """False if the words alone show that two texts say different things."""
    if first == second:
        return True
    numbers = [sorted(word for word in words if word & 7 == NUMBER) for words in (first, second)]
    negations = [sum(word & 7 == NEGATION for word in words) for words in (first, second)]
    if numbers[0] != numbers[1] or bool(negations[0]) != bool(negations[1]):
        return False
    if not same_script:
        return True
    if negations[0] != negations[1] or min(len(first), len(second)) < _SHORTEST_RATIO * max(len(first), len(second)):
        return False
    stems = [{word >> 3 for word in words} for words in (first, second)]
    only = stems[0] - stems[1], stems[1] - stems[0]
    if all(
        any(word & 7 == NAME and word >> 3 in own for word in words)
        for words, own in zip((first, second), only, strict=True)
    ):
        return False
    if any((one in only[0] and other in only[1]) or (other in only[0] and one in only[1]) for one, other in _OPPOSITES):
        return False
    return not any(stem ^ _NEGATED in only[1] for stem in only[0]) and _keeps_roles(first, second)


def reworded_share(first: Sequence[int], second: Sequence[int]) -> float:
    """The share of the two texts' content words that only one of them has."""
    own, other = ({word >> 3 for word in words if word & 7 <= NAME} for words in (first, second))
    return len(own ^ other) / max(len(own) + len(other), 1)


class _Block(NamedTuple):
    """Shared words that follow one another in both texts."""

    rank: int  # of its first word among the second text's shared words
    start: int  # the same, in the first text
    size: int

    @property
    def end(self) -> int:
        return self.rank + self.size


def _keeps_roles(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether the shared words are in one order, but for phrases that moved and items of a list that changed places."""
    places = [_numbered(words) for words in (first, second)]
    shared = [[key for key in own if key in other] for own, other in (places, places[::-1])]
    ranks = {key: rank for rank, key in enumerate(shared[1])}
    gaps = []  # what stands ahead of each shared word, and after the last
    for words, own, keys in zip((first, second), places, shared, strict=True):
        edges = [-1, *(own[key] for key in keys), len(words)]
        gaps.append([tuple(words[left + 1 : right]) for left, right in pairwise(edges)])
    if any(
        {_link(gap), _link(gaps[1][ranks[key]])} == _DIRECTIONS for key, gap in zip(shared[0], gaps[0], strict=False)
    ):
        return False
    blocks: list[_Block] = []
    for start, rank in enumerate(ranks[key] for key in shared[0]):
        if blocks and blocks[-1].end == rank:
            blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + 1)
        else:
            blocks.append(_Block(rank, start, 1))
    # No block may move twice: three such swaps would exchange a subject with its object.
    at = 0
    while at < len(blocks) - 1:
        left, right = blocks[at : at + 2]
        if right.end == left.rank:
            around = [gaps[0][edge] for edge in (left.start, right.start, right.start + right.size)]
            if _may_swap(around, [gaps[1][edge] for edge in (right.rank, left.rank, left.end)], left.size + right.size):
                blocks[at : at + 2] = right, left
                at += 1
        at += 1
    return blocks == sorted(blocks)


def _numbered(words: Sequence[int]) -> dict[tuple[int, int], int]:
    """The place of each content word, by its stem and how often that has come before."""
    seen: Counter[int] = Counter()
    places = {}
    for place, word in enumerate(words):
        if word & 7 <= NEGATION:
            seen[word >> 3] += 1
            places[word >> 3, seen[word >> 3]] = place
    return places


def _may_swap(gaps: list[Gap], other_gaps: list[Gap], sizes: int) -> bool:
    """The gaps are before, between and after the two blocks."""
    if any(word & 7 <= NEGATION for gap in (*gaps, *other_gaps) for word in gap):
        return False  # one half of an exchange, whose other half was reworded
    if gaps[1] == other_gaps[1]:  # "A and B" may turn round, but not "A of B"
        return any(word & 7 == COORDINATOR for word in gaps[1])
    takes_its_link = _link(gaps[0]) == _link(other_gaps[1]) and _link(gaps[1]) == _link(other_gaps[0])
    return takes_its_link and sizes > 2


def _link(gap: Gap) -> int | None:
    """The preposition or the like that ties a phrase to its sentence."""
    return next((word for word in reversed(gap) if word & 7 == FUNCTION and word not in _ARTICLES), None)
