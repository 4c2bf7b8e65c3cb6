"""A progress bar on a terminal; a line now and then in a log file."""

import logging
import sys
import time

from tqdm import tqdm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


class Progress:
    """With `every_step`, each step gets a line and there is no bar."""

    def __init__(self, label: str, total: int, done: int, shown: bool, every_step: bool) -> None:
        self._pause = 0 if every_step else _SECONDS_BETWEEN_LINES
        self._total = total
        self._shown = shown
        self._bar = tqdm(
            total=total,
            initial=done,
            desc=label,
            disable=every_step or not (shown and sys.stderr.isatty()),
            leave=False,
            dynamic_ncols=True,
            bar_format="{desc} {bar} {n}/{total}{postfix}",
        )
        self._first = self._done = done
        self._tokens = self._seconds = 0.0
        self._last_line = -float("inf")

    def advance(self, metrics: dict[str, float]) -> None:
        self._done += 1
        self._tokens += metrics["tokens"]
        self._seconds += metrics["seconds"]
        left = self._seconds / (self._done - self._first) * (self._total - self._done)
        parts = [f"{name} {metrics[name]:.3f}" for name in ("loss", "reward", "kl") if name in metrics]
        status = ", ".join([*parts, f"{self._tokens / self._seconds:,.0f} tokens/s", f"{duration(left)} left"])
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif self._shown and (self._done == self._total or time.monotonic() - self._last_line >= self._pause):
            self._last_line = time.monotonic()
            logger.info("  step %d/%d, %s", self._done, self._total, status)

    def close(self) -> None:
        self._bar.close()


def duration(seconds: float) -> str:
    return tqdm.format_interval(seconds)
