import random

import pytest

from training.reporting.intervals import interval_of_mean, wilson_interval


def test_wilson_interval_on_a_worked_value():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_the_interval_of_a_mean_covers_95_in_100_on_few_values(count):
    draw = random.Random(0).gauss
    intervals = [interval_of_mean([draw(0, 1) for _ in range(count)]) for _ in range(4000)]
    assert sum(low < 0 < high for low, high in intervals) / len(intervals) == pytest.approx(0.95, abs=0.015)
