"""The one place where the command changes process-wide settings. The library changes none."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from data_utils.common.allocator import MMAP_MAX, MMAP_THRESHOLD, TRIM_THRESHOLD, tune_allocator
from training.cli.console import LogHandler, print_traceback
from training.launcher import place

# The libraries read these when they are imported, which is after this set-up.
_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def set_up_process(log_stream: TextIO, verbose: bool, colour: bool = False) -> None:
    """Every command calls this once, when its flags have been parsed and before it imports torch."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = print_traceback
    for stream in (sys.stdout, log_stream):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # users' text is shown, whatever the terminal's encoding
    level = logging.DEBUG if verbose else logging.INFO  # of rank 0; the others log only their errors
    handler = LogHandler(log_stream, colour)
    for name in ("training", "data_utils", "d3"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level if place().rank == 0 else logging.ERROR)
    if not verbose:
        warnings.simplefilter("ignore")
        logging.getLogger("DeepSpeed").addFilter(_is_an_error)  # not a level: its import sets one
        for name, value in _QUIET_ENVIRONMENT.items():
            os.environ.setdefault(name, value)


def _is_an_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def logging_ahead() -> Iterator[None]:
    """Around work that the command will repeat: what is logged within is not logged again when it does."""
    logged: set[str] = set()
    is_ahead = True

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        was_logged = message in logged
        (logged.add if is_ahead else logged.discard)(message)
        return not was_logged

    for handler in logging.getLogger("training").handlers:
        handler.addFilter(is_new)
    yield
    is_ahead = False


def set_up_training(zero_stage: int) -> None:
    """For training on a CPU: share the cores among this machine's ranks, and keep freed memory."""
    import torch

    if torch.accelerator.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu":
        return
    if place().local_size > 1 and "OMP_NUM_THREADS" not in os.environ and not _has_own_cores():
        torch.set_num_threads(max(1, torch.get_num_threads() // place().local_size))
    # oneDNN keeps half a megabyte for each of the last 1,024 shapes, and few of ours return after their pass.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    # glibc hands large tensors back to the kernel, so each step would fault all their pages in again. The buffers of
    # gradient reduction and ZeRO-3's gathered weights must go back, or their holes would double the heap.
    mapped = {MMAP_MAX: 2**16, MMAP_THRESHOLD: 2**20 if zero_stage == 3 else 2**25}
    communicates = zero_stage > 0 or place().size > 1
    tune_allocator((mapped if communicates else {MMAP_MAX: 0}) | {TRIM_THRESHOLD: -1})


def _has_own_cores() -> bool:
    """`srun` and `mpirun` bind each rank to a part of theirs."""
    return sys.platform == "linux" and os.sched_getaffinity(0) < os.sched_getaffinity(os.getppid())


@contextmanager
def frozen_imports() -> Iterator[Callable[[], None]]:
    """Keeps the garbage collector off the libraries. The block imports them, and then calls what it is given.

    Collections during the imports take a second and free next to nothing. Building a cache holds many small objects,
    so it sets off full collections, and each would search all of torch.
    """

    def freeze() -> None:
        gc.freeze()
        gc.enable()

    gc.disable()
    try:
        yield freeze
    finally:
        gc.enable()
        gc.unfreeze()


@contextmanager
def ending_quietly_on_a_closed_pipe() -> Iterator[None]:
    """For output that may go to `| head`, whose end is no failure."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would meet the error again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
