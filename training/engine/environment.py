"""The environment variables of a rank."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ninja


@contextmanager
def rank_environment() -> Iterator[None]:
    """The variables that DeepSpeed, Gloo and NCCL read. The caller's own are put back afterwards."""
    defaults = {"LOCAL_RANK": "0"}
    if is_on_loopback() and sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    path = os.environ.get("PATH")
    # Always our own ninja, activated environment or not: another version of it would compile DeepSpeed's ops anew.
    os.environ.update(added, PATH=os.pathsep.join(filter(None, [ninja.BIN_DIR, path or os.defpath])))
    try:
        yield
    finally:
        for name in (*added, "PATH"):
            os.environ.pop(name, None)
        if path is not None:
            os.environ["PATH"] = path


def is_on_loopback() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")


def local_ranks() -> int:
    """How many ranks share this machine."""
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
