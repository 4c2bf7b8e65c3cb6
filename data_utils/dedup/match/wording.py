"""What an encoder is nearly blind to: numbers, negations, names, opposites, and who does what to whom."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from data_utils.dedup.kernels import word_lists
from data_utils.dedup.match.alignment import Block, align, reorderings
from data_utils.dedup.match.contrasts import CONTRASTS

CONTENT, NAME, NUMBER, NEGATION, FUNCTION, COORDINATOR = range(6)
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(
    rf"(?:(?<![\w)])-)?\d+(?:,\d{{3}})*(?:\.\d+)?|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|[+*=<>^\u00d7\u00f7,&/\u3001.!?\n]"
    r"|(?<=\d )-(?= \d)"
)
_ENDING = re.compile(r"(?<=...)(?:ing|ed|es|ly|s|e)$")
_PREFIX = re.compile(f"^(?:{'|'.join(word_lists.NEGATING_PREFIXES)})(?=...)")
_FULL_STOP = re.compile(r"[.\u3002][\s\"')\u2019\u201d]*$")
_CLOSING_MARKS = 16
_COMMAND = re.compile(
    rf"(?:^|[.!:;,\n] ?|\bthen )(?:{'|'.join(word_lists.COMMANDS)})\b|{'|'.join(word_lists.CHINESE_COMMANDS)}"
)
_OPENING = re.compile(r"(?:^|[.!\n] ?)([a-z]{2,}) ([a-z]+)")
_NEGATED = 0x15555555  # "unsafe" has the hash of "safe" with these bits flipped, since an index keeps no text
_SHORTEST_RATIO = 0.6
_LONGEST_DATE = 3
_MOST_REPEATS = 0.25
Words = Sequence[int]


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
_POSSESSIVES = set(map(_word, ("of", "s")))
_COMMA = _word(",")
_ONE = _word("one")
_LINKS = {_word(word): _word(group[0]) for group in word_lists.PREPOSITIONS for word in group}
_SUBORDINATORS = {_word(word) >> 3 for word in word_lists.SUBORDINATORS}
_INTERROGATIVES = {_word(word) >> 3: group[0] for group in word_lists.INTERROGATIVES for word in group}


def _sides_by_stem() -> dict[int, set[tuple[int, int]]]:
    """For each stem, the contrasts that it is in, with its side of each."""
    found: dict[int, set[tuple[int, int]]] = {}
    for contrast, sides in enumerate(CONTRASTS):
        for side, words in enumerate(sides):
            for word in words:
                found.setdefault(_word(word) >> 3, set()).add((contrast, side))
    return found


_SIDES = _sides_by_stem()


def _is_key(word: int) -> bool:
    """Whether it is content, a name, a number or a negation."""
    return word & 7 <= NEGATION


def key_stems(words: Words) -> list[int]:
    return [word >> 3 for word in words if _is_key(word)]


def is_statement(text: str) -> bool:
    """Whether it is whole sentences that ask nothing and address nobody. Any other text may be a task."""
    text = re.sub(r"[^\S\n]+", " ", unicodedata.normalize("NFKC", text).casefold().strip())
    if "?" in text or not _FULL_STOP.search(text[-_CLOSING_MARKS:]):
        return False
    if _COMMAND.search(text) or not word_lists.PERSONAL_WORDS.isdisjoint(_WORD.findall(text)):
        return False
    return not any(_opens_a_request(*words) for words in _OPENING.findall(text))


def _opens_a_request(word: str, following: str) -> bool:
    """No list has every verb, but little else stands ahead of an article at a sentence's start."""
    if word in word_lists.QUESTION_OPENERS:
        return True
    may_be_a_verb = _word(word) & 7 == CONTENT and word not in word_lists.SUBORDINATORS
    return may_be_a_verb and following in word_lists.DETERMINERS and not word.endswith(("ing", "ed", "ly"))


