"""The length limits that hold where no flag sets them."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from training.config.run import RunSettings
from training.engine.runtime import choose_dtype, start_ranks
from training.trainer.memory.budget import FEWEST_TOKENS, tokens_that_fit
from training.trainer.memory.estimate import ModelPlan, RunPlan

logger = logging.getLogger(__name__)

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
    window: int, given_prompt: int | None, given_answer: int | None, measure: Callable[[int], tuple[int, int]]
) -> tuple[int, int]:
    """The limits of a prompt and of its answer within `window` tokens.

    `measure` gives the longest prompt under a limit, and the `answer_limit` that is wanted. A given limit that leaves
    too little for the other is an error later, and no cause to cut.
    """
    window -= 1  # a reward model reads a cut answer with a stop token after it
    least = min(_LEAST_ANSWER, window // 2)
    prompt = given_prompt or max(window - (given_answer or least), least)
    if given_answer:
        return prompt, given_answer
    longest, wanted = measure(prompt)
    if given_prompt:
        return prompt, min(wanted, max(window - longest, least))
    answer = min(wanted, max(window - longest, window // 2))  # up to half, at the cost of long prompts
    return (prompt if longest + answer <= window else window - answer), answer


def length_that_fits(
    settings: RunSettings,
    longest: int,
    models: Callable[[], Sequence[ModelPlan]],
    work: Callable[[int], dict[str, Any]],
) -> int | None:
    """A limit, if memory cannot hold the `longest` sequence. `work` gives `RunPlan`'s sizes for a length."""
    if longest <= FEWEST_TOKENS:
        return None
    ranks = start_ranks(settings.tensor_parallel_size)
    element_bytes = choose_dtype(settings.dtype, ranks.device).itemsize
    plans = tuple(models())

    def plan_for(length: int) -> RunPlan:
        return RunPlan(plans, element_bytes, ranks.replicas, ranks.tensor_size, **work(length))

    if fitting := tokens_that_fit(longest, plan_for, ranks):
        logger.warning(
            f"Sequences reach {longest:,} tokens, but memory holds only about {fitting:,}, so longer ones are cut. "
            "Gradient checkpointing makes room for more, and a length flag overrules this."
        )
    return fitting
