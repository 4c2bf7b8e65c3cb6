import sys
import threading
import time
from types import SimpleNamespace

import pytest

from training.engine import stall
from training.engine.stall import Progress, Stall

PATIENCE = 100


@pytest.fixture
def look(monkeypatch):
    """Moves the clock on, and looks at a thread that stands still in a collective."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(stall, "_is_in_collective", lambda frame: True)
    lock = threading.Lock()

    def wait():
        lock.acquire()

    with lock:
        thread = threading.Thread(target=wait)
        thread.start()
        while sys._current_frames()[thread.ident].f_code is not wait.__code__:
            time.sleep(0.01)
        time.sleep(0.05)  # until it has reached the call
        watched = Stall()

        def after(seconds):
            clock.now += seconds
            return watched.progress(thread.ident, PATIENCE)

        yield after
    thread.join()


def test_a_rank_is_waiting_after_half_of_the_patience_and_stuck_after_all(look):
    seen = [look(1) for _ in range(PATIENCE + 1)]
    assert seen == [Progress.MOVING] * 50 + [Progress.WAITING] * 50 + [Progress.STUCK]


def test_the_time_that_a_job_was_suspended_is_not_waiting(look):
    assert [look(seconds) for seconds in (1, 3600, 1)] == [Progress.MOVING] * 3
    assert [look(1) for _ in range(PATIENCE)][-1] == Progress.STUCK
