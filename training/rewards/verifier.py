"""Asks math-verify in a process of its own, which a tower of powers can end without harm to the run."""

import atexit
import functools
import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

_PROGRAM = Path(__file__).with_name("verifier_program.py")


class _Verifier:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, gold: str, answer: str) -> bool:
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout  # noqa: PT018
                self._process.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # it has met a limit, or we were interrupted and its reply would go to the next caller
                    self._stop()
            return reply == b"true\n"

    def _start(self) -> None:
        self._stop()
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-P", _PROGRAM], stdin=pipe, stdout=pipe)
        assert self._process.stdout
        if self._process.stdout.readline() != b"ready\n":
            raise RuntimeError("math-verify could not be started. Install it with: pip install math-verify")

    def _stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process as process:
                process.kill()
        self._process = None


_verifier = _Verifier()


@functools.lru_cache(maxsize=4096)
def are_equivalent(gold: str, answer: str) -> bool:
    """Of two pieces of LaTeX. False too if that cannot be told within the limits of time and memory."""
    return _verifier.ask(gold, answer)
