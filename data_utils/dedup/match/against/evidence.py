"""Decides whether a row holds an evaluation item. The more of the item's own words it has, the more may differ."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from data_utils.dedup.kernels import plain_words as mark
from data_utils.dedup.kernels.codes import DIALOGUE
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.row_tokens import PROMPT
from data_utils.dedup.match.against.alignment import Alignment, Text, among
from data_utils.dedup.match.against.items import QUOTABLE, TEMPLATE, Items
from data_utils.dedup.match.against.texts import CHOICES, CORRECT

# In the weights of `Text`.
_UNMISTAKABLE = 10  # beyond this, one may change for each further one that is found
_ANSWER_ALONE = 12
_LONG_ANSWER = 30  # is no stock reply, even if it says nothing of its question
# In words.
_SHORTEST_QUESTION = 5
_LONGEST_REMARK = 20  # after a question
_LONG_CONTEXT = 60
_LONGEST_WORD_PROBLEM = 160
_DOCUMENT = 300  # plain text that is no single task
_NEARBY = 30  # between a question and its answer, or its choices
_LONGEST_TEMPLATE = 1000  # that is looked for on either side of a short question

_OUTER_SENTENCES = 3
_MOST = 0.8
_MAJORITY = 0.6


class Page(NamedTuple):
    """A row's words."""

    text: Text
    bounds: Array  # of its texts
    kind: int
    prompt_tokens: int
    has_choices: Callable[[], bool]


class Leak(NamedTuple):
    item: int
    part: str
    score: float  # the share of the part's words that were found, its template aside
    evidence: float  # of all the parts, by which the best item is named
    places: Array  # of the row's words that match


