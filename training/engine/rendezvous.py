"""The ranks find each other before any work, so that none waits for one that has failed."""

import functools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch.distributed as distributed

from training.engine.environment import is_on_loopback, rank_environment
from training.engine.watchdog import TIME_TO_START, Watchdog
from training.errors import UserError, first_line
from training.launcher import LOOPBACK, master_address, master_port, place


class Meeting(NamedTuple):
    rank: int
    size: int
    store: distributed.Store
    watchdog: Watchdog | None


@functools.cache
@rank_environment()
def meet() -> Meeting:
    """Find the other ranks. A run on one machine listens on loopback only."""
    rank, size, *_ = place()
    if size == 1:
        return Meeting(0, 1, distributed.HashStore(), None)
    host = master_address()
    on_loopback = is_on_loopback()
    try:
        # torchrun's store outlives a restart of the ranks.
        prefix = f"d3rlhf/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = distributed.PrefixStore(prefix, _open_store(rank, size, on_loopback))
        watchdog = Watchdog(store, rank, size, LOOPBACK if on_loopback else host, on_loopback)
    except (distributed.DistError, OSError) as error:
        raise UserError(
            f"The {size} ranks could not meet at {host} ({first_line(error)}). "
            "Check that every node has started, and that it can reach that machine on any port."
        ) from None
    return Meeting(rank, size, store, watchdog)


@contextmanager
def all_ranks_or_none() -> Iterator[None]:
    """Around a stage. If another rank's process ends inside this block, so does this one."""
    watchdog = meet().watchdog
    with rank_environment(), watchdog.at_work() if watchdog else nullcontext():
        yield


def _open_store(rank: int, size: int, on_loopback: bool) -> distributed.Store:
    if distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    if not on_loopback or "TORCHELASTIC_USE_AGENT_STORE" in os.environ:
        return next(distributed.rendezvous("env://", rank, size, timeout=TIME_TO_START))[0]
    port = master_port()
    try:
        listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 else None
    except OSError as error:
        advice = "Give the launcher another --master_port, or under srun and mpirun set MASTER_PORT."
        raise UserError(f"Port {port}: {error.strerror}. {advice}") from None
    return distributed.TCPStore(LOOPBACK, port, size, rank == 0, TIME_TO_START, master_listen_fd=listener)
