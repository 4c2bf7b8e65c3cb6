"""Settings of glibc's allocator."""

import ctypes
import os
import platform
from collections.abc import Mapping
from functools import cache

# From malloc.h.
TRIM_THRESHOLD = -1
TOP_PAD = -2
MMAP_THRESHOLD = -3
MMAP_MAX = -4


def tune_allocator(settings: Mapping[int, int]) -> None:
    """For the whole process, so only a command or a worker may call it. MALLOC_ variables overrule it."""
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned_by_user:
        libc = ctypes.CDLL(None)
        for setting, value in settings.items():
            libc.mallopt(setting, value)


def release_freed_memory() -> None:
    """Hands the heap's free pages back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def tune_for_deduplication() -> None:
    """glibc hands each task's arrays back to the system, and faulting them in again took a third of the time."""
    tune_allocator({MMAP_THRESHOLD: 2**25, TRIM_THRESHOLD: 2**29, TOP_PAD: 2**26})
