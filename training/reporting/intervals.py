"""95% intervals for the figures in the summaries."""

import math
import statistics
from collections.abc import Sequence

_Z = 1.959964


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return (centre - spread) / scale, (centre + spread) / scale


def margin_of_mean(values: Sequence[float]) -> float:
    """Half the width of the normal interval of a mean; 0 for a single value."""
    return _Z * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