def may_mean_the_same(first: Words, second: Words, same_script: bool) -> bool:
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
    # In one order, so that the verdict is the same either way round.
    first, second = sorted([word for word in words if word not in _ARTICLES] for words in (first, second))
    return not _contradicts(first, second) and _keeps_roles(*_aligned(first, second))


def asks_otherwise(first: Words, second: Words) -> bool:
    """Whether each has a question word that the other lacks, or they differ in "one", which a task may count with."""
    own, other = ({_INTERROGATIVES.get(stem) for stem in _stems(words)} - {None} for words in (first, second))
    return bool(own - other and other - own) or first.count(_ONE) != second.count(_ONE)


def unpaired(first: Words, second: Words) -> list[list[bool]]:
    """For each word of either text, whether it is a key word with no partner in the other."""
    return [
        [_is_key(word) and place not in side.partners for place, word in enumerate(side.words)]
        for side in _aligned(first, second)
    ]


def gives_the_same_answer(first: Words, second: Words, prompt: Words) -> bool:
    """Whether the longer answer is the shorter with words of the prompt around it."""
    shorter, longer = sorted(map(key_stems, (first, second)), key=len)
    known = _stems([word for word in prompt if word & 7 != NEGATION])
    news = [[stem for stem in stems if stem not in known] for stems in (shorter, longer)]
    # Where the answer is itself a word of the prompt, it cannot be told from the others.
    return bool(news[0]) and news[0] == news[1] and set(shorter) <= set(longer)


def _stems(words: Words) -> set[int]:
    return {word >> 3 for word in words}


def _contradicts(first: Words, second: Words) -> bool:
    """Whether each has a name of its own, or one has the opposite of the other's word."""
    only = _stems(first) - _stems(second), _stems(second) - _stems(first)
    has_own_name = (
        any(word & 7 == NAME and word >> 3 in own for word in words)
        for words, own in zip((first, second), only, strict=True)
    )
    return (
        all(has_own_name)
        or any(one in own and other in rest for one, other in _OPPOSITES for own, rest in (only, only[::-1]))
        or any(stem ^ _NEGATED in only[1] for stem in only[0])
        or _take_other_sides(first, second)
    )


def _take_other_sides(first: Words, second: Words) -> bool:
    """Whether each is on a side of one contrast that the other is not on, in whichever of that side's words."""
    own, other = ({side for stem in _stems(words) for side in _SIDES.get(stem, ())} for words in (first, second))
    return not {contrast for contrast, _ in own - other}.isdisjoint(contrast for contrast, _ in other - own)


class _Side(NamedTuple):
    """One of two aligned texts. A gap is what stands between two paired words."""

    words: Words
    partners: dict[int, int]

    def gap_before(self, end: int) -> Words:
        start = end
        while start and start - 1 not in self.partners:
            start -= 1
        return self.words[start:end]

    def gaps_around(self, blocks: Sequence[range]) -> list[Words]:
        end = blocks[-1].stop
        while end < len(self.words) and end not in self.partners:
            end += 1
        return [*(self.gap_before(block.start) for block in blocks), self.words[blocks[-1].stop : end]]


def _aligned(first: Words, second: Words) -> tuple[_Side, _Side]:
    pairs = align([word >> 3 for word in first], [word >> 3 for word in second], list(map(_is_key, first)))
    return _Side(first, pairs), _Side(second, {other: own for own, other in pairs.items()})


def _keeps_roles(first: _Side, second: _Side) -> bool:
    """Whether each word that the two share has the same part in both."""
    is_repeat = []
    for side, stems in ((first, _stems(second.words)), (second, _stems(first.words))):
        spare = (word for place, word in enumerate(side.words) if _is_key(word) and place not in side.partners)
        is_repeat += [word >> 3 in stems for word in spare]
    if is_repeat and sum(is_repeat) >= _MOST_REPEATS * len(is_repeat):
        return False  # a word in a further place, which the encoder hardly notices
    for own, other in first.partners.items():
        if {_link(first.gap_before(own)), _link(second.gap_before(other))} == _DIRECTIONS:
            return False
    return all(_Move.of(blocks, first, second).is_harmless() for blocks in reorderings(first.partners))


