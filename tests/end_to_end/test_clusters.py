"""The launchers of clusters: a real mpirun and torchrun on loopback, and SLURM by its variables."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from runs import PROGRAM, ROOT, assert_equal_but_for_rounding, deepspeed, flags, run, started
from troubles import start

pytestmark = pytest.mark.slow

SAVED = "Stopped by SIGTERM, and saved run/checkpoints/step-000002."
CANCELLED = "trap '' TERM; sleep 1; kill -TERM 0; sleep 0.2"  # to all of the script's processes
# It takes the flags that DeepSpeed's runner gives it, and starts the tasks on this machine.
SRUN = """count=$2
shift 3
export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_NTASKS=$count SLURM_STEP_NUM_TASKS=$count SLURM_NODEID=0
export SLURM_STEP_NODELIST=node1 SLURM_STEP_TASKS_PER_NODE=$count
for ((task = 0; task < count; task++)); do
    SLURM_PROCID=$task SLURM_LOCALID=$task "$@" &
done
for ((task = 0; task < count; task++)); do
    wait -n || exit
done"""


@pytest.fixture
def on_two_ranks(stage_settings):
    """The flags of a run, which is held against one rank's afterwards."""
    given = stage_settings("sft") | {"max_steps": 3}
    start(**given, output_dir="alone")
    given |= {"data_path": given["data_path"][0], "output_dir": "run"}
    del given["stage"]

    def check(launcher, layout, **environment):
        out, _ = run([*launcher, str(ROOT / "launch/stage1.sh"), *flags(**given, **layout)], Path.cwd(), **environment)
        assert out.count("2 cpu ranks") == 1
        assert "  saved to run" in out  # job.sbatch looks for it
        assert_equal_but_for_rounding("run", "alone")

    return check


def programs(**scripts):
    """A PATH that has them."""
    Path("bin").mkdir()
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{script}\n")
        Path("bin", name).chmod(0o755)
    return os.pathsep.join([str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]])


def runner(name):
    Path("hostfile").write_text("localhost slots=2\n")
    ways = ["--hostfile", "hostfile", "--force_multi", "--no_ssh_check", "--master_addr", "127.0.0.1"]
    return ["deepspeed", *ways, "--launcher", name]


def test_deepspeeds_openmpi_runner_starts_a_real_mpirun_whose_ranks_form_one_world(on_two_ranks):
    if not shutil.which("ompi_info"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Open MPI: apt-get install openmpi-bin")
    own = "--launcher_args=--allow-run-as-root --oversubscribe --bind-to none --mca btl_tcp_if_include lo"
    # It needs no ssh for this machine, but would look for one.
    quiet = {"OMPI_MCA_plm_rsh_agent": "false", "PRTE_MCA_plm_ssh_agent": "false"}
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "PRTE_MCA_prte_if_include": "lo"}
    on_two_ranks([*runner("openmpi"), own], {"pipeline_parallel_size": 2}, **quiet, **loopback)


def test_deepspeeds_slurm_runner_forms_one_world(on_two_ranks):
    on_two_ranks(runner("slurm"), {"sequence_parallel_size": 2}, PATH=programs(srun=SRUN, sinfo=""))


def test_tensor_parallelism_runs_under_torchrun(on_two_ranks):
    torchrun = ["torchrun", "--nproc_per_node", "2", "--master_addr", "127.0.0.1", *deepspeed()[1:]]
    on_two_ranks(torchrun, {"tensor_parallel_size": 2})


def test_slurms_tasks_on_two_nodes_save_on_a_signal_and_go_on(stage_settings, tmp_path):
    start(**stage_settings("sft"), output_dir="alone")
    settings = stage_settings("sft", ranks=2) | {"zero_stage": 2, "output_dir": "run", "resume": True}
    stopped = settings | {"troubles": {"signalled": ["SIGTERM", "pause", 3]}, "may_stop": True}
    Path("job.json").write_text(json.dumps({"runs": [stopped, settings]}))
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    step |= {"SLURM_JOB_NODELIST": "127.0.0.[1-2]", "SLURM_TASKS_PER_NODE": "1(x2)"}
    with (
        started(["python", PROGRAM, "job.json"], tmp_path, True, SLURM_PROCID="0", SLURM_NODEID="0", **step) as first,
        started(["python", PROGRAM, "job.json"], tmp_path, True, SLURM_PROCID="1", SLURM_NODEID="1", **step) as second,
    ):
        errors = [process.communicate(timeout=300)[1] for process in (first, second)]
        assert (first.returncode, second.returncode) == (0, 0), errors
    assert Path("run.stopped0").read_text().startswith(SAVED)
    assert_equal_but_for_rounding("run", "alone")


@pytest.mark.parametrize(
    ("ending", "status", "is_requeued"),
    [
        pytest.param("exit 0", 0, False, id="finished"),
        pytest.param("exit 2", 2, False, id="a mistake"),
        pytest.param(f"echo '{SAVED}' >&2; exit 143", 143, True, id="the time limit"),
        pytest.param("echo '  saved to output/sft'; exit 143", 143, True, id="the time limit, between stages"),
        pytest.param("exit 143", 143, False, id="the time limit, before the first step"),
        pytest.param(f"{CANCELLED}; echo '{SAVED}'; exit 143", 143, False, id="cancelled"),
    ],
)
def test_the_batch_script_resumes_and_requeues_only_a_run_that_has_saved(ending, status, is_requeued, tmp_path):
    path = programs(srun=f'printf "%s\\n" "$@" > started; {ending}', scontrol='echo "$@" > asked')
    command = ["bash", str(ROOT / "launch/job.sbatch"), "sft", "--data_path", "my pairs.jsonl"]
    run(command, tmp_path, status, PATH=path, SLURM_JOB_ID="77")
    assert Path("started").read_text().splitlines()[1:] == ["d3rlhf", *command[2:], "--resume"]
    assert [each.read_text() for each in tmp_path.glob("asked")] == ["requeue 77\n"] * is_requeued
