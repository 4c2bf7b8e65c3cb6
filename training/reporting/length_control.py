"""The win rate that is left when both answers are equally long.

As in AlpacaEval 2, it is the intercept of a logistic regression of the outcome on the tanh of the scaled difference
in length. One such curve would mistake a judge whose taste has another shape for a gain, so several are fitted, from
nearly linear to a step. The interval spans those of all the curves that fit nearly as well as the best does. Each
is of the profile likelihood, which, unlike Wald's, stays right where length alone separates wins from losses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from training.reporting.intervals import wilson_interval

_Array = NDArray[np.float64]
_HALF_CHI_SQUARED = 1.920729  # at 95%, with one degree of freedom
_SCALES = (1.0, 4.0, 0.25)  # of the root mean square gap; the first is AlpacaEval's
_PRICE_OF_ANOTHER_CURVE = 1.0  # in log-likelihood, as Akaike prices a parameter
_PULL_TO_EVEN = 1e-6  # of rates that fit equally well, this picks the nearest to 50%
_REACH = 16.0  # of the logit, and of the slope's asinh
_HALVINGS = 24


@dataclass(frozen=True)
class WinRate:
    """A share of wins, in which a tie counts half, with its 95% interval."""

    rate: float
    interval: tuple[float, float]


def length_controlled_win_rate(
    outcomes: Sequence[float], lengths: Sequence[float], baseline_lengths: Sequence[float]
) -> WinRate:
    """From each prompt's outcome (1 a win, 0.5 a tie, 0 a loss) and its two answers' lengths, in any one unit.

    If the same side is the longer on every prompt, nothing shows what length is worth, and the interval is 0 to 1.
    """
    if not len(outcomes) == len(lengths) == len(baseline_lengths) > 0:
        raise ValueError("A win rate needs at least one outcome, and two lengths for each.")
    ours = np.asarray(lengths, dtype=np.float64)
    theirs = np.asarray(baseline_lengths, dtype=np.float64)
    fit = _Regressions(np.asarray(outcomes, dtype=np.float64), _curves(ours, theirs))
    reach = np.full(len(fit.curves), _REACH)
    logits = _bisect(lambda at: fit.residuals(at, fit.slopes(at)).sum(1) > _PULL_TO_EVEN * at, -reach, reach)
    likelihoods = fit.log_likelihoods(logits)
    best = int(likelihoods.argmax())
    chosen = best if likelihoods[best] - likelihoods[0] > _PRICE_OF_ANOTHER_CURVE else 0
    rate = _share(logits[chosen])
    if (ours > theirs).all() or (ours < theirs).all():
        return WinRate(rate, (0.0, 1.0))

    plausible = likelihoods >= likelihoods[best] - _HALF_CHI_SQUARED
    floor = likelihoods[plausible] - _HALF_CHI_SQUARED
    fit = _Regressions(fit.outcomes, fit.curves[plausible])
    low = _bisect(lambda at: fit.log_likelihoods(at) < floor, -reach[plausible], logits[plausible]).min()
    high = _bisect(lambda at: fit.log_likelihoods(at) >= floor, logits[plausible], reach[plausible]).max()
    # The likelihood's interval is too narrow for a handful of prompts, where Wilson's holds.
    ends = [_share(low), _share(high), *wilson_interval(rate, len(outcomes))]
    return WinRate(rate, (min(ends), max(ends)))


def _curves(ours: _Array, theirs: _Array) -> _Array:
    """[curves, prompts], from -1 to 1: odd functions of the difference, and of the relative difference."""
    difference = ours - theirs
    if not difference.any():
        return difference[None]
    relative = difference / np.where(difference == 0, 1.0, ours + theirs)
    gaps = [gap / np.sqrt(np.mean(gap**2)) for gap in (difference, relative)]
    return np.stack([*(np.tanh(gap / scale) for gap in gaps for scale in _SCALES), np.sign(difference)])


@dataclass(frozen=True)
class _Regressions:
    """One for each curve, solved side by side. Logits at equal length, and slopes, are [curves]."""

    outcomes: _Array
    curves: _Array

    def residuals(self, logits: _Array, slopes: _Array) -> _Array:
        return self.outcomes - 0.5 - 0.5 * np.tanh(0.5 * (logits[:, None] + slopes[:, None] * self.curves))

    def slopes(self, logits: _Array) -> _Array:
        """The likeliest. Under separation they are infinite, where Newton's method fails and bisection does not."""
        reach = np.full(len(logits), _REACH)
        return np.sinh(
            _bisect(lambda at: (self.residuals(logits, np.sinh(at)) * self.curves).sum(1) > 0, -reach, reach)
        )

    def log_likelihoods(self, logits: _Array) -> _Array:
        fitted = logits[:, None] + self.slopes(logits)[:, None] * self.curves
        return (self.outcomes * fitted - np.logaddexp(0, fitted)).sum(1)


def _bisect(is_below: Callable[[_Array], NDArray[np.bool_]], low: _Array, high: _Array) -> _Array:
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        below = is_below(middle)
        low = np.where(below, middle, low)
        high = np.where(below, high, middle)
    return (low + high) / 2


def _share(logit: float) -> float:
    return round(float(1 / (1 + np.exp(-logit))), 5)  # as exact as the bisection is
