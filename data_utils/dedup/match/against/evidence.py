"""Decides whether a row holds an evaluation item, from the alignment of the item's parts with the row's words.

Only an item's own words are evidence, and not those of a template. The more of them a row has, the more may differ.
"""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels import plain_words as mark
from data_utils.dedup.kernels.containment import NOWHERE, align
from data_utils.dedup.kernels.hashing import Array, read_only
from data_utils.dedup.kernels.row_tokens import DIALOGUE, PROMPT
from data_utils.dedup.kernels.word_lists import OPPOSITES
from data_utils.dedup.match.against.items import QUOTABLE, TEMPLATE, Items
from data_utils.dedup.match.against.texts import CHOICES

# Evidence is counted in words, less the function words. A number counts double, and a Chinese character half.
_UNMISTAKABLE = 10  # from here on, a word may differ for each further one that is found
_ANSWER_ALONE = 12
_LONG_ANSWER = 30  # is no stock phrase, even if it says nothing of its question
_SHORTEST_QUESTION = 5  # words
_DOCUMENT = 300  # words of a plain text that is no single task
_WORD_PROBLEM = 160  # words at most
_NEARBY = 50  # words between a question and its answer, or its choices
_MOST = 0.8
_MAJORITY = 0.6


class Page(NamedTuple):
    """A row's words."""

    words: Array
    marks: Array
    bounds: Array  # of its texts
    kind: int
    prompt_tokens: int
    has_choices: bool


class Leak(NamedTuple):
    item: int
    part: str
    score: float  # the share of the part's own words that were found
    evidence: float  # of all the parts, by which the best item is named
    places: Array  # of the row's words that match


class Text(NamedTuple):
    words: Array
    marks: Array
    holders: Array

    def cut(self, start: int, end: int) -> "Text":
        return Text(*(column[max(start, 0) : end] for column in self))

    def has(self, marks: int) -> Array:
        return self.marks & marks != 0

    def weights(self) -> Array:
        return ~self.has(mark.FUNCTION) * (1.0 + self.has(mark.NUMERIC)) / (1 + self.has(mark.UNSPACED))


