"""Runs an environment's methods under a time limit. Whatever they do, the run goes on and the process can exit."""

import ctypes
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

from data_utils.common.time_limit import OutOfTime, abandon_threads, begin_awaiting, settle

Jobs = SimpleQueue[Callable[[], None] | None]


class Worker:
    """One thread for all calls to one object, since some things, such as SQLite's connections, are bound to theirs."""

    def __init__(self) -> None:
        self._start()

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """What it returns or raises, awaited if it is async. Raises `TimeoutError` if that takes too long."""
        future: Future[Any] = Future()
        self._jobs.put(partial(settle, future, function))
        try:
            if not wait([future], seconds).done:
                self._abandon()
                raise OutOfTime
            result = future.result()
            return begin_awaiting(seconds, result)() if inspect.isawaitable(result) else result
        except OutOfTime:
            raise TimeoutError(f"The call took longer than {seconds:g} seconds.") from None

    def _start(self) -> None:
        self._jobs: Jobs = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=[self._jobs], name="environment", daemon=True)
        self._thread.start()
        self._end = weakref.finalize(self, self._jobs.put, None)

    def _abandon(self) -> None:
        """A thread cannot be killed. But a loop in Python can be ended, and would otherwise slow the run for good."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )
        abandon_threads()
        self._end()
        self._start()


def _serve(jobs: Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # it holds the object, which is to go with its episode
