"""Saves a run's parts at intervals and on a signal, and puts them back when it resumes."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from training.checkpoint.store import Checkpoint, CheckpointStore, checkpoint_name
from training.config.scale import CheckpointSettings
from training.engine.ranks import Ranks
from training.errors import Interrupted

logger = logging.getLogger(__name__)


class Stateful(Protocol):
    """All ranks call these together. `folder` is the part's own."""

    def save_state(self, folder: Path) -> dict[str, Any]:
        """Returns the rest of the state, for JSON. It may fail only after its last collective."""
        ...

    def load_state(self, folder: Path, state: dict[str, Any]) -> None: ...


class Checkpointer:
    def __init__(
        self, store: CheckpointStore, settings: CheckpointSettings, ranks: Ranks, resumed: Checkpoint | None
    ) -> None:
        self._store, self._settings, self._ranks, self._resumed = store, settings, ranks, resumed
        self._parts: dict[str, Stateful] = {}
        self._newest = resumed.folder if resumed else None
        self._signal = 0

    def include(self, name: str, part: Stateful) -> None:
        """If the run resumes, the part is put back now."""
        self._parts[name] = part
        if self._resumed:
            part.load_state(self._resumed.folder / name, self._resumed.state[name])

    def reached(self, step: int, update: int | None = None) -> None:
        """A point at which all parts can be saved: after `step`, or after so many updates of the next."""
        stopping, interval = self._ranks.max(self._signal), self._settings.save_steps
        is_due = interval and update is None and step and step % interval == 0
        if stopping or is_due:
            self.save(step, update)
        if stopping:
            self._signal = 0
            raise Interrupted(
                f"Stopped by {signal.Signals(stopping).name}, and saved {self._newest}. "
                "The same command with --resume goes on from there.",
                stopping,
            )

    def save(self, step: int, update: int | None = None) -> Path:
        name = checkpoint_name(step, update)
        if not (self._newest and self._newest.name == name):
            savers = {name: part.save_state for name, part in self._parts.items()}
            self._newest = self._store.write(name, savers, self._settings.save_total_limit)  # type: ignore[arg-type]
            logger.debug("Saved %s", self._newest)
        return self._newest

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C wait for the next point that is `reached`, or for the end of this block."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) is not signal.SIG_IGN]
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._signal:
            signal.raise_signal(self._signal)

    def _note(self, number: int, _: Any) -> None:
        # Only Ctrl-C counts twice: the launcher follows one Ctrl-C with a SIGTERM of its own.
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._signal:
            self._signal = number
            logger.info(
                "  stopping at the next checkpoint%s", "; Ctrl-C again stops at once" * (number == signal.SIGINT)
            )
