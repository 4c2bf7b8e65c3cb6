"""The environment variables of a rank."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ninja

from training.launcher import LOOPBACK, has_own_gpu, master_address, master_port, place


@contextmanager
def rank_environment() -> Iterator[None]:
    """The variables that DeepSpeed, Gloo and NCCL read. The caller's own are put back afterwards."""
    here = place()
    defaults: dict[str, object] = {"LOCAL_RANK": 0 if has_own_gpu() else here.local_rank}
    if here.size > 1:
        defaults |= {"RANK": here.rank, "WORLD_SIZE": here.size, "LOCAL_SIZE": here.local_size}
        defaults |= {"MASTER_ADDR": master_address(), "MASTER_PORT": master_port()}
    if is_on_loopback() and sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    added = {name: str(value) for name, value in defaults.items() if name not in os.environ}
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
    return place().size == 1 or master_address() in (LOOPBACK, "localhost")
