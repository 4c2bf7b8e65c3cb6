"""Real processes that die: by SIGKILL at chosen moments, and one rank of two, on one node and on two."""

import json
import shutil
import signal
import time
from pathlib import Path

import forks
import pytest
import tiny
from runs import PROGRAM, assert_equal_but_for_rounding, assert_identical, deepspeed, flags, launch, started, steps
from troubles import start

pytestmark = pytest.mark.slow

# Before a save's first byte, before its rename, before the oldest is removed, in a step, and after the last step.
KILLS = [("log", 2), ("write", 3), ("publish", 2), ("prune", 1), ("log", 1), ("finish", 1)]
REWARDED = {"reward_function": ["size.py:size"], "generation_batches": 1, "eval_fraction": 0}


def in_a_process(settings):
    process = forks.context().Process(target=start, kwargs=settings)
    process.start()
    process.join(timeout=300)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("sft", {"data_order": "d3", "d3_window": 3}),
        ("reward", {"zero_stage": 2}),
        ("ppo", {"enable_ema": True, "target_kl": 0.01, "kl_horizon": 8}),
    ],
    ids=["sft with D3", "reward", "ppo"],
)
def test_a_run_killed_again_and_again_equals_an_unbroken_one(stage, changes, stage_settings, tmp_path):
    settings = stage_settings(stage) | changes | {"max_steps": 7}
    start(**settings, output_dir="unbroken")
    settings |= {"output_dir": str(tmp_path / "run"), "save_steps": 1, "resume": True}
    for moment, count in KILLS:
        assert in_a_process(settings | {"troubles": {"signalled": ("SIGKILL", moment, count)}}) == -signal.SIGKILL
    start(**settings)
    assert_identical("run", "unbroken")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000006", "step-000007"]


def test_when_a_rank_dies_the_other_exits_within_a_minute(stage_settings, tmp_path):
    settings = stage_settings("sft", ranks=2) | {"zero_stage": 3, "save_steps": 1, "output_dir": "run"}
    launch(tmp_path, {"runs": [settings | {"troubles": {"signalled": ["SIGKILL", "pause", 3]}}]}, status=247)
    assert time.time() - Path("run/checkpoints/step-000001").stat().st_mtime < 60


@pytest.mark.parametrize(
    ("stage", "changes", "trouble", "late"),
    [
        pytest.param("sft", {"pipeline_parallel_size": 2}, {"hanging": ["pause", 3]}, 1, id="busy"),
        pytest.param("sft", {"pipeline_parallel_size": 2}, {"signalled": ["SIGSTOP", "pause", 3]}, 1, id="frozen"),
        pytest.param("sft", {"save_steps": 1}, {"hanging": ["publish", 2]}, 0, id="saving"),
        pytest.param("ppo", REWARDED, {"hanging": ["sample", 3]}, 1, id="sampling for a reward function"),
    ],
)
def test_a_rank_that_hangs_is_named_and_ends_the_job(stage, changes, trouble, late, stage_settings, tmp_path):
    (tmp_path / "size.py").write_text("def size(completions, **_):\n    return [float(len(x)) for x in completions]\n")
    settings = stage_settings(stage) | changes | {"output_dir": "run", "troubles": trouble}
    (tmp_path / "job.json").write_text(json.dumps({"runs": [settings], "patience": 6}))
    ranks = {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "MASTER_PORT": deepspeed()[-1]}
    with (
        started(["python", PROGRAM, "job.json"], tmp_path, True, RANK="0", LOCAL_RANK="0", **ranks) as first,
        started(["python", PROGRAM, "job.json"], tmp_path, True, RANK="1", LOCAL_RANK="1", **ranks) as second,
    ):
        _, err = first.communicate(timeout=200)
        assert (first.returncode, f"Rank {late} hangs" in err) == (1, True), err[-3000:]
        if "hanging" in trouble:
            assert f"Rank {late} hangs" in second.communicate(timeout=60)[1]
    assert len(steps("run")) == 2


