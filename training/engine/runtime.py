"""Starts DeepSpeed: the accelerator, the process group and this rank's share of the cores."""

import contextlib
import functools
import io
import logging
import os
import shutil
import socket
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from subprocess import CalledProcessError
from typing import Any

import ninja
import torch
import torch.distributed as distributed

from data_utils.allocator import MMAP_MAX, TRIM_THRESHOLD, tune_allocator
from training.engine.ranks import Ranks
from training.errors import UserError, first_line

logger = logging.getLogger(__name__)

# Ranks build or open the caches before they meet, and one of them may be hours behind.
_RENDEZVOUS_TIMEOUT = timedelta(days=7)
_SECONDS_BEFORE_COMPILE_NOTICE = 5
_COMPILE_NOTICE = (
    "  DeepSpeed is compiling an op, which takes about a minute the first time. "
    "(If it never ends, a killed build left its lock: delete ~/.cache/torch_extensions.)"
)
_COMPILER_ADVICE = "Install one (Debian, Ubuntu: apt install g++), or point CXX at it."


@functools.cache
def load_deepspeed() -> Any:
    # Always our own ninja, activated environment or not: another version of it would compile the op anew.
    os.environ["PATH"] = os.pathsep.join(filter(None, [ninja.BIN_DIR, os.environ.get("PATH", os.defpath)]))
    quiet = not logger.isEnabledFor(logging.DEBUG)
    library_logger = logging.getLogger("DeepSpeed")
    library_logger.disabled = quiet  # the import itself logs, and sets the level
    import deepspeed

    library_logger.disabled = False
    library_logger.setLevel(logging.ERROR if quiet else logging.INFO)
    return deepspeed


@contextlib.contextmanager
def without_prints() -> Iterator[None]:
    """DeepSpeed prints past its logger while it starts."""
    with contextlib.redirect_stdout(sys.stdout if logger.isEnabledFor(logging.DEBUG) else io.StringIO()):
        yield


@functools.cache
def start_ranks() -> Ranks:
    """Join the launcher's other ranks, or stand alone as one. Later calls return the same group."""
    deepspeed = load_deepspeed()
    accelerator = deepspeed.get_accelerator()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    on_cpu = accelerator.device_name() == "cpu"
    if on_cpu:
        _check_compiler(deepspeed)
        _share_cores()
        _keep_freed_memory()
    else:
        accelerator.set_device(local_rank)
    if not distributed.is_initialized():
        rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        distributed.init_process_group(
            accelerator.communication_backend_name(),
            store=_meet(rank, size),
            rank=rank,
            world_size=size,
            timeout=deepspeed.constants.default_pg_timeout,
        )
    _start_backend(deepspeed)
    device = torch.device("cpu" if on_cpu else accelerator.device_name(local_rank))
    return Ranks(distributed.get_rank(), distributed.get_world_size(), device)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    native = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and not native:
        raise UserError("This GPU has no bf16. Use --dtype fp32.")
    return torch.bfloat16 if name == "bf16" or (name == "auto" and device.type == "cuda" and native) else torch.float32


def _start_backend(deepspeed: Any) -> None:
    notice = threading.Timer(_SECONDS_BEFORE_COMPILE_NOTICE, logger.info, [_COMPILE_NOTICE])
    notice.start()
    try:
        with without_prints():
            deepspeed.init_distributed()
    except (RuntimeError, ImportError, CalledProcessError) as error:
        if not (isinstance(error, CalledProcessError) or "deepspeed_shm_comm" in str(error)):
            raise
        logger.debug("The build failed", exc_info=True)
        raise UserError(
            f"DeepSpeed could not compile its shared-memory op ({first_line(error)[:120]}). "
            f"It needs a C++ compiler with OpenMP, and Python's headers. {_COMPILER_ADVICE} --verbose shows the log."
        ) from None
    finally:
        notice.cancel()


def _check_compiler(deepspeed: Any) -> None:
    prebuilt = deepspeed.git_version_info.installed_ops.get("deepspeed_shm_comm", False)
    compiler = os.environ.get("CXX", "c++")
    if sys.platform == "linux" and not prebuilt and shutil.which(compiler.split(" ")[0]) is None:
        raise UserError(
            f"DeepSpeed needs a C++ compiler to run on a CPU, and {compiler} was not found. {_COMPILER_ADVICE}"
        )


def _share_cores() -> None:
    local_ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))


def _keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel, so each step would fault all its pages in again."""
    tune_allocator({MMAP_MAX: 0, TRIM_THRESHOLD: -1})


def _meet(rank: int, size: int) -> distributed.Store:
    """The ranks' store, once all have arrived. A run on one machine listens on loopback only."""
    on_loopback = size == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    if on_loopback and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if size == 1:
        return distributed.HashStore()
    store: distributed.Store
    if on_loopback and "TORCHELASTIC_USE_AGENT_STORE" not in os.environ:
        port = int(os.environ["MASTER_PORT"])
        try:
            listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        except OSError as error:
            raise UserError(f"Port {port}: {error.strerror}. Give the launcher another --master_port.") from None
        store = distributed.TCPStore("127.0.0.1", port, size, rank == 0, _RENDEZVOUS_TIMEOUT, master_listen_fd=listener)
    else:
        store, _, _ = next(distributed.rendezvous("env://", rank, size, timeout=_RENDEZVOUS_TIMEOUT))
    store.set(f"d3rlhf/arrived/{rank}", "1")
    store.wait([f"d3rlhf/arrived/{other}" for other in range(size)], _RENDEZVOUS_TIMEOUT)
    return store
