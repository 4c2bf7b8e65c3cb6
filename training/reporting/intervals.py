"""95% intervals for the figures in the summaries."""

import math
import statistics
from collections.abc import Iterable, Sequence

_Z = 1.959964


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Of a share among `count` trials. Unlike the normal interval, it holds near 0 and 1."""
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)  # rounding can overshoot


def margin_of_mean(values: Sequence[float]) -> float:
    """Half the width of the normal interval of a mean; 0 for a single value."""
    return _Z * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def interval_of_mean(values: Sequence[float]) -> list[float] | None:
    """None for a single value, which says nothing of its spread."""
    mean = statistics.fmean(values)
    margin = margin_of_mean(values)
    return [mean - margin, mean + margin] if len(values) > 1 else None


def share_above_zero(margins: Iterable[float]) -> float:
    """A tie counts half."""
    return statistics.fmean(0.5 if margin == 0 else margin > 0 for margin in margins)
