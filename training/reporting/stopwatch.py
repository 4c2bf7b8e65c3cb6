"""Where a run's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Stopwatch:
    """Every moment counts toward one activity: the innermost, except that an evaluation keeps all of its own."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._activity = "loading"
        self._since = time.perf_counter()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        outer = self._activity
        self._switch(outer if outer == "evaluating" else activity)
        try:
            yield
        finally:
            self._switch(outer)

    def read(self) -> dict[str, Any]:
        """The seconds so far, by activity."""
        self._switch(self._activity)
        return {"seconds": dict(self._seconds)}

    def save_state(self, folder: Path) -> dict[str, Any]:
        return self.read()

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        for activity, seconds in state["seconds"].items():
            self._seconds[activity] += seconds

    def _switch(self, activity: str) -> None:
        now = time.perf_counter()
        self._seconds[self._activity] += now - self._since
        self._activity = activity
        self._since = now
