"""Python commands as real processes that start at once.

A new interpreter takes ten seconds to import torch, Transformers and DeepSpeed, and a launch on two ranks starts four.
Here each is a fork of a server that has done those imports and nothing else. DeepSpeed's launcher runs as it is, and
the interpreters that it starts are forks too.

A fork cannot show what a command imports, what the libraries read from the environment as they load, or how Python
shuts down, and it cannot use CUDA. Tests of those start a new interpreter.
"""

import atexit
import functools
import io
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import numpy as np
import torch

BIN = Path(sys.executable).parent
# The launcher looks at its ranks once a second, and takes the status of the first that it finds failed. A rank that
# leaves because another died (status 1) is as slow as a new interpreter, so that it is not taken for the cause.
_SECONDS_TO_SHUT_DOWN = 2


@functools.cache
def context():
    """A `multiprocessing` context whose processes have all that `preloaded.py` imports."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["preloaded"])
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=search_path):  # the server does not take over sys.path
        forkserver.ensure_running()
    return forks


class Fork:
    """As much of `subprocess.Popen` as tests need. The process leads a session, and writes to the two given paths."""

    def __init__(self, command, cwd, environment, stdout, stderr):
        self._command = [str(part) for part in command]
        self._outputs = (stdout, stderr)
        self._process = context().Process(target=_lead_session, args=(self._command, cwd, environment, self._outputs))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self.returncode

    def communicate(self, timeout):
        self.wait(timeout)
        return tuple(Path(path).read_text() for path in self._outputs)


def _lead_session(command, cwd, environment, outputs):
    os.setsid()
    os.chdir(cwd)
    if sys.platform == "linux":
        # On busy cores Gloo's network thread would preempt the thread whose lock it needs, and then spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        descriptor = stream.fileno()
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)  # a terminal becomes the session's own
        os.dup2(opened, descriptor)
        os.close(opened)
        # The libraries' log handlers hold the stream, so it is set up anew in place, as `python -u` has it.
        stream.__init__(io.FileIO(descriptor, "w", closefd=False), stream.encoding, stream.errors, write_through=True)
    subprocess.Popen = _ForkingPopen
    program, *arguments = command
    _interpret(arguments if program in ("python", sys.executable) else [str(BIN / program), *arguments], environment)


class _ForkingPopen(subprocess.Popen):
    """The launcher starts all its interpreters as `python -u`."""

    def __init__(self, args, *arguments, **options):
        self._environment = dict(options.get("env") or os.environ)
        super().__init__(args, *arguments, **options)

    def _execute_child(self, args, *details):
        if args[:2] != [sys.executable, "-u"]:
            super()._execute_child(args, *details)
            return
        self.pid = os.fork()
        if self.pid == 0:
            _interpret(args[2:], self._environment)
        self._child_created = True


def _interpret(arguments, environment):
    """Do what `python *arguments` would, and end the process."""
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Forks would all draw the same numbers, which would hide a missing seed.
    np.random.seed()
    torch.default_generator.seed()
    try:
        _run_main(*arguments)
        status = 0
    except SystemExit as request:
        status = request.code or 0
    except BaseException:
        status = traceback.format_exc()
    try:
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
        atexit._run_exitfuncs()
        if status == 1 and "RANK" in environment:
            time.sleep(_SECONDS_TO_SHUT_DOWN)
    finally:
        os._exit(status if isinstance(status, int) else 1)


def _run_main(first, *rest):
    sys.path.insert(0, str(Path.cwd() if first in ("-c", "-m") else Path(first).resolve().parent))
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")
