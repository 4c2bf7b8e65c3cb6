"""Calls a user's function, plain or async, and gives up on it after a time."""

import asyncio
import contextvars
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_INTERRUPTION = signal.SIGUSR2  # SIGALRM is left to the functions: math-verify sets and cancels it
_SECONDS_BETWEEN_INTERRUPTIONS = 0.1
_SECONDS_TO_YIELD = 60
_SECONDS_TO_EXIT = 5
_LOOP_LOCK = threading.Lock()


class OutOfTime(BaseException):
    """No `Exception`, so that a function's own retries do not catch it."""


def call_within(seconds: float, call: Callable[[], Result]) -> Result:
    """On the main thread it is called there, since many functions use signals themselves."""
    if threading.current_thread() is threading.main_thread():
        return _interrupting(seconds, call)
    future = in_background(call)
    if not wait([future], seconds).done:
        abandon_threads()
        raise OutOfTime
    return future.result()


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """On a new thread, which does not keep the process from exiting as an executor's would."""
    future: Future[Result] = Future()
    threading.Thread(target=contextvars.copy_context().run, args=[settle, future, call], daemon=True).start()
    return future


def settle(future: Future[Result], call: Callable[[], Result]) -> None:
    """Give the future whatever comes of the call, even `sys.exit`."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def begin_awaiting(seconds: float, awaitable: Awaitable[Result]) -> Callable[[], Result]:
    """It runs beside the others that have begun. What is returned waits for its result."""
    deadline = time.monotonic() + seconds
    with _LOOP_LOCK:
        loop = _event_loop()

    async def run() -> Result:
        try:
            return await awaitable
        except SystemExit as error:  # it would end the loop
            raise RuntimeError(f"it called exit({error})") from error

    future = asyncio.run_coroutine_threadsafe(run(), loop)

    def result() -> Result:
        if wait([future], max(0, deadline - time.monotonic())).done:
            return future.result()
        future.cancel()
        if not wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)], 1).done:
            _event_loop.cache_clear()  # a call that does not await holds it
        abandon_threads()
        raise OutOfTime

    return result


class _Daemons(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose calls may hang as well."""

    def submit(self, call: Callable[..., Result], /, *arguments: Any, **named: Any) -> Future[Result]:
        return in_background(functools.partial(call, *arguments, **named))


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's clients bind to it; in a thread, since a notebook's has a loop already."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Daemons())
    threading.Thread(target=loop.run_forever, name="reward functions", daemon=True).start()
    return loop


def _interrupting(seconds: float, call: Callable[[], Result]) -> Result:
    ended = threading.Event()
    raised: list[OutOfTime] = []

    def guarded() -> Result:
        return call()

    def interrupt(_: int, frame: FrameType | None) -> None:
        if any(each.f_code is guarded.__code__ for each, _ in traceback.walk_stack(frame)):  # never in the clean-up
            raised.append(OutOfTime())
            raise raised[-1]

    def watch(caller: int) -> None:
        ended.wait(seconds)
        # Again and again, as a bare `except` swallows one, and a `with` block may hang while it closes.
        for _ in range(int(_SECONDS_TO_YIELD / _SECONDS_BETWEEN_INTERRUPTIONS)):
            if ended.is_set():
                return
            signal.pthread_kill(caller, _INTERRUPTION)
            ended.wait(_SECONDS_BETWEEN_INTERRUPTIONS)
        place = "".join(traceback.format_stack(sys._current_frames()[caller], 3))
        advice = "--resume goes on from the last checkpoint."
        _exit(f"error: A reward function is past --reward_timeout and cannot be interrupted. {advice}\n{place}")

    earlier = signal.signal(_INTERRUPTION, interrupt)
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], name="reward time limit", daemon=True)
    try:
        watcher.start()
        result = guarded()
    except (Exception, OutOfTime):
        if not raised:
            raise
    finally:
        ended.set()
        watcher.join()
        signal.signal(_INTERRUPTION, signal.SIG_DFL if earlier is None else earlier)
    if raised:  # also if it has gone on, since its values are then those of failed attempts
        abandon_threads()
        raise raised[0]
    return result


@functools.cache
def abandon_threads() -> None:
    """Python waits at its exit for a function's thread pools, whose workers may hang for ever."""
    exiting = threading.Event()

    def end_process() -> None:
        exiting.wait()
        time.sleep(_SECONDS_TO_EXIT)
        if any(each.is_alive() and not each.daemon for each in set(threading.enumerate()) - {threading.main_thread()}):
            _exit("")

    threading.Thread(target=end_process, name="reward exit", daemon=True).start()
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # `atexit` runs only after that wait


def _exit(message: str) -> None:
    try:
        sys.stdout.flush()
        print(message, end="", file=sys.stderr, flush=True)
    finally:
        os._exit(2)
