"""Whether a reward model ranks pairs better than chance, and than any rule of length could."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from training.folders.files import json_object
from training.folders.layout import AUDIT
from training.folders.saved_runs import saved_run

WEAK = "weak-reward-model"  # the warning's kind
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


def audit_of(model: str) -> dict[str, Any]:
    """That of the run which trained a reward model; empty if there is none."""
    run = saved_run(model)
    audit = json_object(run.folder / AUDIT) if run else {}
    return audit if audit.keys() >= {"pairs", "accuracy", "accuracy_interval", "longer_answer_accuracy"} else {}


def is_convincing(audit: Mapping[str, Any]) -> bool:
    """Whether an audit leaves no doubt. It counts tokens, so it cannot clear labels that nearly follow those."""
    if not audit.get("balanced_accuracy_interval") or not 0.25 < audit["longer_answer_accuracy"] < 0.75:
        return False
    low = audit["balanced_accuracy_interval"][0]
    return bool(audit["accuracy"] > 0.5 and low - 0.5 > (audit["balanced_accuracy"] - low) / 3)


def doubt(audit: Mapping[str, Any]) -> str | None:
    """What to tell the user, if an audit does not show that the model beats chance and length."""
    low, high = audit["accuracy_interval"]
    longer = audit["longer_answer_accuracy"]
    balanced = audit.get("balanced_accuracy_interval")
    if low > 0.5 and (balanced[0] > 0.5 if balanced else low > max(longer, 1 - longer)):
        return None
    return weakness(audit["pairs"], audit["accuracy"], (low, high), longer)


def weakness(pairs: int, accuracy: float, interval: tuple[float, float], longer: float) -> str:
    """The figures, in words. `longer` is the share of the pairs that the longer answer wins."""
    return (
        f"The reward model is not shown to be better than chance or length: it ranks {accuracy:.1%} of {pairs:,} "
        f"unseen pairs right (95% interval {interval[0]:.1%} to {interval[1]:.1%}), and always picking the "
        f"{'longer' if longer >= 0.5 else 'shorter'} answer gets {max(longer, 1 - longer):.1%}."
    )
