"""Keeps a long run's memory from growing with its steps.

The command keeps freed memory for speed. But glibc cannot put an aligned tensor back into the hole that it left, once
small lasting objects lie on both sides: that needs a few bytes more. So each step may leave a hole of a large tensor.
"""

import psutil

from data_utils.common.allocator import release_freed_memory

_ROOM = 1.1  # a release makes the next step fault all its pages in again, so it must be rare


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # bytes: the most that a step has left behind, of those that began without old holes
        self._is_fresh = True

    def after_step(self) -> None:
        held = _private_bytes()
        if self._is_fresh:
            self._needed = max(self._needed, held)
        self._is_fresh = held > _ROOM * self._needed
        if self._is_fresh:
            release_freed_memory()


def _private_bytes() -> int:
    """Without mapped files, such as the data cache."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
