"""Which rank this process is and where the ranks meet, whichever launcher has started it."""

import functools
import os
import re
import socket
import zlib
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import psutil

from training.errors import UserError

LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)  # below those that the kernel hands out
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers a batch script and salloc's shell from here
# The variables of a `Place`'s fields.
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the ranks on this machine


def place() -> Place:
    """The innermost launcher counts: `deepspeed` or `torchrun` may run under `mpirun`, and that in a SLURM job."""
    given = {field: int(value) for field, name in zip(Place._fields, _TORCH, strict=True) if (value := os.getenv(name))}
    if local_size := os.getenv("LOCAL_SIZE"):
        given["local_size"] = int(local_size)
    outer = _under_mpirun() or _under_srun() or Place()
    return (outer if given.get("size", outer.size) == outer.size else Place())._replace(**given)


def master_address() -> str:
    """Of rank 0's machine. All ranks call it, as they may have to ask each other."""
    here = place()
    if address := os.getenv("MASTER_ADDR"):
        return address
    if here.local_size == here.size:
        return LOOPBACK
    if _under_mpirun():
        return _by_mpi_broadcast()
    if nodes := _slurm("STEP_NODELIST", "JOB_NODELIST", "NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # of gpu[03-06,09],cpu1
    raise UserError(f"The {here.size} ranks do not know where to meet. Set MASTER_ADDR to the machine of rank 0.")


def master_port() -> int:
    """Unless it is given, it follows from the job, so that two jobs can share a machine."""
    # mpirun reaches other nodes through a step of SLURM's, which the ranks on its own node are not in.
    names = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid") if _under_mpirun() else ("SLURM_STEP_ID",)
    job = " ".join(os.getenv(name, "") for name in ("SLURM_JOB_ID", *names))
    return int(os.getenv("MASTER_PORT") or _PORTS[zlib.crc32(job.encode()) % len(_PORTS)])


def has_own_gpu() -> bool:
    """With `--gpus-per-task 1`, SLURM shows each rank one device, whose index is then 0."""
    visible = os.getenv("CUDA_VISIBLE_DEVICES", "")
    return bool(visible and "," not in visible and _under_srun() and not _under_mpirun())


def _under_mpirun() -> Place | None:
    found = (names for names in _MPI if all(name in os.environ for name in names))
    return next((Place(*(int(os.environ[name]) for name in names)) for names in found), None)


def _under_srun() -> Place | None:
    """A batch script has the job's count of tasks too, but is one process."""
    step = _slurm("STEP_ID", "STEPID")
    is_task = 0 <= int(step) < _FIRST_SPECIAL_STEP if step else os.getenv("ENVIRONMENT") != "BATCH"
    size = _slurm("STEP_NUM_TASKS", "NTASKS", "NPROCS")
    if not (is_task and size and _slurm("PROCID")) or _is_typed_in_sruns_shell():
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _slurm("STEP_TASKS_PER_NODE", "TASKS_PER_NODE"))  # of 8(x2),4
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    nodes = int(_slurm("STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES") or 1)
    local_size = by_node[int(_slurm("NODEID") or 0)] if by_node else -(-int(size) // nodes)
    return Place(int(_slurm("PROCID")), int(size), int(_slurm("LOCALID") or 0), local_size)


def _is_typed_in_sruns_shell() -> bool:
    """`srun -n 4 --pty bash` has four tasks, but one shell. Those of an `srun` typed in it have no terminal."""
    return bool(_slurm("PTY_PORT") and _slurm("TASK_PID") != str(os.getpid()) and psutil.Process().terminal())


def _slurm(*names: str) -> str:
    """The first that is set. A step's variables go before those of the job, which may be larger."""
    return next(filter(None, (os.getenv(f"SLURM_{name}") for name in names)), "")


@functools.cache
def _by_mpi_broadcast() -> str:
    """`mpirun` tells a rank nothing of the other machines."""
    if find_spec("mpi4py") is None:
        raise UserError(
            "Under mpirun on several machines, the ranks need to learn the name of rank 0's. "
            "Give mpirun -x MASTER_ADDR=NAME, or pip install mpi4py."
        )
    mpi = import_module("mpi4py.MPI")
    name = bytearray(socket.gethostname().encode().ljust(256))
    mpi.COMM_WORLD.Bcast(name)  # its lower-case twin would send a pickle
    mpi.Finalize()  # or a rank that fails would wait in it at exit
    return name.decode().strip()
