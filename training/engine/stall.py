"""Tells from outside whether a thread is waiting for other ranks, and for how long."""

import os
import sys
import time
from enum import Enum
from types import FrameType

import torch

from training.engine.ranks import wait_at

_LONGEST_GAP = 5.0  # seconds between two looks; in a longer one the whole job was suspended, and no rank was late


class Progress(Enum):
    MOVING = b"w"  # or standing still in work of its own
    WAITING = b"p"  # for half of the patience, or at a barrier for longer
    STUCK = b"s"  # in one collective, for all of the patience


class Stall:
    """It has to be asked again and again."""

    def __init__(self) -> None:
        self._spot: object = None
        self._seconds = 0.0
        self._looked = time.monotonic()
        self._frame: FrameType | None = None

    def progress(self, thread: int, patience: float) -> Progress:
        frame = sys._current_frames().get(thread)
        spot = frame and (frame.f_code, frame.f_lasti)
        now = time.monotonic()
        self._seconds += min(now - self._looked, _LONGEST_GAP)
        self._looked = now
        if spot != self._spot or self._frame not in (None, frame):
            self._spot = spot
            self._seconds = 0.0
            self._frame = None
        if frame is None or self._seconds < patience / 2:
            return Progress.MOVING
        self._frame = frame  # to tell one call from the next; not sooner, as it keeps the call's tensors alive
        if frame.f_code is wait_at.__code__:
            return Progress.WAITING
        if not _is_in_collective(frame):
            return Progress.MOVING
        return Progress.WAITING if self._seconds < patience else Progress.STUCK


def _is_in_collective(frame: FrameType) -> bool:
    """NCCL's calls return at once, and the thread then stops at whatever reads from the device next."""
    if frame.f_globals.get("__name__", "").startswith(("torch.distributed.", "deepspeed.")):
        return True
    return torch.cuda.is_initialized() and not torch.cuda.default_stream(int(os.getenv("LOCAL_RANK", 0))).query()
