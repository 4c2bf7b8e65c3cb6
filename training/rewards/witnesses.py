"""Tells from answers that were scored earlier whether the reward functions have changed since."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from training.errors import RewardError
from training.rewards.mixture import RewardMixture
from training.rewards.sample import Sample

_ROUNDING = 1e-5


class Witness(NamedTuple):
    sample: Sample
    other_parts: Mapping[str, float]  # the model's score and the penalties, before their weights
    reward: float
    doubt: float = 0.0  # how far those parts may be off in the sum


def agree(earlier: Sequence[float], now: Sequence[float], doubt: float = 0.0) -> bool:
    """But for rounding, which follows the largest of them."""
    limit = doubt + _ROUNDING * max(map(abs, earlier), default=0.0)
    return all(abs(first - second) <= limit for first, second in zip(earlier, now, strict=True))


def show_a_change(witnesses: Sequence[Witness], mixture: RewardMixture) -> bool:
    """False too where nothing can be told: a function fails, is random, or compares the answers of a batch."""
    if not witnesses:
        return False
    try:
        together = _rewards(witnesses, mixture)
        if agree([each.reward for each in witnesses], together, max(each.doubt for each in witnesses)):
            return False
        return agree(together, [_rewards([each], mixture)[0] for each in witnesses])
    except RewardError:
        return False


def _rewards(witnesses: Sequence[Witness], mixture: RewardMixture) -> list[float]:
    parts = mixture.function_parts([each.sample for each in witnesses])
    for name in mixture.weights:
        if name not in parts:
            parts[name] = [each.other_parts[name] for each in witnesses]
    return mixture.totals(parts)
