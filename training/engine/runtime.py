"""Starts DeepSpeed: the accelerator, the process group and the engines."""

import atexit
import contextlib
import functools
import io
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from training.engine.environment import rank_environment
from training.engine.ranks import Ranks, wait_at
from training.engine.rendezvous import meet
from training.errors import UserError, first_line
from training.models.overriding import overriding

logger = logging.getLogger(__name__)

_SECONDS_BEFORE_COMPILE_NOTICE = 5
_SECONDS_FOR_GLOO_TO_LET_GO = 0.1
_COMPILE_NOTICE = (
    "  DeepSpeed is compiling an op, which takes about a minute the first time. "
    "(If it never ends, a killed build left its lock: delete $TORCH_EXTENSIONS_DIR or ~/.cache/torch_extensions.)"
)
_COMPILER_ADVICE = "Install one (Debian, Ubuntu: apt install g++), or point CXX at it."


def load_deepspeed() -> Any:
    """DeepSpeed itself, imported on first use: that takes seconds, and bad input should be refused before."""
    import deepspeed

    return deepspeed


def initialize(model: torch.nn.Module, config: dict[str, Any], optimizer: torch.optim.Optimizer | None = None) -> Any:
    """A DeepSpeed engine around `model`."""
    with rank_environment(), without_prints():
        return load_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


@contextlib.contextmanager
def without_prints() -> Iterator[None]:
    """DeepSpeed prints past its logger while it starts."""
    with contextlib.redirect_stdout(sys.stdout if logger.isEnabledFor(logging.DEBUG) else io.StringIO()):
        yield


def with_zero_optimizer(stage: int) -> contextlib.AbstractContextManager[None]:
    """For ZeRO-1 with fp32 sums of bf16 gradients DeepSpeed would take another, whose checkpoints differ."""
    library = load_deepspeed().runtime.engine
    if stage != 1:
        return contextlib.nullcontext()
    return overriding(library.DeepSpeedEngine, "_do_optimizer_sanity_check", lambda *_: library.ZERO_OPTIMIZATION)


def rollout_library() -> Any:
    """DeepSpeed's module with `HybridEngineRollout`."""
    from deepspeed.runtime.rollout import hybrid_engine_rollout

    return hybrid_engine_rollout


@contextlib.contextmanager
def seeded(seed: Sequence[int], ranks: Ranks) -> Iterator[None]:
    """PyTorch's global generators, which dropout and `generate` draw from, follow from `seed` and are put back."""
    on_cpu = ranks.device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [ranks.device], device_type=ranks.device.type):
        number = int(np.random.SeedSequence(seed).generate_state(1)[0])
        (torch.default_generator if on_cpu else torch.get_device_module(ranks.device)).manual_seed(number)
        yield


def start_ranks(tensor_size: int = 1) -> Ranks:
    """Join the launcher's other ranks, or stand alone as one. Later calls return the same group."""
    if (size := meet().size) % tensor_size:
        raise UserError(
            f"--tensor_parallel_size {tensor_size} must divide the number of ranks, which is {size}. "
            "The launcher's --num_accelerators sets that."
        )
    groups = load_deepspeed().utils.groups
    if groups._TENSOR_MODEL_PARALLEL_GROUP and (kept := groups.get_tensor_model_parallel_world_size()) != tensor_size:
        raise UserError(
            f"This process is bound to --tensor_parallel_size {kept}. Start a new process for size {tensor_size}."
        )
    return replace(_start_group(), tensor_size=tensor_size)


@functools.cache
@rank_environment()
def _start_group() -> Ranks:
    deepspeed = load_deepspeed()
    accelerator = deepspeed.get_accelerator()
    local_rank = int(os.environ["LOCAL_RANK"])
    on_cpu = accelerator.device_name() == "cpu"
    if on_cpu:
        _check_compiler(deepspeed)
    else:
        accelerator.set_device(local_rank)
    rank, size, store, _ = meet()
    wait_at(store, size)
    hook = sys.excepthook  # PyTorch would wrap it for good
    if not distributed.is_initialized():
        distributed.init_process_group(
            accelerator.communication_backend_name(),
            store=store,
            rank=rank,
            world_size=size,
            timeout=deepspeed.constants.default_pg_timeout,
        )
    sys.excepthook = hook
    _start_backend(deepspeed)
    ranks = Ranks(rank, size, torch.device("cpu" if on_cpu else accelerator.device_name(local_rank)), store)
    if on_cpu:
        _forget_shared_memory_file(ranks)
        # Gloo's threads need the GIL to drop the last collective's tensors. If they get it only once Python is
        # shutting down, they abort the process. Destroying the group does not end them while DeepSpeed refers to it.
        atexit.register(time.sleep, _SECONDS_FOR_GLOO_TO_LET_GO)
    return ranks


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


def _forget_shared_memory_file(ranks: Ranks) -> None:
    """DeepSpeed leaves 66 MB a rank in /dev/shm for good. Once all ranks have mapped it, it needs no name."""
    ranks.max(0)
    place = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    with contextlib.suppress(OSError):
        Path("/dev/shm/deepspeed_allreduce_buffer_{}_{}_{}_{}".format(os.getuid(), *place, ranks.rank)).unlink()
