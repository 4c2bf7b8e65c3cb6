"""One part of an evaluation item set against a row's words: what is there, what differs, and whether that matters."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels import plain_words as mark
from data_utils.dedup.kernels.containment import NOWHERE, align
from data_utils.dedup.kernels.hashing import Array, read_only
from data_utils.dedup.kernels.word_lists import OPPOSITES
from data_utils.dedup.match.against.items import QUOTABLE, TEMPLATE

_LONGEST_EDIT = 2  # words
_LONGEST_REWORDING = 50


class Text(NamedTuple):
    words: Array
    marks: Array
    holders: Array  # 0 for a row's words

    def cut(self, start: int, end: int) -> "Text":
        return self.where(slice(max(start, 0), max(end, 0)))

    def where(self, wanted: Array | slice) -> "Text":
        return Text(self.words[wanted], self.marks[wanted], self.holders[wanted])

    def as_own(self) -> "Text":
        return self._replace(holders=np.zeros_like(self.holders))

    def has(self, marks: int) -> Array:
        return self.marks & marks != 0

    def weights(self) -> Array:
        """A function word counts nothing, and a Chinese character half. A number counts one more, as does a formula."""
        weights = ~self.has(mark.FUNCTION) * (1.0 + self.has(mark.NUMERIC)) / (1 + self.has(mark.UNSPACED))
        return weights + self.has(mark.IN_FORMULA)

    def numbered(self, ending: int) -> Array:
        """The number of each word's sentence or line."""
        ends = self.has(ending)
        return np.cumsum(ends) - ends

    def in_own_sentences(self) -> Array:
        """Whether a word is in a sentence that is not all template. If none is, then all count."""
        sentences = self.numbered(mark.ENDS_SENTENCE)
        is_own = self.holders < TEMPLATE
        return np.bincount(sentences, is_own)[sentences] > 0 if is_own.any() else ~is_own


def among(words: Array, others: Array) -> Array:
    """`np.isin`, at a tenth of its cost for a few words."""
    others = np.sort(others)
    return others.searchsorted(words, "right") > others.searchsorted(words)