class _Move(NamedTuple):
    """Phrases that stand in another order in the second text."""

    phrases: list[Words]  # as the first text has them
    kinds: list[list[int]]  # of each one's key words
    gaps: list[Words]  # before, between and after them
    other_gaps: list[Words]  # the same in the second text
    follows_a_name: bool

    @classmethod
    def of(cls, blocks: list[Block], first: _Side, second: _Side) -> "_Move":
        own = [block.first for block in blocks]
        # A name that opens one text's sentence is known by its capital in the other.
        kinds = [
            [max(first.words[at] & 7, second.words[first.partners[at]] & 7) for at in places if at in first.partners]
            for places in own
        ]
        return cls(
            [first.words[places.start : places.stop] for places in own],
            kinds,
            first.gaps_around(own),
            second.gaps_around(sorted((block.second for block in blocks), key=lambda places: places.start)),
            own[0].start > 0 and first.words[own[0].start - 1] & 7 == NAME,
        )

    def is_harmless(self) -> bool:
        """Items of a list may change places, and one phrase may pass another. Two that exchange places swap roles."""
        between = [*self.gaps[1:-1], *self.other_gaps[1:-1]]
        if all(gap and all(word & 7 == COORDINATOR for word in gap) for gap in between):
            return self._is_a_list(between)
        is_joined = any(word & 7 == COORDINATOR and word != _COMMA for gap in between for word in gap)
        if len(self.phrases) > 2 or is_joined or self._hides_an_exchange():
            return False
        if sum(phrase[0] >> 3 in _SUBORDINATORS and len(phrase) > 1 for phrase in self.phrases) == 1:
            return True
        if any(_is_key(word) for gap in between for word in gap):
            return False
        return sum(map(_is_a_date, self.kinds)) == 1 or self._keeps_its_links() or self._turns_a_compound(*between)

    def _is_a_list(self, between: list[Words]) -> bool:
        """Not if a title stays behind, or the items are numbers, or `and` may join other words than these."""
        if self.follows_a_name or sum(NUMBER in kinds for kinds in self.kinds) > 1:
            return False
        are_plain = not any(word & 7 == FUNCTION for phrase in self.phrases for word in phrase)
        return are_plain or list(map(list, between)) == [[_COMMA], [_COMMA]]

    def _hides_an_exchange(self) -> bool:
        """Whether a phrase has changed places with words that were also reworded."""
        own, other = ([any(map(_is_key, gap)) for gap in gaps] for gaps in (self.gaps, self.other_gaps))
        return any(one and opposite for one, opposite in zip(own, reversed(other), strict=True))

    def _keeps_its_links(self) -> bool:
        """As in "to Oslo with Ann" and "with Ann to Oslo"."""
        own, other = (list(map(_link, gaps[:2])) for gaps in (self.gaps, self.other_gaps))
        return own == other[::-1] and own[0] != own[1]

    def _turns_a_compound(self, gap: Words, other_gap: Words) -> bool:
        """As in "Lake Erie" and "Erie Lake", or "the king's army" and "the army of the king"."""
        if not gap and not other_gap:
            return self.kinds in ([[NAME], [NAME]], [[CONTENT], [CONTENT]])
        marks = _POSSESSIVES & {*gap, *other_gap}
        return marks == _POSSESSIVES if gap and other_gap else bool(marks)


def _is_a_date(kinds: list[int]) -> bool:
    """A date has one role wherever it stands."""
    return NUMBER in kinds and CONTENT not in kinds and len(kinds) <= _LONGEST_DATE and kinds.count(NAME) < 2


def _link(gap: Words) -> int | None:
    """The preposition that ties a phrase to its sentence."""
    return next((_LINKS[word] for word in reversed(gap) if word in _LINKS), None)
