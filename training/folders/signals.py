"""The signals that ask a run to stop: Ctrl-C, SIGTERM, and the SIGHUP of a closed terminal."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handled_by(note: Callable[[int], None]) -> Iterator[None]:
    """`note` gets each one's number, in place of its usual effect. One that is ignored, as under nohup, stays so."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, _: object) -> None:
        drop_closed_output()
        note(number)

    numbers = [number for number in _STOPPING if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        drop_closed_output()


@contextmanager
def held_back() -> Iterator[None]:
    """They take effect at the end of this block."""
    noted: list[int] = []
    with handled_by(noted.append):
        yield
    if noted:
        signal.raise_signal(noted[0])


def drop_closed_output() -> None:
    """Send standard output and error to the null device if their terminal or pipe has gone, so that no write fails."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLOUT)
    for descriptor, events in poll.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, descriptor)
            os.close(null)
