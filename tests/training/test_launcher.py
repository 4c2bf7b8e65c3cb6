"""A rank's place, from each launcher's variables as its manual gives them."""

import os

import psutil
import pytest

from training import launcher
from training.engine.environment import rank_environment
from training.errors import UserError
from training.launcher import Place, master_address, master_port, place


def prefixed(prefix, **values):
    return {prefix + name: str(value) for name, value in values.items()}


JOB = prefixed("SLURM_", JOB_ID=77, NTASKS=20, JOB_NODELIST="gpu[03-04,09]", TASKS_PER_NODE="8(x2),4", JOB_NUM_NODES=3)
BATCH = JOB | prefixed("SLURM_", PROCID=0, LOCALID=0, NODEID=0) | {"ENVIRONMENT": "BATCH"}
SRUN = BATCH | prefixed("SLURM_", STEP_ID=0, PROCID=17, LOCALID=1, NODEID=2)
SRUN |= prefixed("SLURM_STEP_", NUM_TASKS=20, NODELIST="gpu[03-04,09]", TASKS_PER_NODE="8(x2),4")
ONE_PER_NODE = SRUN | prefixed("SLURM_", PROCID=1, LOCALID=0, NODEID=1, STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE="1(x2)")
MPIRUN = prefixed("OMPI_COMM_WORLD_", RANK=5, SIZE=8, LOCAL_RANK=1, LOCAL_SIZE=4)
TORCHRUN = prefixed("", RANK=9, WORLD_SIZE=16, LOCAL_RANK=1, LOCAL_WORLD_SIZE=8)


@pytest.fixture
def under(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param({}, Place(), id="nothing"),
        pytest.param(SRUN, Place(17, 20, 1, 4), id="srun"),
        pytest.param(SRUN | {"WORLD_SIZE": "20"}, Place(17, 20, 1, 4), id="srun with an exported size"),
        pytest.param(ONE_PER_NODE, Place(1, 2, 0, 1), id="a step that is smaller than its job"),
        pytest.param(prefixed("SLURM_", PROCID=1, NTASKS=2, LOCALID=1), Place(1, 2, 1, 2), id="the fewest of SLURM's"),
        pytest.param(BATCH, Place(), id="a batch script"),
        pytest.param(SRUN | {"SLURM_STEP_ID": "4294967290"}, Place(), id="salloc's shell"),
        pytest.param(JOB, Place(), id="salloc on the login node"),
        pytest.param(MPIRUN, Place(5, 8, 1, 4), id="mpirun"),
        pytest.param(ONE_PER_NODE | MPIRUN, Place(5, 8, 1, 4), id="mpirun in a job"),
        pytest.param(
            prefixed("", PMI_RANK=3, PMI_SIZE=4, MPI_LOCALRANKID=1, MPI_LOCALNRANKS=2), Place(3, 4, 1, 2), id="mpich"
        ),
        pytest.param(ONE_PER_NODE | TORCHRUN, Place(9, 16, 1, 8), id="torchrun under srun"),
        pytest.param(SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, Place(), id="told to be alone"),
    ],
)
def test_the_place_is_that_which_the_innermost_launcher_gives(variables, expected, under):
    under(variables)
    assert place() == expected


@pytest.mark.parametrize(
    ("task", "terminal", "size"),
    [
        pytest.param(os.getppid, "/dev/pts/0", 1, id="typed in its shell"),
        pytest.param(os.getpid, "/dev/pts/0", 20, id="the task itself"),
        pytest.param(os.getppid, None, 20, id="a script that another srun has started from its shell"),
    ],
)
def test_under_srun_with_a_terminal_only_what_is_typed_runs_alone(task, terminal, size, under, monkeypatch):
    monkeypatch.setattr(psutil.Process, "terminal", lambda process: terminal)
    under(SRUN | prefixed("SLURM_", PROCID=0, PTY_PORT=40001, TASK_PID=task()))
    assert place().size == size


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[03-04,09]", "gpu03"),
        ("a1,b[1-2]", "a1"),
        ("rack[2-3]-n[007,9],x", "rack2-n007"),
        ("n-1.lab,n-2.lab", "n-1.lab"),
    ],
)
def test_slurms_ranks_meet_at_the_first_node(nodes, first, under):
    under(SRUN | {"SLURM_STEP_NODELIST": nodes})
    assert master_address() == first


def test_ranks_on_one_machine_meet_on_loopback_unless_told_otherwise(under):
    one_node = MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
    under(one_node)
    assert master_address() == "127.0.0.1"
    under(one_node | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"})
    assert (master_address(), master_port()) == ("head", 1234)


def test_a_jobs_ranks_agree_on_a_port_that_is_not_the_next_jobs(under):
    ports = []
    for changes in ({}, {"SLURM_PROCID": "3", "SLURM_NODEID": "0"}, {"SLURM_JOB_ID": "78"}, {"SLURM_STEP_ID": "1"}):
        under(SRUN | changes)
        ports.append(master_port())
    assert ports[0] == ports[1]
    assert len(set(ports)) == 3


def test_mpiruns_ranks_agree_on_a_port_in_slurms_step_and_outside_it(under):
    ports = []
    for job, namespace in ((BATCH, "7"), (SRUN, "7"), (BATCH, "8")):
        under(job | MPIRUN | {"PMIX_NAMESPACE": namespace})
        ports.append(master_port())
    assert ports[0] == ports[1] != ports[2]


def test_mpirun_on_several_machines_says_how_they_can_meet(under, monkeypatch):
    monkeypatch.setattr(launcher, "find_spec", lambda name: None)
    under(MPIRUN)
    with pytest.raises(UserError, match="-x MASTER_ADDR=NAME, or pip install mpi4py"):
        master_address()


@pytest.mark.parametrize(("visible", "index"), [("0,1,2,3", "1"), ("2", "0")])
def test_the_libraries_get_their_variables_and_the_caller_keeps_its_own(visible, index, under):
    under(given := SRUN | {"CUDA_VISIBLE_DEVICES": visible})
    with rank_environment():
        expected = prefixed("", RANK=17, WORLD_SIZE=20, LOCAL_RANK=index, LOCAL_SIZE=4, MASTER_ADDR="gpu03")
        assert os.environ.items() >= expected.items()
    assert os.environ == given
