import pytest

from training.reporting.intervals import wilson_interval


def test_wilson_interval_on_a_worked_value():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
