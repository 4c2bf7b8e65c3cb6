"""The trackers, with the real libraries and no network."""

import json
import math
import shutil
import struct
import sys
from pathlib import Path

import pytest
from runs import steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from troubles import start

from training import SFTConfig
from training.errors import UserError
from training.reporting.trackers import open_trackers


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    Path("run").mkdir()
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()  # its service keeps the environment that it was started with


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    """It opens at once, and is the stricter about names."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return tmp_path / "mlruns"


def log(lines, first_step=0, **enabled):
    with open_trackers(SFTConfig(output_dir="run", **enabled), "sft", first_step) as trackers:
        for line in lines:
            for tracker in trackers:
                tracker(line)


def mlflow_runs(experiment="d3-rlhf"):
    from mlflow import MlflowClient

    client = MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 kB, in which each piece has a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) < 7:
            at += room
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_a_resumed_run_goes_on_in_the_same_runs_of_both_trackers(stage_settings):
    settings = stage_settings("sft") | {"output_dir": "run", "save_steps": 2}
    settings |= {"enable_wandb": True, "enable_mlflow": True}
    with pytest.raises(KeyboardInterrupt):
        start(**settings, troubles={"crash": ("log", 5)})
    assert [run.info.status for run in mlflow_runs()[1]] == ["KILLED"]
    start(**settings, resume=True)
    expected = {(line["step"], line["loss"]) for line in steps("run")}

    client, [run] = mlflow_runs()
    assert (run.info.status, run.info.run_name, run.data.params["learning_rate"]) == ("FINISHED", "run-sft", "0.001")
    assert {(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")} == expected

    records = [record for path in Path("run/wandb").glob("offline-*/*.wandb") for record in wandb_records(path)]
    started = [record.run for record in records if record.HasField("run")]
    assert len(started) >= 2
    assert {(each.run_id, each.project) for each in started} == {(Path("run/wandb_run_id").read_text(), "d3-rlhf")}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item} for each in records
    ]
    assert {(row["step"], row["train/loss"]) for row in rows if "train/loss" in row} == expected


def test_weights_and_biases_leaves_the_hook_that_prints_tracebacks():
    hook = sys.excepthook
    log([{"step": 1, "loss": 1.0}], enable_wandb=True)
    assert sys.excepthook is hook


def test_a_new_start_and_a_lost_run_each_get_a_run_of_their_own(file_store, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    for _ in range(2):
        log([{"step": 1, "loss": 1.0}], enable_mlflow=True)
    assert len(mlflow_runs("mine")[1]) == 2
    shutil.rmtree(next(file_store.glob(f"*/{Path('run/mlflow_run_id').read_text()}")))
    log([{"step": 2, "loss": 1.0}], first_step=2, enable_mlflow=True)
    assert len(mlflow_runs("mine")[1]) == 2
    assert "starts a new one" in caplog.text


def test_any_name_of_a_reward_is_logged_and_no_figure_that_is_not_finite(file_store):
    line = {"step": 1, "reward": 1.0, "reward/../my.py:eval_f": 2.0, "eval_reward/my_eval_f": 3.0, "kl": math.nan}
    log([line], enable_mlflow=True, enable_tensorboard=True)
    [run] = mlflow_runs()[1]
    assert run.data.metrics == {"train/reward": 1, "train/reward.___my_py_eval_f": 2, "eval/reward.my_eval_f": 3}
    tags = EventAccumulator("run/tensorboard").Reload().Tags()["scalars"]
    assert tags == ["train/reward", "train/reward/../my.py:eval_f", "eval/reward/my_eval_f"]


def test_a_tracker_that_fails_warns_once_and_the_others_go_on(file_store, caplog):
    def lines():
        for step in range(1, 5):
            if step == 2:
                shutil.rmtree(file_store)
            yield {"step": step, "loss": 1.0}

    log(lines(), enable_mlflow=True, enable_tensorboard=True)
    [warning] = [record.getMessage() for record in caplog.records if record.name.startswith("training")]
    assert warning.startswith("MLflow failed at step 2")
    assert len(EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")) == 4


@pytest.mark.parametrize(
    ("flag", "variable", "message"),
    [
        ("enable_mlflow", "MLFLOW_EXPERIMENT_ID", "MLflow could not"),
        ("enable_wandb", "WANDB_PROJECT", "Biases could not"),
    ],
)
def test_a_tracker_that_cannot_start_says_so(file_store, monkeypatch, flag, variable, message):
    monkeypatch.setenv(variable, "no/such")
    with pytest.raises(UserError, match=message):
        log([], **{flag: True})


@pytest.mark.parametrize("module", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_library_is_refused_only_if_it_is_asked_for(module, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        SFTConfig()
        with pytest.raises(UserError, match=f"--enable_{module} needs .*: pip install {module}"):
            SFTConfig(**{f"enable_{module}": True})
