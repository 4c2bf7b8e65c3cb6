"""Whole runs with an environment."""

import json
from pathlib import Path

import pytest
import transformers
from runs import assert_equal_but_for_rounding, assert_identical, launch, metrics, records, steps
from tool_use import COUNTER, counting_settings, save_caller
from troubles import start
from vllm_stand_in import serving

from training.cli import main
from training.engine import kernels
from training.errors import ChangedRunError, Interrupted, UserError
from training.objectives.policy import PolicyObjective

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def settings(caller):
    return counting_settings(caller)


def stop(settings, at):
    with pytest.raises(Interrupted):
        start(**settings, troubles={"signalled": ("SIGTERM", "pause", at)})


def test_only_sampled_ids_are_trained_and_the_report_shows_the_episodes(settings, monkeypatch):
    trained, sums = [], PolicyObjective.sums
    monkeypatch.setattr(PolicyObjective, "sums", lambda *given: trained.extend(given[2]) or sums(*given))
    start(**settings, output_dir="run")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/actor")
    episodes = [episode for group in trained for episode in group]
    assert any(not episode.action_mask.all() for episode in episodes)
    for episode in episodes:
        masked = tokenizer.decode(episode.answer[~episode.action_mask])
        assert masked.count("<tool_response>") == episode.parts[0]
        assert "<tool_call>" not in masked
        assert "<tool_response>" not in tokenizer.decode(episode.actions)
        assert '"name": "add"' in tokenizer.decode(episode.prompt)
    assert all(line["tools/call_frequency"] > 0 for line in steps("run"))
    assert {"eval_reward/Counter", "eval_tools/failure_frequency"} <= metrics("run")[0].keys()
    page = Path("run/report.html").read_text()
    result = next(turn["text"] for line in records("run") for turn in line.get("turns", ()) if "</b>" in turn["text"])
    assert result.replace("<", "&lt;").replace(">", "&gt;") in page
    assert "Tool calls per episode" in page
    assert set(tokenizer.chat_template) == {"default", "tool_use"}


@pytest.mark.parametrize("kind", ["bf16", "critic", "hybrid"])
def test_a_resumed_run_equals_an_unbroken_one(kind, settings, caller, caplog):
    settings |= {
        "bf16": {"dtype": "bf16", "top_p": 0.9, "kl_coef": 0.1},
        "critic": {"stage": "ppo", "critic_model_name_or_path": str(caller / "reward"), "actor_lora_dim": 2},
        "hybrid": {
            "enable_hybrid_engine": True,
            "actor_zero_stage": 3,
            "reward_function": None,
            "dynamic_sampling": "none",
        },
    }[kind]
    start(**settings, output_dir="unbroken")
    assert any(line["tools/call_frequency"] for line in steps("unbroken"))
    settings |= {"output_dir": "run", "resume": True}
    stop(settings, 3)
    assert "update" in next(Path("run/checkpoints").iterdir()).name
    start(**settings, tool_timeout=99)
    assert_identical("run", "unbroken")
    assert "other values" not in caplog.text


def test_a_server_plays_episodes_ahead_and_a_resumed_run_plays_them_again(settings):
    settings |= {"async_rollouts": True, "dynamic_sampling": "none", "max_answer_seq_len": 100, "eval_fraction": 0}
    with serving(settings["actor_model_name_or_path"]) as server:
        server.max_model_len = 1024
        settings["vllm_server"] = server.url
        start(**settings, output_dir="unbroken")
        settings |= {"output_dir": "run", "resume": True}
        stop(settings, 3)
        asked = len(server.sampled)
        start(**settings)
    assert len(server.sampled) == asked
    assert all(line["tools/call_frequency"] for line in steps("run"))
    assert steps("run")[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert_identical("run", "unbroken")


def test_the_hybrid_engines_kernels_are_passed_over(settings, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "kernels_exist", lambda: True)
    with caplog.at_level("INFO", "training"):
        start(**settings | {"max_steps": 1, "eval_fraction": 0}, enable_hybrid_engine=True, output_dir="run")
    assert "not injected kernels: their room is fixed" in caplog.text


def test_two_ranks_play_the_episodes_of_one(settings, tmp_path):
    start(**settings, output_dir="one")
    halves = {"per_device_generation_batch_size": 1, "per_device_training_batch_size": 1, "actor_zero_stage": 3}
    launch(tmp_path, {"runs": [settings | halves | {"output_dir": "two"}]})
    for folder in ("one", "two"):
        turns = [line.pop("turns") for line in records(folder) if "turns" in line]
        Path(folder, "samples.jsonl").write_text(json.dumps({"step": 0, "turns": str(turns)}) + "\n")
    assert_equal_but_for_rounding("two", "one")


def test_an_environment_can_be_mended_but_its_tools_must_stay(settings, caplog):
    settings |= {"output_dir": "run", "resume": True}
    stop(settings, 3)
    before = metrics("run")[0]["eval_reward/Counter"]
    Path("counter.py").write_text(COUNTER.replace("n: int", "n: float"))
    with pytest.raises(ChangedRunError, match="--environment"):
        start(**settings)
    Path("counter.py").write_text(COUNTER.replace("/ 10", "/ 5"))
    assert start(**settings)["before"]["eval_reward/Counter"] == pytest.approx(2 * before)
    assert "other values" in caplog.text


def test_a_failing_reset_leaves_a_checkpoint_and_a_missing_reward_is_refused(settings):
    Path("counter.py").write_text(COUNTER.replace("goal + ", "goal / 0 + "))
    with pytest.raises(UserError, match=r"Counter raised ZeroDivisionError.*Count to goal.*--resume"):
        start(**settings, output_dir="run")
    Path("counter.py").write_text(COUNTER.replace("get_reward", "_score"))
    with pytest.raises(UserError, match="There is no reward"):
        start(**settings | {"reward_function": None}, output_dir="other")


def test_eval_runs_episodes_alone_and_finds_those_of_a_run(settings, capsys, monkeypatch):
    def evaluate(*arguments):
        assert main(["eval", *arguments, "--samples_per_prompt", "2", "--output", "eval.json", "--overwrite"]) == 0
        return json.loads(Path("eval.json").read_text())

    monkeypatch.setattr("training.evaluation.evaluate._EPISODES_AT_A_TIME", 1)
    given = ["--data_path", "rows.jsonl", "--environment", "counter.py:Counter", "--max_answer_seq_len", "160"]
    found = evaluate(settings["actor_model_name_or_path"], *given, "--max_eval_rows", "10")
    episodes = [each["model"] for each in found["answers"]]
    assert (found["prompts"], len(episodes), found["judge"]["weights"]) == (10, 20, {"Counter": 1})
    assert found["model"]["tools/call_frequency"] == sum(each["tool_calls"] for each in episodes) / 20 > 0
    assert any(turn["role"] == "tool" for each in episodes for turn in each["turns"])
    assert "tool calls per answer" in capsys.readouterr().out
    start(**settings | {"max_steps": 1, "actor_learning_rate": 0, "max_tool_calling_iterations": 2}, output_dir="run")
    found = evaluate("run")
    assert (found["prompts"], found["ties"], list(found["judge"]["weights"])) == (8, 8, ["counted", "Counter"])
    assert found["settings"]["max_tool_calling_iterations"] == 2
    monkeypatch.setenv("XDG_CACHE_HOME", "another-user")
    assert main(["eval", "run"]) == 2
    assert "not run unasked" in capsys.readouterr().err
