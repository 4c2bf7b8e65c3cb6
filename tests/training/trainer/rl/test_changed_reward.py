"""A reward's scale, and a reward function that changes between a run and its --resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from release import command_of, contents, lines, unpack
from runs import assert_identical, launch, metrics, steps, weights
from troubles import start

from training.cli import main
from training.errors import UserError

# The fault is in a data file, so the function's code never changes.
REWARDS = """
import json, pathlib, random

def f(completion_ids):
    rule = json.loads(pathlib.Path("rule.json").read_text())
    return [eval(rule, globals(), {"points": sum(ids) % 101, "batch": completion_ids}) for ids in completion_ids]
"""


def rule(text):
    Path("rule.json").write_text(json.dumps(text))


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def ppo(stage_settings):
    Path("rewards.py").write_text(REWARDS)
    rule("points")
    own = {"reward_function": "rewards.py:f", "max_steps": 4, "eval_interval": 1, "eval_fraction": 0.2}
    return stage_settings("ppo") | own | {"critic_model_name_or_path": None}


def stop(settings, *moment):
    start(**settings, output_dir="run", troubles={"signalled": ("SIGTERM", *moment)}, may_stop=True)
    assert not Path("run/summary.json").exists()


@pytest.mark.slow
def test_by_default_no_reward_is_clipped_whatever_its_scale(ppo):
    ppo |= {"max_steps": 3, "eval_interval": 0}
    start(**ppo, output_dir="default")
    start(**ppo, output_dir="wide", cliprange_reward=1e9)
    assert_identical("default", "wide")
    start(**ppo, output_dir="narrow", cliprange_reward=5)
    assert steps("narrow")[0]["value_loss"] < 5**2 < steps("default")[0]["value_loss"]
    assert [line["kind"] for line in lines("narrow/warnings.jsonl")] == ["clipped-rewards"]


# An offset changes nothing that is learnt, so the mended run must end as one that never had it.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("pause", "checkpoint", "settings"),
    [
        (1, "step-000000", {}),
        (3, "step-000000-update-1", {}),
        (11, "step-000002", {"length_penalty": 0.5}),
        (13, "step-000002-update-1", {"cliprange_reward": 20}),
        (13, "step-000002-update-1", {"advantage": "rloo", "critic_learning_rate": None}),
    ],
)
def test_a_mended_function_has_its_baseline_first_evaluation_and_best_taken_anew(pause, checkpoint, settings, ppo):
    ppo |= settings
    expected = start(**ppo, output_dir="unbroken")
    rule("points + 1024")
    stop(ppo, "pause", pause)
    assert Path("run/checkpoints", checkpoint).exists()
    rule("points")
    summary = start(**ppo, output_dir="run", resume=True)
    for name in ("before", "after", "best"):
        assert summary[name] == pytest.approx(expected[name], abs=1e-4)
    assert read("run/actor_best/best.json") == read("unbroken/actor_best/best.json")
    assert steps("run")[-1] | {"seconds": 0} == pytest.approx(steps("unbroken")[-1] | {"seconds": 0}, abs=1e-3)
    for name in ("actor", "actor_best"):
        torch.testing.assert_close(weights(f"run/{name}"), weights(f"unbroken/{name}"), atol=1e-4, rtol=0)
    assert metrics("run")[0] == metrics("unbroken")[0]
    assert lines("run/samples.jsonl")[0] == lines("unbroken/samples.jsonl")[0]
    assert [line["kind"] for line in lines("run/warnings.jsonl")].count("changed-reward") == 1


@pytest.mark.slow
def test_a_best_actor_that_is_newer_than_the_checkpoint_is_scored_anew_and_a_second_resume_keeps_that(ppo):
    ppo |= {"save_steps": 2}
    expected = start(**ppo, output_dir="unbroken")
    rule("points + 1024")
    stop(ppo, "pause", 1)
    shutil.copytree("run/checkpoints", "older")
    stop(ppo | {"resume": True}, "pause", 15)
    shutil.rmtree("run/checkpoints")
    shutil.copytree("older", "run/checkpoints")
    rule("points")
    stop(ppo | {"resume": True}, "pause", 2)
    assert read("run/actor_best/best.json")["eval_reward"] <= 100
    summary = start(**ppo, output_dir="run", resume=True)
    assert (summary["before"], summary["best"]) == (expected["before"], expected["best"])
    assert [line["kind"] for line in lines("run/warnings.jsonl")] == ["changed-reward"]


@pytest.mark.slow
def test_two_ranks_share_the_scoring_of_the_kept_answers(ppo, tmp_path):
    ppo |= {"advantage": "rloo", "critic_learning_rate": None, "max_steps": 3}
    expected = start(**ppo, output_dir="unbroken")
    rule("points + 1024")
    stop(ppo, "pause", 8)
    assert Path("run/checkpoints/step-000001-update-1").exists()
    rule("points")
    launch(tmp_path, {"runs": [ppo | {"output_dir": "run", "resume": True}] * 2})  # the second finds it finished
    for name in ("before", "best"):
        assert read("run/summary.json")[name] == pytest.approx(expected[name], abs=1e-4)
    assert steps("run")[1]["reward"] == steps("unbroken")[1]["reward"]


def test_a_mend_that_is_constant_again_is_warned_of_again(ppo):
    ppo |= {"max_steps": 5, "eval_interval": 0, "eval_fraction": 0.1}
    rule("1")
    stop(ppo, "pause", 11)
    rule("2")
    start(**ppo, output_dir="run", resume=True)
    found = [(line["step"], line["kind"]) for line in lines("run/warnings.jsonl")]
    assert found == [(2, "constant-reward"), (2, "changed-reward"), (5, "constant-reward")]


@pytest.mark.slow
def test_a_function_that_compares_its_batch_resumes_exactly_also_after_a_failed_mend(ppo):
    rule("points / max(map(len, batch))")
    start(**ppo, output_dir="unbroken")
    stop(ppo, "pause", 13)
    rule("1 / 0")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        start(**ppo, output_dir="run", resume=True)
    rule("points / max(map(len, batch))")
    start(**ppo, output_dir="run", resume=True)
    assert_identical("run", "unbroken")


def test_a_finished_run_is_not_passed_off_as_another_rewards(ppo, stage_settings):
    ppo |= {"max_steps": 1, "critic_model_name_or_path": stage_settings("ppo")["critic_model_name_or_path"]}
    summary = start(**ppo, output_dir="run")
    before = contents("run")
    for cannot_be_told in ("points", "points + random.random()", "1 / 0"):
        rule(cannot_be_told)
        assert start(**ppo, output_dir="run", resume=True)["after"] == summary["after"]
    rule("-points")
    with pytest.raises(UserError, match="finished under another reward"):
        start(**ppo, output_dir="run", resume=True)
    assert contents("run") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "arguments"),
    [
        ("stopped/ppo_inside_a_step", "completions"),
        ("stopped/grpo", "completions"),
        ("stopped/grpo", "completions, completion_ids"),
        ("finished/function", "completions"),
    ],
)
def test_a_run_of_the_first_release_refuses_a_changed_function_and_takes_the_old_one(folder, arguments, capsys):
    unpack()
    command, code = [*command_of(folder), "--resume"], Path("rewards.py").read_text()
    code = code.replace("points(completions)", f"points({arguments})")
    Path("rewards.py").write_text(code.replace("% 101", "% 7"))
    assert main(command) == 2
    assert "Put the function back" in capsys.readouterr().err
    Path("rewards.py").write_text(code)
    assert main(command) == 0