class Comparison:
    """Of a row with one item. `hit_places` has a place in each part whose n-grams proposed the row."""

    def __init__(self, items: Items, item: int, hit_places: dict[int, int], page: Page) -> None:
        everything = Text(items.words, items.marks, items.holders)
        numbers = range(items.first_parts[item], items.first_parts[item + 1])
        self._item = item
        self._page = page
        self._parts = [everything.cut(items.bounds[number], items.bounds[number + 1]) for number in numbers]
        self._hit_places = {number - numbers[0]: place for number, place in hit_places.items()}
        self._answer_slots = [slot for slot in range(PROMPT + 1, len(numbers)) if slot != CHOICES]
        self._is_document = items.kinds[item] < DIALOGUE and len(self._parts[PROMPT].words) > _DOCUMENT
        self._signs = items.token_counts[numbers[PROMPT]] - len(self._parts[PROMPT].words)
        self._core = slice(*items.cores[item])
        self._prompt = self._aligned(self._parts[PROMPT].where(self._core))

    def _aligned(self, part: Text) -> Alignment:
        """A part that is far longer than the row cannot be in it, and would take long to align."""
        fits = len(part.words) <= 2 * (len(self._page.text.words) + _LONGEST_TEMPLATE)
        return Alignment(part if fits else part.cut(0, 0), self._page.text)

    def leak(self) -> Leak | None:
        """By the item's prompt, by an answer, or because the item quotes the row's prompt."""
        prompt = self._prompt
        answers = [self._aligned(self._parts[slot]) for slot in self._answer_slots if slot in self._hit_places]
        evidence = prompt.evidence + prompt.share + sum(answer.evidence for answer in answers)
        if prompt.share and not self._has_other_choices and (self._quotes_prompt() or self._rewords_prompt()):
            return Leak(self._item, "prompt", prompt.share, evidence + self._is_answered, prompt.places)
        for answer in answers:
            if self._gives_away(answer):
                return Leak(self._item, "answer", answer.share, evidence, answer.places)
        for slot in self._hit_places if self._page.prompt_tokens >= QUOTABLE and not self._has_other_choices else ():
            if share := self._share_of_row_in(slot):
                part = "answer" if slot in self._answer_slots else "prompt"
                return Leak(self._item, part, share, evidence, np.arange(*self._page.bounds[PROMPT : PROMPT + 2]))
        return None

    def _quotes_prompt(self) -> bool:
        """Word for word. A template need not be there, unless too little is left without it."""
        prompt = self._prompt
        own = np.flatnonzero(prompt.is_own)
        if len(own) >= QUOTABLE and prompt.quotes(slice(own[0], own[-1] + 1)):
            return True
        if not prompt.quotes():
            return self._quotes_word_problem()
        whole = self._parts[PROMPT]
        if len(prompt.found) + self._signs * (len(prompt.is_found) == len(whole.words)) >= QUOTABLE:
            return True
        if len(prompt.is_found) < len(whole.words):
            around = whole.cut(self._core.start - _LONGEST_TEMPLATE, self._core.stop + _LONGEST_TEMPLATE)
            templated = self._aligned(around)
            if templated.quotes() and templated.is_found.mean() >= 0.9:
                return len(templated.found) + self._signs >= QUOTABLE or self._is_short_question(templated)
            if len(prompt.found) < _SHORTEST_QUESTION:
                return False
        return self._is_short_question(prompt)

    def _quotes_word_problem(self) -> bool:
        """Up to its question mark. A short remark without figures may follow that, and sets no other problem."""
        prompt = self._prompt
        end = np.flatnonzero(prompt.part.has(mark.ASKS)).max(initial=-1) + 1
        remark = prompt.part.cut(end, len(prompt.is_found))
        if not 0 < len(remark.words) <= min(_LONGEST_REMARK, end) or remark.has(mark.NUMERIC | mark.IN_FORMULA).any():
            return False
        is_telling = np.count_nonzero(prompt.is_own[:end]) >= QUOTABLE
        has_figures = np.count_nonzero(prompt.part.has(mark.NUMERIC)) >= 2 and end <= _LONGEST_WORD_PROBLEM
        return bool(is_telling and has_figures and prompt.quotes(slice(end)))

    def _is_short_question(self, prompt: Alignment) -> bool:
        """Whether a short prompt is the row's own, or stands in it with its answer."""
        if not prompt.has_same_signs():
            return False
        start, end = self._page.bounds[PROMPT : PROMPT + 2]
        inside = np.count_nonzero((start <= prompt.places) & (prompt.places < end))
        if inside == end - start == len(prompt.found):
            return True
        # A question that goes on is another question.
        ends = self._page.text.marks[prompt.places[-1]] & (mark.ENDS_SENTENCE | mark.TAGS)
        is_long_enough = len(prompt.found) >= _SHORTEST_QUESTION
        following = self._page.text.cut(prompt.places[-1] + 1, prompt.places[-1] + 2).words
        opens_answer = any(among(following, self._parts[slot].words[:1]).any() for slot in self._answer_slots)
        if (ends or opens_answer or not prompt.part.marks[-1] & mark.ASKS) and self._is_answered:
            return is_long_enough or self._shows_choices
        # A label such as "Q:" may stand beside it, but no further sentence.
        own = self._page.text.cut(start, end)
        sentences = own.numbered(mark.ENDS_SENTENCE)
        is_label = among(sentences, sentences[own.has(mark.INTRODUCES)])
        labels = np.count_nonzero(is_label & ~among(np.arange(start, end), prompt.places))
        is_alone = inside == len(prompt.found) and (inside + labels >= end - start or inside >= _MOST * (end - start))
        return bool(ends and is_long_enough and is_alone and end - start <= 3 * inside)

    def _rewords_prompt(self) -> bool:
        """Whether so much of the prompt is there that the rest is a rewording, and not another question."""
        prompt = self._prompt
        if prompt.evidence < _UNMISTAKABLE or len(prompt.found) < QUOTABLE or not self._keeps_the_question():
            return False
        if self._is_document:
            return prompt.share >= _MOST
        if prompt.changes.sum() > min(prompt.evidence - _UNMISTAKABLE, (1 - _MAJORITY) * prompt.weights.sum()):
            return False
        # Where two items share most of their words, the others tell which one it is.
        is_unique = (prompt.part.holders < 2) & (prompt.weights > 0)
        if is_unique.any() and prompt.is_echoed[is_unique].mean() < 0.5:
            return False
        if prompt.is_contradicted or (not self._is_word_problem and prompt.has_others(mark.NAME)):
            return False
        sentences = prompt.part.numbered(mark.ENDS_SENTENCE)
        missing = np.bincount(sentences, prompt.weights * ~prompt.is_echoed)
        lost = np.count_nonzero((missing > np.bincount(sentences, prompt.weights) / 2) & (missing >= 2))
        return bool(lost <= 1 and (not lost or self._is_word_problem or self._is_answered))

    @cached_property
    def _is_word_problem(self) -> bool:
        """Such an item is given away by its figures, whoever they are about and however it then asks."""
        prompt = self._prompt
        has_working = any(self._parts[slot].has(mark.EQUALS).any() for slot in self._answer_slots)
        figures = int(np.count_nonzero(prompt.part.has(mark.NUMERIC) & prompt.is_echoed))
        return figures >= 2 and len(prompt.is_found) <= (_LONGEST_WORD_PROBLEM if has_working else _LONG_CONTEXT)

    def _keeps_the_question(self) -> bool:
        """A context is no evidence for the question beside it, which stands at one of its ends.

        As a line of its own, or beside a long context, the question may change only as far as it could by itself.
        """
        part = self._prompt.part
        if not self._is_document:
            lines = part.numbered(mark.ENDS_LINE | (0 if self._is_word_problem else mark.INTRODUCES))
            first = min(int(part.marks[0] & mark.INTRODUCES != 0), lines[-1])  # after a label such as "Question:"
            if lines[-1] and not self._are_kept(lines, np.array([first, lines[-1]]), True):
                return False
        sentences = part.numbered(mark.ENDS_SENTENCE)
        if self._is_word_problem or not sentences[-1]:
            return True
        is_outer = (sentences < _OUTER_SENTENCES) | (sentences > sentences[-1] - _OUTER_SENTENCES)
        questions = sentences[part.has(mark.ASKS | mark.REQUESTS) & is_outer]
        return self._are_kept(sentences, questions, len(sentences) > _LONG_CONTEXT, self._is_document)

    def _are_kept(self, numbers: Array, questions: Array, by_itself: bool, may_be_cut: bool = False) -> bool:
        """`numbers` has each word's line or sentence."""
        prompt = self._prompt
        there = np.bincount(numbers, prompt.weights * prompt.is_echoed)[questions]
        changes = np.bincount(numbers, prompt.changes)[questions]
        is_kept = changes <= np.maximum(there - _UNMISTAKABLE, 0)
        if may_be_cut:  # the row has nothing in its place
            is_kept |= (there == 0) & (len(prompt.beside(_NEARBY, _NEARBY).words) == 0)
        return bool(
            is_kept.all() or ((is_kept | (changes <= there / 2)).all() and (not by_itself or self._is_answered))
        )

    @cached_property
    def _share_of_choices(self) -> float:
        """That stand beside the prompt, in any order."""
        choices = self._parts[CHOICES].as_own()
        reach = _NEARBY + 2 * len(choices.words)
        beside = self._prompt.beside(reach, reach)
        column = self._page.text.cut(*self._page.bounds[CHOICES : CHOICES + 2])
        ends = (np.flatnonzero(choices.has(mark.ENDS_LINE)) + 1).tolist()
        found = [
            Alignment(choices.cut(start, end), column if len(column.words) else beside)
            for start, end in zip([0, *ends[:-1]], ends, strict=True)
        ]
        return float(np.mean([choice.share >= _MOST and not choice.is_contradicted for choice in found]))

    @cached_property
    def _has_other_choices(self) -> bool:
        """A stock question, such as "Which statement is true?", is another item with other choices."""
        if not (len(self._parts[CHOICES].words) and self._prompt.share and self._page.has_choices()):
            return False
        return self._prompt.evidence < _UNMISTAKABLE and self._share_of_choices <= _MAJORITY

    @property
    def _shows_choices(self) -> bool:
        return len(self._parts[CHOICES].words) > 0 and self._share_of_choices > _MAJORITY

    @cached_property
    def _is_answered(self) -> bool:
        """Whether the choices, an answer or the start of a long one stand beside the prompt."""
        if self._shows_choices:
            return True
        # A choice's letter or number tells nothing without the choices.
        for slot in [CORRECT] if len(self._parts[CHOICES].words) else self._answer_slots:
            opening = self._parts[slot].cut(0, _NEARBY).as_own()
            if len(opening.words):
                found = Alignment(opening, self._prompt.beside(_NEARBY + len(opening.words), 2 * _NEARBY))
                if found.share >= _MOST and not found.is_contradicted:
                    return True
        return False

    def _gives_away(self, answer: Alignment) -> bool:
        """Whether an answer is there that no other task would have."""
        if answer.share < _MAJORITY or not answer.evidence or answer.is_contradicted:
            return False
        prompt = self._prompt
        # Stock phrases and most of the prompt bear out an answer's own words, but cannot stand in for them.
        support = answer.weights[answer.is_found & ~answer.is_own].sum() / 2
        support += prompt.evidence if prompt.share >= 0.5 and not prompt.is_contradicted else 0
        spare = answer.evidence + min(support, answer.evidence) - _ANSWER_ALONE
        # Similar tasks have similar answers, and in code one word makes the difference.
        is_sibling = prompt.share >= 0.5 and not (self._is_word_problem and not prompt.is_contradicted)
        if is_sibling or (answer.changes > 0)[answer.part.has(mark.IN_FORMULA)].any():
            spare = min(spare, 0)
        if answer.changes.sum() > min(spare, (1 - _MOST) * answer.weights.sum()):
            return False
        if is_sibling and not answer.has_same_signs():
            return False
        # A stock reply, such as a refusal, follows other prompts too. It has no formula, and names nothing of its own.
        is_named = among(answer.part.words, prompt.part.words) & ~answer.part.has(mark.FUNCTION | mark.NEGATION)
        is_specific = is_named.sum() >= 2 or answer.part.has(mark.IN_FORMULA).any() or answer.evidence >= _LONG_ANSWER
        return bool(is_specific or prompt.share >= _MAJORITY or self._page.kind < DIALOGUE)

    def _share_of_row_in(self, slot: int) -> float:
        """How much of the row's prompt stands in a part; 0 unless it is quoted there, and is no mere template."""
        subject = self._page.text.cut(*self._page.bounds[PROMPT : PROMPT + 2])
        reach = 2 * len(subject.words) + _NEARBY
        place = self._hit_places[slot]  # in the outline, whose words differ a little
        part = self._parts[slot].cut(place - place // 4 - reach, place + place // 2 + reach)
        if len(subject.words) > 1.25 * len(part.words):
            return 0.0
        found = Alignment(subject, part)
        own = np.count_nonzero(part.holders[found.places] < TEMPLATE)
        return found.share if own >= min(QUOTABLE, len(subject.words)) / 2 and found.quotes() else 0.0
