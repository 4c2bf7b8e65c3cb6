"""With no flag, a run's work outlasts a kill, a closed terminal and a full disk."""

import errno
import fcntl
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path
from unittest import mock

import pytest
import transformers
from forks import Fork
from runs import activated, assert_identical, deepspeed, flags, steps
from troubles import signalled, start

from training.cli import main
from training.errors import Interrupted, UserError


def checkpoints(folder="run"):
    return sorted(path.name for path in Path(folder).glob("checkpoints/step-*"))


def as_flags(settings):
    given = {name: value for name, value in settings.items() if name != "stage"}
    return [settings["stage"], *flags(**given | {"data_path": given["data_path"][0]})]


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def disk_of(size, folder="run"):
    """A disk that holds nothing but `folder`."""
    usage = shutil.disk_usage(".")
    return mock.patch("shutil.disk_usage", side_effect=lambda _: usage._replace(free=size - bytes_in(folder)))


@pytest.fixture
def sft(stage_settings):
    return stage_settings("sft") | {"output_dir": "run", "max_steps": 12}


@pytest.mark.slow
@pytest.mark.parametrize(("minutes", "save_steps"), [(2, None), (4, None), (9, None), (4, 100)])
def test_a_kill_loses_at_most_a_quarter_of_an_hour(minutes, save_steps, sft):
    start(**sft | {"output_dir": "unbroken"})
    sft |= {"save_steps": save_steps, "save_total_limit": 100}
    with pytest.raises(KeyboardInterrupt):
        start(**sft, troubles={"slow": (minutes,), "crash": ("log", 14)})
    saved = [0, *(int(name.removeprefix("step-")) for name in checkpoints()), 12]
    assert 5 < max(map(int.__sub__, saved[1:], saved)) * minutes <= 15
    start(**sft, resume=True)
    assert_identical("run", "unbroken")
    assert not Path("run/checkpoints").exists()


def test_the_clock_saves_inside_a_ppo_step(stage_settings):
    settings = stage_settings("ppo") | {"max_steps": 1}
    start(**settings, output_dir="unbroken")
    with pytest.raises(KeyboardInterrupt):
        start(**settings, output_dir="run", troubles={"slow": (4,), "crash": ("log", 2)})
    assert "-update-" in checkpoints()[-1]
    start(**settings, output_dir="run", resume=True)
    assert_identical("run", "unbroken")


def test_the_clocks_checkpoints_push_out_none_that_was_asked_for(sft):
    start(**sft, save_steps=5, troubles={"slow": (11,)})
    assert checkpoints() == ["step-000005", "step-000010"]


def test_the_checkpoints_of_save_steps_outlast_a_resume_without_the_flag(sft):
    with pytest.raises(Interrupted):
        start(**sft, save_steps=2, troubles={"signalled": ("SIGTERM", "pause", 4)})
    assert checkpoints() == ["step-000002", "step-000003"]
    start(**sft, resume=True)
    assert checkpoints() == ["step-000002"]


def test_a_mount_that_reports_no_size_is_not_taken_for_a_full_one(sft):
    with mock.patch("shutil.disk_usage", return_value=shutil.disk_usage(".")._make((0, 0, 0))):
        start(**sft)
    assert Path("run/summary.json").exists()


def test_a_checkpoint_by_the_clock_that_fails_does_not_end_the_run(sft, caplog):
    start(**sft | {"output_dir": "unbroken"})
    with mock.patch("torch.save", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        start(**sft, troubles={"slow": (11,)})
    assert caplog.text.count("Training goes on") == 1
    assert_identical("run", "unbroken")


def test_checkpoints_by_the_clock_leave_room_for_the_model(sft, caplog):
    start(**sft | {"output_dir": "unbroken"})
    with disk_of(bytes_in("unbroken") * 2), pytest.raises(KeyboardInterrupt):
        start(**sft, troubles={"slow": (11,), "crash": ("log", 14)})
    assert "no room for a checkpoint" in caplog.text
    assert not checkpoints()


def test_sighup_stops_a_run_as_sigterm_does_unless_it_is_ignored(sft):
    before = signal.signal(signal.SIGHUP, lambda *_: None)  # or a run that does not catch it would end the tests
    try:
        with signalled(None, "SIGHUP", "log", 3):
            assert main(as_flags(sft)) == 129
        assert checkpoints() == ["step-000002"]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with signalled(None, "SIGHUP", "log", 3):
            assert main([*as_flags(sft), "--resume"]) == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_free(lock):
    with Path(lock).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2], ids=["alone", "under the launcher"])
def test_a_run_whose_terminal_closes_saves_its_last_step(ranks, sft):
    arguments = as_flags(sft | {"max_steps": 100_000})
    window, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    if ranks:
        command = [*deepspeed(ranks), "--module", "training", *arguments]
        process = Fork(command, Path.cwd(), activated(), os.ttyname(terminal), os.ttyname(terminal))
    else:  # a new interpreter, whose status also tells whether it could shut down without its terminal
        command = [sys.executable, "-m", "training", *arguments]
        process = subprocess.Popen(command, env=activated(), preexec_fn=lambda: os.login_tty(terminal))
    try:
        os.read(window, 1)  # by now the process has opened the terminal
        os.close(terminal)
        while b"tokens/s" not in os.read(window, 2**16):  # the progress bar
            pass
        os.close(window)
        status = process.wait(timeout=300)
        wait_for(lambda: is_free("run/.lock"))  # the launcher dies at once, and its ranks go on to save
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert checkpoints() == [f"step-{len(steps('run')):06}"]
    assert status == (-signal.SIGHUP if ranks else 129)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("sft", {}),
        ("sft", {"save_steps": 1}),
        ("ppo", {"enable_ema": True, "eval_interval": 1}),
        ("train", {"save_steps": 1}),
    ],
    ids=str,
)
def test_a_disk_that_is_too_small_is_found_before_the_first_step(stage, changes, stage_settings):
    settings = stage_settings(stage) | changes | {"max_steps": 2}
    start(**settings, output_dir="measured")
    with disk_of(bytes_in("measured") * 3 // 4), pytest.raises(UserError, match=r"of disk space .* run has .* free"):
        start(**settings, output_dir="run")
    assert not list(Path("run").rglob("metrics.jsonl"))
    with disk_of(bytes_in("measured") * 2):
        start(**settings, output_dir="run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "changes", "failing"),
    [
        ("sft", {"lora_dim": 2}, "model"),
        ("reward", {}, "model"),
        ("ppo", {"eval_interval": 1}, "actor_best"),
        ("ppo", {"enable_ema": True, "dtype": "bf16"}, "actor_ema"),
        ("ppo", {"enable_ema": True, "actor_zero_stage": 3}, "actor_ema"),
    ],
    ids=str,
)
def test_a_save_that_fails_is_retried_without_training_again(stage, changes, failing, stage_settings):
    settings = stage_settings(stage) | changes | {"max_steps": 2}
    expected = start(**settings, output_dir="unbroken")
    save = transformers.PreTrainedModel.save_pretrained

    def failing_save(model, folder):
        save(model, folder)
        if failing in ("model", folder.name):
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch.object(transformers.PreTrainedModel, "save_pretrained", failing_save),
        pytest.raises(UserError, match="Saving to run failed"),
    ):
        start(**settings, output_dir="run")
    trained = steps("run")
    start(**settings, output_dir="run", resume=True)
    assert steps("run")[: len(trained)] == trained  # with their seconds
    assert_identical("run", "unbroken")
    assert json.loads(Path("run/summary.json").read_text()).get("score_offset") == expected.get("score_offset")
