"""95% intervals for the figures in the summaries."""

import math
import statistics
from collections.abc import Iterable, Sequence

from scipy.special import stdtrit

_Z = 1.959964


def wilson_interval(rate: float, count: float) -> tuple[float, float]:
    """Of a share among `count` trials. Unlike the normal interval, it holds near 0 and 1."""
    return _score_interval(rate, count, rate * (1 - rate))


def interval_of_shares(shares: Sequence[float]) -> tuple[float, float]:
    """Of the mean of values from 0 to 1. It is Wilson's where all are 0 or 1, and narrower where they vary less.

    It spans Wilson's for the number of trials that would vary as much, and one that allows for rare values not seen.
    """
    mean = statistics.fmean(shares)
    variance = statistics.pvariance(shares)
    low, high = _score_interval(mean, len(shares), variance)
    if 0 < variance <= mean * (1 - mean):
        ends = wilson_interval(mean, len(shares) * mean * (1 - mean) / variance)
        return min(low, ends[0]), max(high, ends[1])
    return low, high


def _score_interval(mean: float, count: float, variance: float) -> tuple[float, float]:
    centre = mean + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(variance / count + _Z**2 / (4 * count * count))
    scale = 1 + _Z**2 / count
    low = max(0.0, (centre - spread) / scale)  # rounding can overshoot
    return min(low, mean), max(min(1.0, (centre + spread) / scale), mean)


def margin_of_mean(values: Sequence[float]) -> float:
    """Half the width of Student's interval of a mean, which holds for few values too; 0 for a single one."""
    if len(values) < 2:
        return 0.0
    return float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))


def interval_of_mean(values: Sequence[float]) -> list[float] | None:
    """None for a single value, which says nothing of its spread."""
    mean = statistics.fmean(values)
    margin = margin_of_mean(values)
    return [mean - margin, mean + margin] if len(values) > 1 else None


def share_above_zero(margins: Iterable[float]) -> float:
    """A tie counts half."""
    return statistics.fmean(0.5 if margin == 0 else margin > 0 for margin in margins)
