"""Saves a run's parts at intervals and on a signal, and puts them back when it resumes."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from training.checkpoint.store import Checkpoint, CheckpointStore, checkpoint_name
from training.config.run import RunSettings
from training.engine.ranks import Ranks
from training.errors import Interrupted, UserError
from training.folders.signals import handled_by

logger = logging.getLogger(__name__)

_USUAL_SECONDS = 10 * 60  # leaves time for a step that is slower than the last, or for an evaluation
_MOST_SECONDS = 15 * 60
_TRAINING_PER_SAVING = 2  # on a disk so slow that both cannot be had, the run must still get on


class Stateful(Protocol):
    """All ranks call these together. `folder` is the part's own."""

    def save_state(self, folder: Path) -> dict[str, Any]:
        """Returns the rest of the state, for JSON. It may fail only after its last collective."""
        ...

    def load_state(self, folder: Path, state: dict[str, Any]) -> None: ...


class Timer:
    """Says when a checkpoint is needed, so that a kill never costs more than a quarter of an hour."""

    def __init__(self) -> None:
        self._saved = self._asked = time.monotonic()
        self._saving_seconds = 0.0

    def is_due(self) -> bool:
        """Asked at every point where the run can be saved."""
        now = time.monotonic()
        unsaved = now - self._saved
        at_next_chance = unsaved + (now - self._asked) + self._saving_seconds
        self._asked = now
        is_late = unsaved >= _USUAL_SECONDS or at_next_chance >= _MOST_SECONDS
        return is_late and unsaved >= _TRAINING_PER_SAVING * self._saving_seconds

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A save that fails starts the time anew too, or every step would try again."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._saved = self._asked = time.monotonic()
            self._saving_seconds = self._saved - started


@dataclass
class Checkpointer:
    """All ranks call `reached` and `save` together."""

    store: CheckpointStore
    settings: RunSettings
    ranks: Ranks
    resumed: Checkpoint | None
    room: Callable[[], int]  # how many that nobody asked for may be kept; or it raises a UserError with why none

    def __post_init__(self) -> None:
        self._parts: dict[str, Stateful] = {}
        self._newest = self.resumed.folder if self.resumed else None
        self._signal = 0
        self._timer = Timer()
        self._has_warned = False

    def include(self, name: str, part: Stateful) -> None:
        """If the run resumes, the part is put back now."""
        self._parts[name] = part
        if self.resumed:
            part.load_state(self.resumed.folder / name, self.resumed.state[name])

    def reached(self, step: int, update: int | None = None) -> None:
        """A point at which all parts can be saved: after `step`, or after so many updates of the next."""
        # One collective carries both, and a signal on any rank outweighs the clocks.
        stopping, is_time = divmod(self.ranks.max(2 * self._signal + self._timer.is_due()), 2)
        if stopping or self._is_asked_for(step, update):
            self.save(step, update)
        elif is_time:
            self._save_unasked(step, update)
        if stopping:
            self._signal = 0
            raise Interrupted(
                f"Stopped by {signal.Signals(stopping).name}, and saved {self._newest}. "
                "The same command with --resume goes on from there.",
                stopping,
            )

    def save(self, step: int, update: int | None = None, keep: int | None = None) -> Path:
        """Unless --save_steps asks for this one, it goes when the run has finished."""
        name = checkpoint_name(step, update)
        if not (self._newest and self._newest.name == name):
            savers = {name: part.save_state for name, part in self._parts.items()}
            is_temporary = not self._is_asked_for(step, update)
            with self._timer.saving():
                self._newest = self.store.write(name, savers, self.settings.save_total_limit, is_temporary, keep)
            logger.debug("Saved %s", self._newest)
        return self._newest

    def _is_asked_for(self, step: int, update: int | None) -> bool:
        interval = self.settings.save_steps
        return bool(interval and update is None and step and step % interval == 0)

    def _save_unasked(self, step: int, update: int | None) -> None:
        """The run can finish without it, so a failure does not end the run."""
        try:
            with self._timer.saving():
                self.save(step, update, self.room())
            self._has_warned = False
        except UserError as error:
            if not self._has_warned:
                logger.warning("%s Training goes on, but a kill would lose all since the last checkpoint.", error)
            self._has_warned = True

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGTERM, SIGHUP and Ctrl-C wait for the next point that is `reached`, or for the end of this block."""
        with handled_by(self._note):
            yield
        if self._signal:
            signal.raise_signal(self._signal)

    def _note(self, number: int) -> None:
        # Only Ctrl-C counts twice: the launcher follows one Ctrl-C with a SIGTERM of its own.
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._signal:
            self._signal = number
            logger.info(
                "  stopping at the next checkpoint%s", "; Ctrl-C again stops at once" * (number == signal.SIGINT)
            )