@pytest.fixture
def two_nodes(tmp_path):
    """Starts a launcher for each node, in a folder of its own, and waits for both."""
    (tmp_path / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    for node in (0, 1):
        (tmp_path / f"node{node}").mkdir()

    def run(*commands):
        launcher = [*deepspeed(), "--hostfile", str(tmp_path / "hostfile"), "--no_ssh", "--master_addr", "127.0.0.1"]
        with (
            started([*launcher, "--node_rank", "0", *commands[0]], tmp_path / "node0", forked=True) as first,
            started([*launcher, "--node_rank", "1", *commands[-1]], tmp_path / "node1", forked=True) as second,
        ):
            return [(*process.communicate(timeout=600), process.returncode) for process in (first, second)]

    return run


def test_two_nodes_train_with_shared_or_own_folders_and_one_leaves_when_the_other_dies(
    two_nodes, stage_settings, tmp_path
):
    start(**stage_settings("train"), output_dir="alone")
    spread = stage_settings("train", ranks=2) | {"zero_stage": 3}
    rows = [json.loads(line) for line in Path(spread["data_path"][0]).read_text().splitlines()]
    for node in (0, 1):
        tiny.write_rows(tmp_path / f"node{node}/stale.jsonl", rows[node:])
    sft = stage_settings("sft", ranks=2) | {"may_stop": True}
    shared = spread | {"data_output_path": str(tmp_path / "cache"), "output_dir": str(tmp_path / "shared")}
    runs = [
        spread | {"data_output_path": "cache", "output_dir": str(tmp_path / "own"), "troubles": {"slow": [4]}},
        stage_settings("sft", ranks=2) | {"output_dir": "local", "troubles": {"slow": [11]}},
        stage_settings("sft", ranks=2) | {"output_dir": "local", "overwrite": True},
        spread | {"output_dir": "local-train", "may_stop": True, "troubles": {"impatient": []}},
        shared | {"save_steps": 1, "may_stop": True, "troubles": {"signalled": ["SIGTERM", "pause", 20]}},
        shared | {"save_steps": 1, "resume": True},
        sft | {"output_dir": "stale", "data_path": ["stale.jsonl"]},
        sft | {"output_dir": "unshared", "save_steps": 1, "troubles": {"impatient": []}},
        stage_settings("sft") | {"output_dir": str(tmp_path / "staged"), "pipeline_parallel_size": 2},
        stage_settings("sft") | {"output_dir": str(tmp_path / "split"), "tensor_parallel_size": 2},
        sft | {"output_dir": "killed", "tensor_parallel_size": 2, "troubles": {"signalled": ["SIGKILL", "pause", 3]}},
    ]
    (tmp_path / "job.json").write_text(json.dumps({"runs": runs}))
    (_, err, status), _ = two_nodes([PROGRAM, str(tmp_path / "job.json")])

    assert (status, "Rank 1 has stopped" in err) == (1, True), err[-3000:]
    assert time.time() - Path("node0/killed/metrics.jsonl").stat().st_mtime < 60
    assert err.count("Checkpoints need an --output_dir that all nodes share. Training goes on") == 1
    assert_equal_but_for_rounding("own", "alone")
    for name in ("node0/local", "staged", "split"):
        assert_equal_but_for_rounding(name, "alone/sft")
    assert [len(list(Path(f"node{node}/cache").glob("[!.]*"))) for node in (0, 1)] == [4, 4]
    assert Path("shared.stopped1").exists()
    assert_identical("shared", "own")
    assert "Rank 1 has another run than rank 0: the content of --data_path" in Path("node0/stale.stopped0").read_text()
    for name in ("unshared", "local-train"):
        assert "an --output_dir that all nodes share" in Path(f"node0/{name}.stopped0").read_text()


def test_a_node_that_fails_before_training_does_not_leave_the_other_waiting(two_nodes, model_folder, data_file):
    shutil.copy(data_file, "node0/only-here.jsonl")
    given = flags(model_name_or_path=model_folder("gpt2"), data_path="only-here.jsonl")
    (_, first_err, first_status), (_, second_err, second_status) = two_nodes(["--module", "training", "sft", *given])
    assert (first_status, second_status) == (1, 2)
    assert "error: Rank 1 has stopped" in first_err
    assert "error: The data file only-here.jsonl does not exist" in second_err
    assert "Traceback" not in first_err + second_err
