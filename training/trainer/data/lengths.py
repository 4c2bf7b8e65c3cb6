"""The length limits that hold where no flag sets them."""

import math
from collections.abc import Callable

_LEAST_ANSWER = 256
_UNKNOWN_ANSWER = 1024
_HEADROOM = 1.25
_ROUNDED_TO = 64


def answer_limit(taught: int, in_data: int = 0) -> int:
    """For sampled answers, from the length of the longer ones that the model was `taught`, and of those `in_data`.

    A model of unknown habits may reason at length even where the data has only the result.
    """
    least = _LEAST_ANSWER if taught else _UNKNOWN_ANSWER
    return max(least, _ROUNDED_TO * math.ceil(_HEADROOM * max(taught, in_data) / _ROUNDED_TO))


def divide(
    window: int,
    given_prompt: int | None,
    given_answer: int | None,
    measure: Callable[[int], tuple[int, int]],
    may_grow: bool = False,
) -> tuple[int, int]:
    """The limits of a prompt and of its answer within `window` tokens.

    `measure` gives the longest prompt under a limit, and the `answer_limit` that is wanted. A given limit that leaves
    too little for the other is an error later, and no cause to cut. Prompts that `may_grow`, as by an
    environment's `reset`, count as filling their limit.
    """
    window -= 1  # a reward model reads a cut answer with a stop token after it
    least = min(_LEAST_ANSWER, window // 2)
    prompt = given_prompt or max(window - (given_answer or least), least)
    if given_answer:
        return prompt, given_answer
    longest, wanted = measure(prompt)
    longest = prompt if may_grow else longest
    if given_prompt:
        return prompt, min(wanted, max(window - longest, least))
    answer = min(wanted, max(window - longest, window // 2))  # up to half, at the cost of long prompts
    return (prompt if longest + answer <= window else window - answer), answer
