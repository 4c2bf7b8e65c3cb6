"""llama.cpp's server on a GGUF file, on loopback, for as long as a block lasts."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_SECONDS = 120


@contextmanager
def serving(path: str | Path, *flags: str) -> Iterator[Callable[..., Any]]:
    """Yields `ask(route, **request)`, which returns the server's JSON."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(route: str, **request: Any) -> Any:
        body = json.dumps(request).encode() if request else None
        with _DIRECT.open(f"http://127.0.0.1:{port}/{route}", body, timeout=600) as response:
            return json.load(response)

    def is_ready() -> bool:
        with suppress(OSError):
            return bool(ask("health"))
        return False

    command = ["llama-server", "--model", str(path), "--host", "127.0.0.1", "--port", str(port), "--jinja", "--offline"]
    command += ["--parallel", "1", "--threads", "1", "--no-warmup", "--fit", "off", *flags]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read()[-1500:]}")
                time.sleep(0.02)
            yield ask
        finally:
            server.kill()
            server.wait()
