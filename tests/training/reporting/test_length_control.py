import numpy as np
import pytest

from training.reporting.intervals import wilson_interval
from training.reporting.length_control import length_controlled_win_rate as controlled


def lengths(rng, count, longer_by):
    """The model's and the baseline's. The model's is the longer in 50%, 76% and 98% at 0, 0.5 and 1.5."""
    usual = rng.normal(4, 0.5, count)
    return [np.exp(usual + rng.normal(shift, 0.5, count)).round() for shift in (longer_by, 0)]


def holds(result, rate):
    return result.interval[0] <= rate <= result.interval[1]


@pytest.mark.parametrize("longer_by", [0, 0.5, 1.5, 5, -5])
@pytest.mark.parametrize("count", [1, 3, 20, 300])
def test_a_judge_that_only_counts_length_gives_no_win(count, longer_by):
    ours, theirs = lengths(np.random.default_rng(count), count, longer_by)
    result = controlled((np.sign(ours - theirs) + 1) / 2, ours, theirs)
    assert result.rate == pytest.approx(0.5, abs=0.01)
    assert holds(result, 0.5)


def test_nothing_can_be_told_if_one_side_is_always_the_longer():
    rng = np.random.default_rng(0)
    assert controlled(rng.random(300) < 0.8, *lengths(rng, 300, 5)).interval == (0, 1)


def test_a_gain_that_is_independent_of_length_stays():
    rng = np.random.default_rng(0)
    results = [controlled(rng.random(300) < 0.7, *lengths(rng, 300, 0.5)) for _ in range(20)]
    assert np.mean([each.rate for each in results]) == pytest.approx(0.7, abs=0.02)
    assert all(each.interval[0] > 0.5 for each in results)


def test_all_wins_and_all_ties():
    sides = lengths(np.random.default_rng(0), 100, 0)
    wins = controlled([1] * 100, *sides)
    assert wins.rate == 1
    assert 0.9 < wins.interval[0] < 0.97
    assert controlled([0.5] * 100, *sides).rate == 0.5


@pytest.mark.parametrize("length", [0, 7])
def test_equal_lengths_give_the_raw_rate(length):
    result = controlled([1] * 60 + [0.5] * 10 + [0] * 30, [length] * 100, [length] * 100)
    assert result.rate == 0.65
    assert result.interval == pytest.approx(wilson_interval(0.65, 100), abs=0.005)
    assert holds(controlled([1] * 3, [length] * 3, [length] * 3), 0.5)


def test_the_sides_and_the_unit_do_not_matter():
    rng = np.random.default_rng(0)
    ours, theirs = lengths(rng, 80, 0.5)
    outcomes = (np.sign(ours - theirs + rng.normal(0, 40, 80).round(-1)) + 1) / 2
    result = controlled(outcomes, ours, theirs)
    swapped = controlled(1 - outcomes, theirs * 1000, ours * 1000)
    assert 1 - swapped.rate == pytest.approx(result.rate, abs=1e-4)
    assert [1 - end for end in swapped.interval[::-1]] == pytest.approx(result.interval, abs=1e-4)


def test_lengths_must_match_the_outcomes():
    with pytest.raises(ValueError, match="two lengths for each"):
        controlled([1, 0], [3], [4])


TASTES = {
    "none": lambda ours, theirs: 0 * ours,
    "linear": lambda ours, theirs: (ours - theirs) / 40,
    "ratio": lambda ours, theirs: 1.5 * np.log(ours / theirs),
    "step": lambda ours, theirs: 1.5 * np.sign(ours - theirs),
}


@pytest.mark.slow
@pytest.mark.parametrize("taste", TASTES)
def test_the_interval_covers_the_true_rate(taste):
    rng = np.random.default_rng(0)
    covered = []
    for count, longer_by, logit in [(15, 0.5, 0), (150, 0.5, 0.6), (150, 1.2, 0)] * 40:
        sides = lengths(rng, count, longer_by)
        outcomes = rng.logistic(size=count) < logit + TASTES[taste](*sides)
        covered.append(holds(controlled(outcomes, *sides), 1 / (1 + np.exp(-logit))))
    assert np.mean(covered) >= 0.91  # two standard errors below 95%
