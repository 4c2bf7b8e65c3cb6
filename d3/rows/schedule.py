"""Which rows each step takes, when some are put off. An epoch keeps its rows, and the run its number of steps.

Rows that were put off pull one way together, so they must not fill steps at any rate that matters. They join the
steps whose rate has all but vanished. An epoch that has none takes them in one step now and then: under Adam, a step
moves the weights no further for having more rows.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

_VANISHED = 0.02  # of the peak rate
_FEWEST_STEPS_APART = 32
_ROWS_AHEAD = 128  # that a forecast compares
_MOST_FORESEEN = 0.75  # of the rows

Foresee = Callable[[list[int]], Sequence[float]]  # above 0 for the rows to put off, and higher for the worse


class Step(NamedTuple):
    """`late` is among `rows`."""

    rows: list[int]
    late: list[int]  # that were put off until now
    catches_up: bool  # so nothing may be put off in it
    foreseen: list[int]  # that have just been put off without a pass


def catch_up_steps(plan: Iterable[list[int]], rates: Sequence[float], apart: int) -> dict[int, int]:
    """The steps that take rows which were put off, each with the number of steps that are left to share those."""
    seen: set[int] = set()
    starts = [0]
    for step, rows in enumerate(plan):
        if not seen.isdisjoint(rows):
            starts.append(step)
            seen.clear()
        seen.update(rows)
    apart = max(apart, _FEWEST_STEPS_APART)
    vanished = _VANISHED * max(rates)
    shares: dict[int, int] = {}
    for start, end in zip(starts, [*starts[1:], len(rates)], strict=True):
        tail = end
        while tail > start and rates[tail - 1] <= vanished:
            tail -= 1
        if tail < end:
            shares |= {step: end - step for step in range(tail, end)}
        else:
            shares |= dict.fromkeys(range(end - 1, start - 1, -apart), 1)
    return shares


class RowSchedule:
    """A forecast covers a `stretch` of steps, which share evenly the rows that it leaves."""

    def __init__(self, plan: Iterable[list[int]], catch_ups: dict[int, int], stretch: int) -> None:
        self._catch_ups = catch_ups
        self._stretch = stretch
        self._planned = iter(plan)
        self._ahead: deque[list[int]] = deque()  # read from the plan, but not yet given to a stretch
        self._ready: list[list[int]] = []  # the rest of this stretch
        self._waiting: list[int] = []
        self._step = 0

    def next_step(self, foresee: Foresee | None = None) -> Step:
        """`foresee` is asked at the start of a stretch, about its rows and some that follow."""
        step = self._step
        self._step += 1
        if sharers := self._catch_ups.get(step):
            count = -(-len(self._waiting) // sharers)
            late = self._waiting[:count]
            del self._waiting[:count]
            return Step(self._take(1)[0] + late, late, True, [])
        foreseen = [] if self._ready else self._start_stretch(step, foresee)
        return Step(self._ready.pop(0), [], False, foreseen)

    def put_off(self, rows: Iterable[int]) -> None:
        """For rows of the last step whose gradient was not used."""
        self._waiting += rows

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "ready": self._ready, "waiting": self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first `next_step`."""
        self._step = state["step"]
        self._ready = [list(rows) for rows in state["ready"]]
        self._waiting = list(state["waiting"])
        self._planned = islice(self._planned, self._step + len(self._ready), None)

    def _start_stretch(self, step: int, foresee: Foresee | None) -> list[int]:
        length = next((count for count in range(self._stretch) if step + count in self._catch_ups), self._stretch)
        self._ready = self._take(length)
        if not foresee:
            return []
        rows = [row for planned in self._ready for row in planned]
        excess = np.asarray(foresee(rows + self._following(_ROWS_AHEAD - len(rows))))[: len(rows)]
        most = min(int(_MOST_FORESEEN * len(rows)), len(rows) - length)
        worst = {int(place) for place in np.argsort(-excess, kind="stable")[:most] if excess[place] > 0}
        if worst:
            kept = [row for place, row in enumerate(rows) if place not in worst]
            self._ready = [part.tolist() for part in np.array_split(kept, length)]
        foreseen = [rows[place] for place in sorted(worst)]
        self._waiting += foreseen
        return foreseen

    def _take(self, steps: int) -> list[list[int]]:
        return [self._ahead.popleft() if self._ahead else next(self._planned) for _ in range(steps)]

    def _following(self, count: int) -> list[int]:
        while sum(map(len, self._ahead)) < count and (rows := next(self._planned, None)):
            self._ahead.append(rows)
        return [row for rows in self._ahead for row in rows][: max(count, 0)]
