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

from training.config.layouts import SIZES
from training.config.roles import EngineSettings
from training.engine.environment import rank_environment
from training.engine.op_builds import recover_killed_builds
from training.engine.ranks import Ranks, wait_at
from training.engine.rendezvous import meet
from training.errors import UserError, first_line
from training.launcher import place
from training.models.overriding import overriding

logger = logging.getLogger(__name__)

_SECONDS_BEFORE_COMPILE_NOTICE = 5
_SECONDS_FOR_GLOO_TO_LET_GO = 0.1
_PATIENCE_OF_TIMEOUT = 5 / 6  # the watchdog must come before a collective's own timeout, which names no rank
_COMPILE_NOTICE = (
    "  DeepSpeed is compiling an op, which takes about a minute the first time. "
    "(If it never ends, another program left its lock: delete $TORCH_EXTENSIONS_DIR or ~/.cache/torch_extensions.)"
)
_COMPILER_ADVICE = "Install one (Debian, Ubuntu: apt install g++), or point CXX at it."


def load_deepspeed() -> Any:
    """DeepSpeed itself, imported on first use: that takes seconds, and bad input should be refused before."""
    import deepspeed

    recover_killed_builds(deepspeed.ops.op_builder.builder.OpBuilder)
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


def without_bf16_optimizer() -> contextlib.AbstractContextManager[None]:
    """In bf16 DeepSpeed would take that for ZeRO-1 with fp32 sums, and for a pipeline. Its checkpoints differ."""
    library = load_deepspeed().runtime.engine
    choose = library.DeepSpeedEngine._do_optimizer_sanity_check

    def usual(engine: Any, optimizer: torch.optim.Optimizer) -> Any:
        if engine.zero_optimization():
            return library.ZERO_OPTIMIZATION
        return library.DDP_BFLOAT16 if engine.bfloat16_enabled() else choose(engine, optimizer)

    return overriding(library.DeepSpeedEngine, "_do_optimizer_sanity_check", usual)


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


def start_ranks(settings: EngineSettings | None = None) -> Ranks:
    """Join the launcher's other ranks, or stand alone as one. Later calls return the same group."""
    tensor_size, pipeline_size, sequence_size = sizes = [getattr(settings, name, 1) for name in SIZES]
    for name, parts in zip(SIZES, sizes, strict=True):
        if (size := meet().size) % parts:
            raise UserError(
                f"--{name} {parts} must divide the number of ranks, which is {size}. "
                "Start more or fewer, as with deepspeed --num_accelerators."
            )
    deepspeed = load_deepspeed()
    groups = deepspeed.utils.groups
    if groups._TENSOR_MODEL_PARALLEL_GROUP and (kept := groups.get_tensor_model_parallel_world_size()) != tensor_size:
        raise UserError(
            f"This process is bound to --tensor_parallel_size {kept}. Start a new process for size {tensor_size}."
        )
    if pipeline_size == 1 and isinstance(groups.mpu, deepspeed.runtime.pipe.topology.PipelineParallelGrid):
        groups.mpu = None  # an earlier stage's engine has left it, and all later ones would take it
    return replace(_start_group(), tensor_size=tensor_size, pipeline_size=pipeline_size, sequence_size=sequence_size)


def replica_group(ranks: Ranks, parts: Sequence[int] = ()) -> Any:
    """The process group of this rank's replica, or of some of its `parts`. All ranks first ask for it together."""
    firsts = range(0, ranks.size, ranks.parts)
    return _own_group(tuple(tuple(first + part for part in parts or range(ranks.parts)) for first in firsts))


@functools.cache
@rank_environment()
def _own_group(members: tuple[tuple[int, ...], ...]) -> Any:
    timeout = load_deepspeed().constants.default_pg_timeout
    return distributed.new_subgroups_by_enumeration(list(map(list, members)), timeout)[0]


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
    rank, size, store, watchdog = meet()
    timeout = deepspeed.constants.default_pg_timeout
    if watchdog:
        watchdog.patience = _PATIENCE_OF_TIMEOUT * timeout.total_seconds()
    wait_at(store, size)
    hook = sys.excepthook  # PyTorch would wrap it for good
    if not distributed.is_initialized():
        distributed.init_process_group(
            accelerator.communication_backend_name(),
            store=store,
            rank=rank,
            world_size=size,
            timeout=timeout,
        )
    sys.excepthook = hook
    _start_backend(deepspeed)
    ranks = Ranks(rank, size, torch.device("cpu" if on_cpu else accelerator.device_name(local_rank)), store)
    if on_cpu:
        _forget_shared_memory_file(ranks)
        if place().local_size != size:  # it would use the shared memory that it has not set up, and crash
            deepspeed.comm.comm.cdb.shm_vector_kernel_level = 0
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
    address = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    with contextlib.suppress(OSError):
        Path("/dev/shm/deepspeed_allreduce_buffer_{}_{}_{}_{}".format(os.getuid(), *address, ranks.rank)).unlink()
