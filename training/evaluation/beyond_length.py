"""Whether a reward model ranks pairs better than chance, and than any rule of length could."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SIGNIFICANCE = 0.025  # the lower end of a 95% interval
_STRATA = 3


class RankedPair(NamedTuple):
    """Each figure is the chosen answer's less the rejected one's."""

    margin: float
    lengths: Sequence[int]  # in several units, since labels may follow any of them


def beats_length(pairs: Sequence[RankedPair]) -> bool:
    """Among the pairs that the longer answer loses, a few can be enough. Where there are none, nothing shows it."""
    decided = [pair for pair in pairs if pair.margin > 0 or pair.margin < 0]
    is_right = np.array([pair.margin > 0 for pair in decided])
    if 2 * is_right.sum() <= len(decided):
        return False
    return all(_p_value(is_right, gaps) <= _SIGNIFICANCE for gaps in np.array([pair.lengths for pair in decided]).T)


def _p_value(is_right: NDArray[np.bool_], gaps: NDArray[np.int64]) -> float:
    """The chance of so many right, were the labels shuffled among pairs whose lengths differ about as much.

    It is the exact form of the Cochran-Mantel-Haenszel test. Pairs of equal length are coin tosses.
    """
    ties = int((gaps == 0).sum())
    chances = np.array([math.comb(ties, right) / 2**ties for right in range(ties + 1)])
    unequal = np.flatnonzero(gaps)
    for stratum in np.array_split(unequal[np.argsort(abs(gaps[unequal]), kind="stable")], _STRATA):
        longer_wins = gaps[stratum] > 0
        longer_picked = longer_wins == is_right[stratum]
        chances = np.convolve(chances, _agreements(len(stratum), int(longer_wins.sum()), int(longer_picked.sum())))
    return float(chances[is_right.sum() :].sum())


def _agreements(pairs: int, wins: int, picks: int) -> NDArray[np.float64]:
    """[pairs + 1]: the chance of each number right, if the longer answer `wins` so many and gets `picks` at random."""
    chances = np.zeros(pairs + 1)
    for both in range(max(0, wins + picks - pairs), min(wins, picks) + 1):
        ways = math.comb(wins, both) * math.comb(pairs - wins, picks - both)
        chances[pairs - wins - picks + 2 * both] = ways / math.comb(pairs, picks)
    return chances
