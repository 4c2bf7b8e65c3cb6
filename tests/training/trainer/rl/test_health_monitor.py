"""What PPO notices of itself: warnings, held-out answers and the best actor."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from runs import assert_identical, metrics, steps, weights
from troubles import start

from training.cli import main
from training.errors import UserError
from training.trainer.rl.health import AnswerStats, HealthMonitor, repetition

ROOT = Path(__file__).parents[4]
FAULTS = {
    "runaway-kl": {"kl": 40},
    "entropy-collapse": {"entropy": 0.5},
    "length-growth": {"length": 90},
    "repetition": {"repetition": 0.6},
    "constant-reward": {"constant": True},
    "clipped-rewards": {"clipped": True},
}


def healthy(generator):
    length, kl = int(generator.expovariate(1 / 30)) + 1, generator.gauss(5, 4)
    return AnswerStats(length, generator.random() < 0.8, kl, generator.random() ** 8, False, 2.5, False)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_repetition_has_its_worked_values():
    assert [repetition(each) for each in ([1, 2], [1, 2, 3, 4], [1, 2, 1, 2, 1, 2], [7] * 6)] == [0, 0, 0.5, 0.75]


@pytest.mark.parametrize("kind", [None, *FAULTS])
def test_each_fault_gives_its_own_warning_once_and_noise_gives_none(kind):
    generator, monitor, found = random.Random(0), HealthMonitor(pool=8, steps=300, target_kl=None), []
    for step in range(300):
        changes = FAULTS.get(kind, {}) if step >= 200 else {}
        found += monitor.see([healthy(generator)._replace(**changes) for _ in range(8)])
    assert found == ([kind] if kind else [])


def test_every_pointer_to_the_tuning_page_has_its_heading():
    headings = re.findall("^#+ (.*)", (ROOT / "docs/tuning.md").read_text(), re.MULTILINE)
    source = "".join(path.read_text() for path in (ROOT / "training").rglob("*.py"))
    topics = {*FAULTS, *re.findall(r"""see\(["']([a-z-]+)""", source)}
    topics |= {"length-bias", "reward-model-at-chance", "fooled-reward-model", "changed-reward", "mended-rows"}
    assert len(topics) == 14
    assert topics <= {heading.lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def with_reward(stage_settings):
    def settings(body):
        Path("rewards.py").write_text(f"def f(completion_ids):\n    return [{body} for ids in completion_ids]")
        return stage_settings("ppo") | {"critic_model_name_or_path": None, "reward_function": "rewards.py:f"}

    return settings


@pytest.mark.slow
def test_a_reward_that_pays_for_length_sets_off_the_warning_and_shows_in_the_audit(
    with_reward, stage_settings, caplog, capsys
):
    start(**stage_settings("sft") | {"learning_rate": 5e-3}, num_train_epochs=10, output_dir="sft")
    transformers.GenerationConfig().save_pretrained("sft")  # it now stops by itself, and needs no other stop tokens
    settings = with_reward("len(ids) / 10") | {"actor_model_name_or_path": "sft", "max_answer_seq_len": 32}
    start(**settings, max_steps=30, kl_coef=0.01, output_dir="run")
    (warning,) = [line for line in lines("run/warnings.jsonl") if line["kind"] == "length-growth"]
    assert warning["message"] in caplog.text
    assert warning["message"].endswith("See docs/tuning.md#length-growth.")
    assert "paying for length" in Path("run/report.html").read_text()
    capsys.readouterr()
    judge = ["--reward_function", "rewards.py:f", "--tokenizer_name_or_path", "run/actor"]
    assert main(["score", *settings["data_path"], *judge, "--audit", "--json"]) == 0
    audit = json.loads(capsys.readouterr().out)
    assert audit["length_correlation"] > 0.99
    assert {"length-bias", "fooled-reward-model"} <= {warning["kind"] for warning in audit["warnings"]}


@pytest.mark.slow
def test_a_constant_reward_is_noticed_once_also_across_a_resume(with_reward):
    settings = with_reward("1") | {"max_steps": 6, "length_penalty": 0.01}
    start(**settings, output_dir="unbroken")
    start(**settings, output_dir="run", troubles={"signalled": ("SIGTERM", "log", 5)}, may_stop=True)
    start(**settings, output_dir="run", resume=True)
    assert [(line["step"], line["kind"]) for line in lines("run/warnings.jsonl")] == [(2, "constant-reward")]
    assert_identical("run", "unbroken")


@pytest.mark.slow
def test_with_functions_alone_the_best_actor_is_kept_and_keeping_it_changes_nothing(stage_settings):
    Path("rewards.py").write_text(
        "seen = []\ndef f(completion_ids):\n"
        "    seen.extend([1] * (len(completion_ids) == 3))\n"  # an evaluation: the third of them is the best
        "    return [ids[0] / 400 + 9 * (len(completion_ids) == len(seen) == 3) for ids in completion_ids]"
    )
    settings = stage_settings("ppo") | {"reward_function": "rewards.py:f", "lr_scheduler_type": "constant"}
    settings |= {"eval_fraction": 0.3, "max_eval_rows": 3, "actor_lora_dim": 2, "generation_batches": 3}
    settings["critic_model_name_or_path"] = None
    summary = start(**settings, max_steps=4, eval_interval=1, output_dir="run")
    rewards = [line["eval_reward"] for line in metrics("run") if "eval_reward" in line]
    assert summary["best"] == {"step": 2, "eval_reward": max(rewards)}
    assert [line["step"] for line in lines("run/samples.jsonl")] == sorted([0, 1, 2, 3, 4] * 3)
    for name, count in (("actor_best", 2), ("actor", 4)):
        start(**settings, max_steps=count, eval_interval=0, output_dir=name)
        torch.testing.assert_close(weights(f"run/{name}"), weights(f"{name}/actor"), atol=0, rtol=0)
        assert not Path(name, "actor_best").exists()


def test_ppo_evaluates_at_intervals_unasked_and_accounts_for_its_time(stage_settings):
    summary = start(**stage_settings("ppo"), max_steps=5, max_eval_rows=2, eval_fraction=0.3, output_dir="run")
    assert [line["step"] for line in metrics("run") if "eval_reward" in line] == [0, 2, 4, 5]
    seconds = json.loads(Path("run/times.json").read_text())["seconds"]
    in_steps = sum(seconds[name] for name in ("ordering", "generating", "scoring", "training"))
    assert 0 < in_steps <= sum(line["seconds"] for line in steps("run")) <= summary["seconds"] <= sum(seconds.values())


@pytest.mark.parametrize("name", ["data.json", "samples.jsonl"])
def test_a_users_file_with_a_name_of_ours_is_never_replaced(name, stage_settings):
    Path("run").mkdir()
    Path("run", name).write_text('{"prompt": "mine"}')
    with pytest.raises(UserError, match=f"would replace or take in run/{name}"):
        start(**stage_settings("sft"), output_dir="run", overwrite=True)
    assert Path("run", name).read_text() == '{"prompt": "mine"}'


def test_bad_data_and_running_out_of_memory_point_to_the_tuning_page(model_folder, data_file, capsys, monkeypatch):
    assert main(["sft", "--data_path", "missing.jsonl"]) == 2
    assert capsys.readouterr().err.endswith("See docs/tuning.md#data-that-will-not-load.\n")
    monkeypatch.setattr("training.stages.supervised.optimizer_step", lambda *_: torch.empty(2**50))
    assert main(["sft", "--data_path", data_file, "--model_name_or_path", model_folder("gpt2")]) == 2
    assert capsys.readouterr().err.endswith("See docs/tuning.md#running-out-of-memory.\n")
