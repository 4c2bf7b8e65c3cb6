"""One model's figures. The answers to a prompt are not independent, so the prompt is the unit of every interval."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from training.reporting.intervals import interval_of_mean, interval_of_shares
from training.rewards.mixture import MODEL, mean_of

Answer = dict[str, Any]  # as --output has it
Bounds = tuple[float, float]

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese a character stands in for a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class Scale(NamedTuple):
    """What the rewards of all the answers tell of their kind."""

    bounds: Bounds | None
    passes: Callable[[Answer], bool] | None  # None where nothing says what a pass is

    @classmethod
    def of(cls, answers: Iterable[Answer], verdicts: Sequence[str], pass_threshold: float | None) -> "Scale":
        """Without a threshold, the first part of `verdicts` that applies to an answer says whether it passes."""

        def verdict(answer: Answer) -> float:
            values = (answer["reward_parts"][name] for name in verdicts)
            return next((value for value in values if value is not None), math.inf)

        scored = [answer for answer in answers if answer["reward"] is not None]
        if not scored:
            return cls(None, None)
        rewards = {answer["reward"] for answer in scored}
        bounds = min(0, *rewards), max(1, *rewards)
        is_bounded = MODEL not in scored[0]["reward_parts"] and (bounds == (0, 1) or len(rewards) <= 2)
        known = bounds if is_bounded else None
        if pass_threshold is not None:
            return cls(known, lambda answer: answer["reward"] >= pass_threshold)
        if all(-1 <= verdict(answer) <= 1 for answer in scored):
            return cls(known, lambda answer: verdict(answer) == 1)
        return cls(known, None)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold a pass: unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_with_interval(name: str, values: Sequence[float], bounds: Bounds | None = None) -> dict[str, Any]:
    """Of one value for each prompt. Within `bounds` the interval holds near them too."""
    if not values:
        return {name: None, f"{name}_interval": None}
    if bounds is None:
        return {name: fmean(values), f"{name}_interval": interval_of_mean(values)}
    low, high = bounds
    shares = [(value - low) / (high - low) for value in values]
    ends = interval_of_shares(shares)
    return {name: fmean(values), f"{name}_interval": [low + end * (high - low) for end in ends]}


def mean_reward(group: Sequence[Answer]) -> float | None:
    """Of a prompt's answers."""
    return mean_of(answer["reward"] for answer in group)


def model_figures(groups: Sequence[Sequence[Answer]], scale: Scale) -> dict[str, Any]:
    """From the answers to each prompt. Those that no reward applies to count only for length and variety."""
    answers = [answer for group in groups for answer in group]
    texts = [answer["text"] for answer in answers]
    parts = answers[0]["reward_parts"]
    firsts = [group[0]["text"] for group in groups]  # or the share would fall with the number of samples
    return {
        **mean_with_interval("reward", [mean for mean in map(mean_reward, groups) if mean is not None], scale.bounds),
        **(_pass_rates(groups, scale.passes) if scale.passes else {}),
        "reward_parts": {name: mean_of(answer["reward_parts"][name] for answer in answers) for name in parts},
        "unscored": sum(answer["reward"] is None for answer in answers),
        **(_tool_use(answers) if "turns" in answers[0] else {}),
        "answer_length": fmean(answer["length"] for answer in answers),
        "answer_characters": fmean(map(len, texts)),
        "eos_rate": fmean(answer["stopped"] for answer in answers),
        **{f"distinct_{size}": distinct_share(firsts, size) for size in (1, 2, 3)},
    }


def distinct_share(texts: Sequence[str], size: int) -> float | None:
    """Distinct word n-grams among all of them. Words and not tokens, so that any two models compare."""
    words = [_WORD.findall(text.casefold()) for text in texts]
    grams = [tuple(each[at : at + size]) for each in words for at in range(len(each) - size + 1)]
    return len(set(grams)) / len(grams) if grams else None


def _pass_rates(groups: Sequence[Sequence[Answer]], passes: Callable[[Answer], bool]) -> dict[str, Any]:
    """For the powers of two and for all the samples. A prompt counts where it has as many scored answers."""
    samples = len(groups[0])
    rates = defaultdict(list)
    for group in groups:
        verdicts = [passes(answer) for answer in group if answer["reward"] is not None]
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            if k <= len(verdicts):
                rates[f"pass@{k}"].append(pass_at_k(len(verdicts), sum(verdicts), k))
    return {key: value for name in rates for key, value in mean_with_interval(name, rates[name], (0, 1)).items()}


def _tool_use(answers: Sequence[Answer]) -> dict[str, float]:
    calls, failures = (sum(answer[name] for answer in answers) for name in ("tool_calls", "tool_failures"))
    return {"tools/call_frequency": calls / len(answers), "tools/failure_frequency": failures / max(calls, 1)}
