"""Finds the sentences around a question that only label it or say how to answer, such as "Show your work."."""

from functools import cache

import numpy as np

from data_utils.dedup.kernels import plain_words as mark
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.match.against.texts import Words, words_in

_MANNER = """question q problem exercise answer answers solution response respond reply please let's think thinking step
    steps step-by-step reason reasoning explain explanation justify show work working solve following below carefully
    brief briefly concise concisely short clear clearly detail final result put give provide write end state return
    output box boxed within only just first then out through number numeric integer letter option choice choose select
    correct best single math take deep breath sure right way you your us we
    问题 题目 答案 回答 解答 请 让我们 一步一步 逐步 思考 推理 解释 给出 最终 过程 下面 以下"""
_LONGEST = 40  # words, on either side


@cache
def _vocabulary() -> Array:
    return words_in(_MANNER.split()).words


def wrapper_words(found: Words, prompts: Array) -> Array:
    """The places of such sentences' words, at either end of these texts."""
    is_manner = np.isin(found.words, _vocabulary())
    is_telling = (~is_manner & (found.marks & mark.FUNCTION == 0)) | (found.marks & (mark.ASKS | mark.IN_FORMULA) != 0)
    telling = np.flatnonzero(is_telling)
    edges = np.concatenate([[0], np.flatnonzero(found.marks & mark.ENDS_SENTENCE) + 1])
    starts = found.bounds[prompts]
    ends = found.bounds[prompts + 1]
    first = telling.searchsorted(starts)
    last = telling.searchsorted(ends) - 1
    has_own = first <= last
    opens = edges[edges.searchsorted(telling[first[has_own]], "right") - 1]
    closes = edges[edges.searchsorted(telling[last[has_own]], "right")]
    spans = np.stack([starts[has_own], opens, closes, ends[has_own]], axis=1)
    places: list[int] = []
    for start, opening, close, end in spans[(spans[:, 0] < opens) | (closes < spans[:, 3])].tolist():
        asks = _asks(found.marks[opening:close])
        for side in (range(start, opening), range(close, end)):
            # Beside a text that asks nothing, "Explain." is the task. A label never is.
            is_label = len(side) == 1 and found.marks[side[0]] & mark.INTRODUCES
            is_task = not (asks or is_label) and (found.marks[side.start : side.stop] & mark.REQUESTS).any()
            if len(side) <= _LONGEST and is_manner[side.start : side.stop].any() and not is_task:
                places += side
    return np.array(places, np.int64)


def _asks(marks: Array) -> bool:
    """Whether there is a question, or a sentence that opens with a request."""
    opens_sentence = np.roll(marks, 1) & mark.ENDS_SENTENCE != 0
    return bool((marks & mark.ASKS).any() or (marks[opens_sentence] & mark.REQUESTS).any())