class Alignment:
    """Only the part's own words are evidence. A stock phrase beside them is none, but a change in it still counts."""

    def __init__(self, part: Text, text: Text) -> None:
        self.part = part
        self.text = text
        self.is_own = part.holders < TEMPLATE
        self.partners = align(read_only(part.words), self.is_own, read_only(text.words))
        self.is_found = self.partners != NOWHERE
        self.found = np.flatnonzero(self.is_found)
        self.places = self.partners[self.found]
        self.is_wanted = part.in_own_sentences()
        self.weights = part.weights() * self.is_wanted
        self.evidence = float(self.weights[self.is_found & self.is_own].sum())
        self.share = float(self.is_found[self.is_wanted].mean()) if len(self.found) else 0.0

    def beside(self, before: int, after: int) -> Text:
        """The text's other words within the passage, and this far around it."""
        start = max(self.places.min() - before, 0)
        around = self.text.cut(start, self.places.max() + 1 + after)
        is_free = np.ones(len(around.words), bool)
        is_free[self.places - start] = False
        return around.where(is_free)

    @cached_property
    def _stand_ins(self) -> Text:
        """The words that the text may have in place of those that it lacks."""
        ends = self.found[0], len(self.is_found) - 1 - self.found[-1]
        return self.beside(*(min(2 * missing, _LONGEST_REWORDING) for missing in ends))

    @cached_property
    def is_echoed(self) -> Array:
        """Whether each word is found, or stands nearby in another order, as after a rewording."""
        return self.is_found | among(self.part.words, self._stand_ins.words)

    @cached_property
    def changes(self) -> Array:
        """For each word, its weight if it is missing, and up to 1 if other words or a jump interrupt its sentence."""
        # A repeated number may go, as "#### 18" does after a solution.
        is_repeat = self.part.has(mark.NUMERIC) & among(self.part.words, self.part.words[self.found])
        changes = self.weights * ~(self.is_echoed | (is_repeat & self.part.has(mark.ENDS_LINE)))
        steps = np.diff(self.places)
        is_inside = (np.diff(self.found) == 1) & (self.is_wanted & ~self.part.has(mark.ENDS_SENTENCE))[self.found[:-1]]
        for at in np.flatnonzero(is_inside & (steps != 1)).tolist():
            between = self.text.cut(self.places[at] + 1, self.places[at + 1])
            changes[self.found[at]] += min(between.weights().sum(), 1) if 0 < steps[at] <= 1 + _LONGEST_EDIT else 1
        return changes

    def quotes(self, span: slice = slice(None)) -> bool:
        """Whether these words are there as they stand, but for a function word in ten."""
        is_wanted = self.is_wanted[span]
        if np.count_nonzero(is_wanted & ~self.is_found[span]) > np.count_nonzero(is_wanted) // 10 or not self.share:
            return False
        # Few words of its own are easily matched by stock sentences in another order.
        steps = np.diff(self.partners[self.is_found & self.is_wanted])
        if np.count_nonzero(self.is_own) < QUOTABLE and ((steps < 0) | (steps > 2 * _LONGEST_EDIT)).any():
            return False
        is_lost = ((self.weights > 0) | (self.is_wanted & self.part.has(mark.ASKS)))[span] & ~self.is_found[span]
        return not (is_lost.any() or self.changes[span][:-1].any() or self.is_contradicted)

    def has_same_signs(self) -> bool:
        """The row may add tags, but a question about one tag is not about another."""
        own = self.part.marks[self.found]
        other = self.text.marks[self.places]
        return not ((own ^ other) & mark.IN_FORMULA).any() and not (own & ~other & mark.TAGS)[:-1].any()

    @cached_property
    def is_contradicted(self) -> bool:
        """Whether the text has another number, operator or polarity, which makes it another task."""
        if self.has_others(mark.NUMERIC) or self._has_moved_numbers() or self._has_other_operators():
            return True
        for own, other in self._edits():
            if own.has(mark.NEGATION).any() != other.has(mark.NEGATION).any():
                return True
            if len(own.words) == 1 and (*own.words, *other.words) in _opposites():
                return True
        return False

    def has_others(self, kind: int) -> bool:
        """Whether the text lacks one of the part's numbers, or names, and has one that the part lacks."""
        # Those of a template count only beside a word that was found, as the row need not have the template.
        is_near = np.convolve(self.is_found, np.ones(3))[1:-1] > 0
        missing = self.part.words[self.part.has(kind) & ~self.is_echoed & (self.is_wanted | is_near)]
        if among(missing, self.part.words[self.found]).all():
            return False
        return not among(self._stand_ins.words[self._stand_ins.has(kind)], self.part.words).all()

    def _edits(self) -> list[tuple[Text, Text]]:
        """The few words that differ between two that match, as either side has them."""
        own = np.diff(self.found) - 1
        other = np.diff(self.places) - 1
        is_edit = (own + other > 0) & (other >= 0) & (np.maximum(own, other) <= _LONGEST_EDIT) & (own + other <= 3)
        return [
            (
                self.part.cut(self.found[at] + 1, self.found[at + 1]),
                self.text.cut(self.places[at] + 1, self.places[at + 1]),
            )
            for at in np.flatnonzero(is_edit).tolist()
        ]

    def _has_moved_numbers(self) -> bool:
        """Whether another number stands between the same two words, or opens or ends the part in the same sentence."""
        for step in (1, -1):
            own = self.found + step
            other = self.places + step
            is_inside = (np.minimum(own, other) >= 0) & (own < len(self.partners)) & (other < len(self.text.words))
            own = own[is_inside]
            other = other[is_inside]
            is_other = self.part.words[own] != self.text.words[other]
            is_other &= self.part.marks[own] & self.text.marks[other] & mark.NUMERIC != 0
            is_between = self.part.words.take(own + step, mode="clip") == self.text.words.take(
                other + step, mode="clip"
            )
            is_at_end = (own + step < 0) | (own + step == len(self.partners))
            is_joined = self.part.marks[np.minimum(own, own - step)] & mark.ENDS_SENTENCE == 0
            if (is_other & np.where(is_at_end, is_joined, is_between)).any():
                return True
        return False

    def _has_other_operators(self) -> bool:
        joints = self.found[:-1][(np.diff(self.found) == 1) & (np.diff(self.places) == 1)]
        own = self.part.marks[joints]
        other = self.text.marks[self.partners[joints]]
        is_replaced = (own & mark.ARITHMETIC != 0) & (other & mark.ARITHMETIC != 0)
        is_replaced &= own & other & mark.ARITHMETIC == 0
        opens_number = self.part.has(mark.NUMERIC)[joints + 1] & ((own | other) & mark.ENDS_SENTENCE == 0)
        is_negated = opens_number & (own & mark.NUMERIC == 0) & ((own ^ other) & mark.MINUS != 0)
        return bool((is_replaced | is_negated).any())


@cache
def _opposites() -> set[tuple[int, ...]]:
    return {tuple(mark.words_of(list(pair))[::order]) for pair in OPPOSITES for order in (1, -1)}
