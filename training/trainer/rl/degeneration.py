"""Checks of held-out answers against the starting model's. They never read the reward, so it cannot pass them.

A change counts if it is both large and beyond chance, prompt by prompt.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from data_utils.errors import quoted

FEWEST_PROMPTS = 4
_STANDARD_ERRORS = 2.5
_NEARLY_ALL = 0.95  # of the most standard errors that the prompts can give, which is the root of their number
_FEWER_STOP = 0.25
_MORE_EMPTY = 0.15
_LENGTH_LEFT = 1 / 3
_SHORT_ANSWER = 12  # tokens; it stands in for the usual length if the starting model never stops
_LENGTH_FACTOR = 2
_ADDED_REPETITION = 0.15
_MORE_ALIKE = 0.3
_MORE_WITH_A_PHRASE = 0.5
_PHRASE_WORDS = 4
_KL_PER_TOKEN = 1.5
_WORD = re.compile("[\u0e00-\u0eff\u3040-\u9fff]|[^\\W\u0e00-\u0eff\u3040-\u9fff]+(?:['\u2019]\\w+)?")  # or a character


class Answer(NamedTuple):
    text: str
    length: int  # in tokens
    stopped: bool
    repetition: float
    kl: float | None  # None without a reference


def faults(first: Sequence[Answer], now: Sequence[Answer]) -> list[str]:
    """What has gone wrong with the answers `now` to the prompts of `first`, in words for the user."""
    return [*_of_lengths(first, now), *_of_wording(first, now), *_stock_phrase(first, now)]


def has_grown(first: Sequence[Answer], now: Sequence[Answer], factor: float) -> bool:
    """Whether the answers are so many times as long. Learning to answer at all is no growth."""
    usual = fmean([each.length for each in first if each.text.strip()] or [math.inf])
    lengths = [each.length for each in now]
    return fmean(lengths) > factor * usual and _has_risen([each.length for each in first], lengths)


def _has_risen(before: Sequence[float], after: Sequence[float], by: float = 0.0) -> bool:
    """A sign-flip test of the paired changes, which holds for few prompts and for any distribution."""
    changes = [later - earlier for earlier, later in zip(before, after, strict=True)]
    errors = min(_STANDARD_ERRORS, _NEARLY_ALL * math.sqrt(len(changes)))
    return len(changes) >= FEWEST_PROMPTS and fmean(changes) > by and sum(changes) > errors * math.hypot(*changes)


def _of_lengths(first: Sequence[Answer], now: Sequence[Answer]) -> Iterator[str]:
    before, after = ([each.stopped for each in answers] for answers in (first, now))
    if _has_risen(after, before, _FEWER_STOP):
        yield f"{fmean(after):.0%} of the answers stop, where {fmean(before):.0%} did"
    before, after = ([not each.text.strip() for each in answers] for answers in (first, now))
    if _has_risen(before, after, _MORE_EMPTY):
        yield f"{fmean(after):.0%} of the answers are empty, where {fmean(before):.0%} were"
    then, lengths = ([each.length for each in answers] for answers in (first, now))
    # Of those that ended, since a model that learns to stop is meant to get shorter.
    usual = median([each.length for each in first if each.stopped] or [_SHORT_ANSWER])
    if fmean(lengths) < _LENGTH_LEFT * usual and _has_risen(lengths, then):
        yield f"the answers shrank from {fmean(then):.0f} to {fmean(lengths):.0f} tokens"
    if has_grown(first, now, _LENGTH_FACTOR):
        yield f"the answers grew from {fmean(then):.0f} to {fmean(lengths):.0f} tokens"


def _of_wording(first: Sequence[Answer], now: Sequence[Answer]) -> Iterator[str]:
    before, after = ([each.repetition for each in answers] for answers in (first, now))
    if _has_risen(before, after, _ADDED_REPETITION):
        yield f"the answers repeat {fmean(after):.0%} of their own phrases, up from {fmean(before):.0%}"
    before, after = map(_shares_alike, (first, now))
    if _has_risen(before, after, _MORE_ALIKE):
        yield f"two prompts get the same answer {fmean(after):.0%} of the time, up from {fmean(before):.0%}"
    kls = [each.kl for each in now if each.kl is not None]
    per_token = sum(kls) / sum(each.length for each in now)
    if per_token > _KL_PER_TOKEN and _has_risen([0.0] * len(kls), kls):
        yield f"at a KL of {per_token:.1f} per token, the starting model would never write such text"


def _shares_alike(answers: Sequence[Answer]) -> list[float]:
    """For each, the share of the others that are the same."""
    texts = [" ".join(each.text.casefold().split()) for each in answers]
    counts = Counter(texts)
    return [(counts[text] - 1) / max(1, len(texts) - 1) for text in texts]


def _stock_phrase(first: Sequence[Answer], now: Sequence[Answer]) -> Iterator[str]:
    """Where the first answers were already made of stock phrases, settling on the best of those is no fault."""
    before, after = ([_phrases(each.text) for each in answers] for answers in (first, now))
    earlier, later = (Counter(phrase for phrases in each for phrase in phrases) for each in (before, after))
    stock = {phrase for phrase, count in earlier.items() if count >= max(3, len(first) / 20)}
    is_templated = fmean(bool(phrases & stock) for phrases in before) > 0.5
    added = {
        phrase: count - earlier[phrase] for phrase, count in later.items() if not (is_templated and earlier[phrase])
    }
    phrase = max(sorted(added), key=added.__getitem__, default="")
    had, has = ([phrase in phrases for phrases in each] for each in (before, after))
    if _has_risen(had, has, _MORE_WITH_A_PHRASE):
        yield f"{fmean(has):.0%} of the answers say {quoted(phrase, 60)}, where {fmean(had):.0%} did"


def _phrases(text: str) -> set[str]:
    words = _WORD.findall(text.casefold())
    return {" ".join(words[at : at + _PHRASE_WORDS]) for at in range(len(words) - _PHRASE_WORDS + 1)}