class Match:
    """Where the words of `part` stand in `text`."""

    def __init__(self, part: Text, text: Text) -> None:
        self.part = part
        self.text = text
        self.is_own = part.holders < TEMPLATE
        self.partners = align(read_only(part.words), self.is_own, read_only(text.words))
        self.is_found = self.partners != NOWHERE
        self.found = np.flatnonzero(self.is_found)
        self.places = self.partners[self.found]
        self.weights = part.weights() * self.is_own
        self.evidence = float(self.weights[self.found].sum())
        counted = self.is_found[self.is_own] if self.is_own.any() else self.is_found
        self.share = np.count_nonzero(counted) / max(len(counted), 1)

    @cached_property
    def unmatched_nearby(self) -> Text:
        """The text's other words within the passage, and as far around it as the part's missing ends may reach."""
        ends = self.found[0], len(self.is_found) - 1 - self.found[-1]
        before, after = (min(2 * missing, _NEARBY) for missing in ends)
        start = max(self.places.min() - before, 0)
        around = self.text.cut(start, self.places.max() + 1 + after)
        is_free = np.ones(len(around.words), bool)
        is_free[self.places - start] = False
        return Text(*(column[is_free] for column in around))

    @cached_property
    def is_echoed(self) -> Array:
        """Whether each word is found, or stands nearby in another order, as after a rewording."""
        return self.is_found | _among(self.part.words, self.unmatched_nearby.words)

    @cached_property
    def _edits(self) -> list[tuple[Text, Text]]:
        """The few words that differ between two that match, or at an end, as either side has them."""
        found = np.concatenate([[-1], self.found, [len(self.is_found)]])
        first = self.places[0] - self.found[0] - 1
        places = np.concatenate([[first], self.places, [self.places[-1] + found[-1] - found[-2]]])
        own = np.diff(found) - 1
        other = np.diff(places) - 1
        gaps = np.flatnonzero((own + other > 0) & (own <= 2) & (other >= 0) & (other <= 2)).tolist()
        return [
            (self.part.cut(found[at] + 1, found[at + 1]), self.text.cut(places[at] + 1, max(places[at + 1], 0)))
            for at in gaps
        ]

    @cached_property
    def is_contradicted(self) -> bool:
        """Whether the text has another number, operator or polarity, which makes it another task."""
        if self._has_other_numbers() or self._has_other_operators():
            return True
        for own, other in self._edits:
            if (
                len(other.words) + len(own.words) <= 3
                and own.has(mark.NEGATION).any() != other.has(mark.NEGATION).any()
            ):
                return True
            if len(own.words) == len(other.words) == 1:
                shared = own.marks[0] & other.marks[0]
                if shared & mark.NUMERIC or (shared & mark.HAS_OPPOSITE and (*own.words, *other.words) in _opposites()):
                    return bool(own.words[0] != other.words[0])
        return False

    def _has_other_numbers(self) -> bool:
        # A template's numbers count only beside the words that were found: the row need not have the template.
        is_near = np.convolve(self.is_found, np.ones(3))[1:-1] > 0
        missing = self.part.words[self.part.has(mark.NUMERIC) & ~self.is_echoed & (self.is_own | is_near)]
        if _among(missing, self.part.words[self.found]).all():
            return False
        nearby = self.unmatched_nearby
        return not _among(nearby.words[nearby.has(mark.NUMERIC)], self.part.words).all()

    @cached_property
    def _joints(self) -> Array:
        """The words that are followed by the same word on both sides."""
        return self.found[:-1][(np.diff(self.found) == 1) & (np.diff(self.places) == 1)]

    def _has_other_operators(self) -> bool:
        own = self.part.marks[self._joints]
        other = self.text.marks[self.partners[self._joints]]
        is_replaced = (own & mark.ARITHMETIC != 0) & (other & mark.ARITHMETIC != 0) & (own & other & 0xFF == 0)
        opens_number = self.part.has(mark.NUMERIC)[self._joints + 1] & ((own | other) & mark.ENDS_SENTENCE == 0)
        is_negated = opens_number & (own & mark.NUMERIC == 0) & ((own ^ other) & mark.MINUS != 0)
        return bool((is_replaced | is_negated).any())

    @cached_property
    def inserted(self) -> float:
        """The weight of the text's words that interrupt the part's own within a sentence."""
        steps = np.diff(self.places)
        is_inside = (np.diff(self.found) == 1) & (steps > 1) & ~self.part.has(mark.ENDS_SENTENCE)[self.found[:-1]]
        is_inside &= self.is_own[self.found[:-1]] | self.is_own[self.found[1:]] | ~self.is_own.any()
        gaps = np.flatnonzero(is_inside).tolist()
        return sum(min(self.text.cut(self.places[at] + 1, self.places[at + 1]).weights().sum(), 2) for at in gaps)

    @cached_property
    def quoted(self) -> Array:
        """The words of the unbroken runs that hold the part's own. None, unless all of those are there, unchanged."""
        is_wanted = self.is_own if self.is_own.any() else ~self.is_own
        is_missing = is_wanted & ~self.is_found
        is_changed = (is_missing & ~self.part.has(mark.FUNCTION)).any() or is_missing.sum() > is_wanted.sum() // 10
        if is_changed or not len(self.found) or self.inserted or self.is_contradicted:
            return self.found[:0]
        steps = np.diff(self.places)
        is_jump = (steps < 0) | (steps > 3) | (np.diff(self.found) > 2)
        if (is_jump & ~self.part.has(mark.ENDS_SENTENCE)[self.found[:-1]] & is_wanted[self.found[:-1]]).sum() > 1:
            return self.found[:0]
        runs = np.concatenate([[0], np.cumsum(is_jump)])
        return self.found[np.bincount(runs, is_wanted[self.found])[runs] > 0]

    def stands_alone(self) -> bool:
        """Whether the quoted words are whole sentences of the text, with the same signs. Short prompts need that."""
        places = self.partners[self.quoted]
        own = self.part.marks[self.quoted]
        other = self.text.marks[places]
        # The row may add tags, but a question about one is not about another.
        if ((own ^ other) & mark.IN_FORMULA).any() or (own & ~other & mark.TAGS)[:-1].any():
            return False
        opens = not places[0] or self.text.has(mark.ENDS_SENTENCE | mark.NUMERIC | mark.TAGS)[places[0] - 1]
        return bool((opens or own[-1] & mark.ASKS) and other[-1] & (mark.ENDS_SENTENCE | mark.TAGS))

    def shares_by(self, ending: int, is_there: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Of each sentence or line with weight: the share of it that is there, all of it, and its last marks."""
        ends = np.flatnonzero(self.part.has(ending))
        starts = np.concatenate([[0], ends[:-1] + 1])
        totals = np.add.reduceat(weights, starts)
        there = np.add.reduceat(weights * is_there, starts)
        return there[totals > 0] / totals[totals > 0], totals[totals > 0], self.part.marks[ends][totals > 0]


def _among(words: Array, others: Array) -> Array:
    others = np.sort(others)
    return others.searchsorted(words, "right") > others.searchsorted(words)


@cache
def _opposites() -> set[tuple[int, ...]]:
    return {tuple(mark.words_of(list(pair))[::order]) for pair in OPPOSITES for order in (1, -1)}


def find_leak(items: Items, item: int, hit_places: dict[int, int], page: Page) -> Leak | None:
    """`hit_places` has a place in each part whose n-grams proposed the row."""
    everything = Text(items.words, items.marks, items.holders)
    numbers = range(items.first_parts[item], items.first_parts[item + 1])
    parts = [everything.cut(items.bounds[number], items.bounds[number + 1]) for number in numbers]
    text = Text(page.words, page.marks, np.zeros(len(page.words), np.uint8))
    slots = [slot for slot in range(PROMPT + 1, len(parts)) if slot != CHOICES and len(parts[slot].words)]
    answers = [parts[slot] for slot in slots]
    # A part that is far longer than the row cannot be in it, and would take long to align.
    fits = [len(part.words) <= 4 * len(text.words) + 20 * _NEARBY for part in parts]
    prompt = Match(parts[PROMPT] if fits[PROMPT] else _own_words(parts[PROMPT], len(text.words)), text)
    proposed = [Match(parts[slot], text) for slot in slots if numbers[slot] in hit_places and fits[slot]]
    evidence = prompt.evidence + sum(answer.evidence for answer in proposed)
    evidence += prompt.is_found.mean() if len(prompt.found) else 0

    choices = _share_of_choices(parts[CHOICES], prompt) if len(prompt.found) and len(parts[CHOICES].words) else None
    is_other_question = choices is not None and choices <= _MAJORITY and page.has_choices
    is_other_question &= prompt.evidence < _UNMISTAKABLE
    if len(prompt.found) and not is_other_question:
        is_document = items.kinds[item] < DIALOGUE and len(prompt.is_found) > _DOCUMENT
        signs = items.token_counts[numbers[PROMPT]] - len(parts[PROMPT].words)
        is_answered = _is_answered(prompt, answers) if choices is None else choices > _MAJORITY
        if _has_prompt(prompt, page, signs, is_answered, choices is not None) or _is_reworded(prompt, is_document):
            return Leak(item, "prompt", prompt.share, evidence + (choices or 0) + is_answered, prompt.places)
    for answer in proposed:
        if _has_answer(answer, prompt, page):
            return Leak(item, "answer", answer.share, evidence, answer.places)
    if page.prompt_tokens >= QUOTABLE and not is_other_question:
        subject = text.cut(page.bounds[PROMPT], page.bounds[PROMPT + 1])
        for number, place in hit_places.items():
            slot = number - numbers[0]
            reach = 2 * len(subject.words) + _NEARBY
            if share := _share_quoted_by_item(subject, parts[slot].cut(place - reach, 2 * place + reach)):
                places = np.arange(page.bounds[PROMPT], page.bounds[PROMPT + 1])
                return Leak(item, "answer" if slot in slots else "prompt", share, evidence, places)
    return None


def _own_words(prompt: Text, most: int) -> Text:
    """A prompt without its template, if that leaves no more words than these."""
    own = np.flatnonzero(prompt.holders < TEMPLATE)
    return prompt.cut(own[0], own[-1] + 1) if len(own) and own[-1] - own[0] < 2 * most else prompt.cut(0, 0)


def _has_prompt(prompt: Match, page: Page, signs: int, is_answered: bool, has_choices: bool) -> bool:
    """Whether the prompt is there word for word. A short one must be the row's own prompt, or have its answer."""
    quoted = prompt.quoted
    is_whole = len(quoted) >= 0.9 * len(prompt.is_found)
    # A word or two of its own say little without the rest of their template.
    if not len(quoted) or not (is_whole or prompt.is_own.sum() >= _SHORTEST_QUESTION):
        return False
    if len(quoted) + signs * is_whole >= QUOTABLE:
        return True
    if not prompt.stands_alone():
        return False
    places = prompt.partners[quoted]
    inside = np.count_nonzero((page.bounds[PROMPT] <= places) & (places < page.bounds[PROMPT + 1]))
    length = page.bounds[PROMPT + 1] - page.bounds[PROMPT]
    if inside == length == len(quoted) or (is_answered and has_choices):
        return True
    return len(quoted) >= _SHORTEST_QUESTION and (is_answered or inside >= _MOST * length > 0)


def _is_reworded(prompt: Match, is_document: bool) -> bool:
    """Whether so much of the prompt is there that the rest is a rewording, and not another question."""
    if prompt.evidence < _UNMISTAKABLE or prompt.share < 0.4:
        return False
    # Beside a context or a template, the question is in the first line or the last.
    shares, sizes, marks = prompt.shares_by(mark.ENDS_LINE | mark.INTRODUCES, prompt.is_echoed, prompt.weights)
    is_question = marks & mark.ASKS != 0 if is_document else (sizes > 1) | (marks & mark.INTRODUCES == 0)
    ends = np.flatnonzero(is_question if not is_document else np.ones(len(shares), bool))
    if len(ends) and len(shares) > 1 and ((shares < _MOST) & is_question)[ends[[0, -1]]].any():
        return False
    if is_document:
        return prompt.share >= _MOST
    is_unique = prompt.part.holders[prompt.is_own] < 2
    if prompt.is_contradicted or (
        is_unique.mean() < 0.5 and _is_mostly_false(prompt.is_echoed[prompt.is_own][is_unique])
    ):
        return False
    missing = prompt.weights[~prompt.is_echoed].sum() + prompt.inserted / 2
    if missing > min(prompt.evidence - _UNMISTAKABLE, (1 - _MAJORITY) * prompt.weights.sum()):
        return False
    shares, sizes, _ = prompt.shares_by(mark.ENDS_SENTENCE, prompt.is_echoed, prompt.weights)
    numbers = prompt.is_echoed[prompt.part.has(mark.NUMERIC) & prompt.is_own]
    # A word problem is given away by its figures, whatever is then asked.
    is_word_problem = numbers.sum() >= 2 and len(prompt.is_found) <= _WORD_PROBLEM
    return bool(np.count_nonzero((shares < 0.5) & (sizes > 2)) <= is_word_problem)


def _is_mostly_false(flags: Array) -> bool:
    return 2 * np.count_nonzero(flags) < len(flags)


def _beside(prompt: Match, reach: int) -> Text:
    """The row's words around the prompt."""
    is_beside = np.zeros(len(prompt.text.words), bool)
    is_beside[max(prompt.places.min() - reach, 0) : prompt.places.max() + 1 + reach] = True
    is_beside[prompt.places] = False
    return Text(*(column[is_beside] for column in prompt.text))


def _is_answered(prompt: Match, answers: list[Text]) -> bool:
    """Whether one of the answers, or the start of a long one, stands beside the prompt."""
    for answer in answers if len(prompt.quoted) else ():
        opening = answer.cut(0, _NEARBY)
        opening = opening._replace(holders=np.zeros_like(opening.holders))
        match = Match(opening, _beside(prompt, _NEARBY + len(opening.words)))
        if match.evidence >= min(_MAJORITY * match.weights.sum(), _UNMISTAKABLE) and match.share >= 0.25:
            return True
    return False


def _share_of_choices(choices: Text, prompt: Match) -> float:
    """How many of the choices stand beside the prompt, in any order."""
    beside = _beside(prompt, _NEARBY + 2 * len(choices.words))
    ends = np.flatnonzero(choices.has(mark.ENDS_LINE)) + 1
    found = []
    for start, end in zip([0, *ends[:-1]], ends, strict=True):
        match = Match(choices.cut(start, end)._replace(holders=np.zeros(end - start, np.uint8)), beside)
        found.append(match.share >= _MOST and not match.is_contradicted)
    return float(np.mean(found))


def _has_answer(answer: Match, prompt: Match, page: Page) -> bool:
    """Whether an answer is there that gives its item away: by itself, or with most of the prompt."""
    if answer.share < _MAJORITY or not answer.evidence or answer.is_contradicted:
        return False
    evidence = answer.evidence
    has_prompt = prompt.share >= _MAJORITY and not prompt.is_contradicted
    if has_prompt:
        evidence += min(prompt.evidence, evidence)
    missing = answer.weights[~answer.is_echoed].sum() + answer.inserted / 2
    if missing > min(evidence - _ANSWER_ALONE, (1 - (_MAJORITY if has_prompt else _MOST)) * answer.weights.sum()):
        return False
    # A stock reply, such as a refusal, follows other prompts too. It has no formula, and names nothing of its own.
    named = _among(answer.part.words, prompt.part.words) & ~answer.part.has(mark.FUNCTION | mark.NEGATION)
    is_specific = named.sum() >= 2 or answer.part.has(mark.IN_FORMULA).any() or answer.evidence >= _LONG_ANSWER
    return bool(is_specific or has_prompt or page.kind < DIALOGUE)


def _share_quoted_by_item(subject: Text, part: Text) -> float:
    """How much of a row's prompt stands in a part of an item; 0 unless that is all of it, and no mere template."""
    if len(subject.words) > 1.25 * len(part.words):
        return 0.0
    match = Match(subject, part)
    own = np.count_nonzero(part.holders[match.places] < TEMPLATE)
    is_quoted = match.share >= _MOST and len(match.quoted) and own >= min(QUOTABLE, len(subject.words)) / 2
    return match.share if is_quoted else 0.0
