"""`d3rlhf grpo`: its names and defaults, and dynamic sampling."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest
import tiny
from runs import assert_equal_but_for_rounding, assert_identical, flags, launch, steps
from troubles import start

from training import GRPOConfig, PPOConfig
from training.cli import main
from training.errors import UserError
from training.models.loading import ModelSource
from training.trainer.rl.learner import PPOLearner
from training.trainer.rl.pool import MOST_POOLS
from training.trainer.rl.prompt_stream import LEAST_CHANCE, PromptStream

# Rows that are not `live` always give equal rewards.
REWARD = """
from pathlib import Path

def reward(completion_ids, live, row):
    with open("scored", "a") as file:
        print(*row, file=file)
    if Path("broken").exists() and len(Path("scored").read_text().splitlines()) >= 4:
        raise ValueError("down")
    return [sum(ids) % 97 / 97 * each for ids, each in zip(completion_ids, live)]

def relative(completion_ids, live, row):
    rewards = reward(completion_ids, live, row)
    return [each - max(rewards) for each in rewards]
"""


@pytest.fixture
def settings(model_folder, tmp_path):
    def with_live(is_live):
        rows = [
            {"prompt": f"{first} {second}", "row": 4 * at + place, "live": int(is_live(4 * at + place))}
            for at, first in enumerate(tiny.WORDS[:6])
            for place, second in enumerate(tiny.WORDS[6:10])
        ]
        Path("reward.py").write_text(REWARD)
        found = {"stage": "grpo", "model_name_or_path": model_folder("llama"), "reward_funcs": "reward.py:reward"}
        found |= {"data_path": tiny.write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0, "max_steps": 6}
        found |= {"num_generations": 3, "max_completion_length": 4, "learning_rate": 1e-3}
        return found | {"per_device_generation_batch_size": 4, "per_device_training_batch_size": 4}

    return with_live


def test_trls_names_stand_for_ours_in_python_in_yaml_and_as_flags(settings, capsys):
    ours = GRPOConfig(actor_model_name_or_path="a", kl_coef=0.04, samples_per_prompt=3, actor_lora_dim=2)
    assert asdict(GRPOConfig(model_name_or_path="a", beta=0.04, num_generations=3, lora_dim=2)) == asdict(ours)
    with pytest.raises(UserError, match="beta and kl_coef stand for the same"):
        GRPOConfig(beta=1, kl_coef=1)
    given = settings(bool) | {"max_steps": 1}
    del given["stage"]
    Path("mine.yaml").write_text("beta: 0.5\nnum_generations: 7\n")
    assert main(["grpo", "--config", "mine.yaml", *flags(**given)]) == 0
    (line,) = steps("output/grpo")
    assert (line["kl_coef"], line["answers"], line["kl"]) == (0.5, 12, pytest.approx(0, abs=1e-5))
    assert "d3rlhf chat --model_name_or_path output/grpo/actor" in capsys.readouterr().out
    assert main(["grpo", "--config", "output/grpo/config.yaml", "--resume"]) == 0
    assert "finished already" in capsys.readouterr().out
    assert main(["eval", "output", "--all_rows", *flags(data_path=given["data_path"], num_generations=2)]) == 0
    assert main(["export", "--output", "merged"]) == 0


def test_on_the_built_in_example_the_reward_is_the_reward_stages():
    assert (GRPOConfig().reward_model_name_or_path, GRPOConfig().reward_function) == ("output/reward", None)


def test_without_a_penalty_one_model_is_loaded_and_no_kl_is_claimed(settings, monkeypatch):
    loads, load = [], ModelSource.load_language_model
    monkeypatch.setattr(ModelSource, "load_language_model", lambda *a, **k: loads.append(1) or load(*a, **k))
    summary = start(**settings(bool) | {"max_steps": 1, "eval_fraction": 0.2}, output_dir="run")
    assert len(loads) == 1
    assert summary["stage"] == "grpo"
    assert not {"kl", "eval_kl"} & {*steps("run")[0], *summary["after"]}
    assert all(text in Path("run/report.html").read_text() for text in ("GRPO", "held-out reward", "(95%)"))


def test_a_setting_without_effect_is_refused():
    with pytest.raises(UserError, match="no reference model"):
        GRPOConfig(offload_reference_model=True)
    with pytest.raises(UserError, match="one of grpo, rloo"):
        GRPOConfig(advantage="gae")
    with pytest.raises(UserError, match="no effect with a critic"):
        PPOConfig(dynamic_sampling="replace")


def test_while_all_groups_differ_the_run_is_the_one_without_dynamic_sampling(settings):
    for mode in ("none", "skip"):
        start(**settings(lambda _: True), dynamic_sampling=mode, output_dir=mode)
    assert [line["prompts_sampled"] for line in steps("skip")] == [4] * 6
    assert [line["reward"] for line in steps("skip")] == [line["reward"] for line in steps("none")]


def test_equal_groups_are_replaced_and_their_prompts_mostly_skipped(settings, monkeypatch):
    pools, finish = [], PPOLearner._finish_step

    def recording(learner, step, groups, *rest):
        pools.append([len({float(episode.score) for episode in group}) > 1 for group in groups])
        return finish(learner, step, groups, *rest)

    monkeypatch.setattr(PPOLearner, "_finish_step", recording)
    dead_share = {}
    for mode in ("replace", "skip"):
        start(**settings(lambda row: row % 2) | {"max_steps": 40}, dynamic_sampling=mode, output_dir=mode)
        sampled = [int(row) for row in Path("scored").read_text().split()]
        Path("scored").unlink()
        assert sum(3 * line["prompts_sampled"] for line in steps(mode)) == len(sampled)
        later = sampled[len(sampled) // 2 :]
        dead_share[mode] = sum(row % 2 == 0 for row in later) / len(later)
    assert {len(pool) for pool in pools} == {4}
    assert sum(map(sum, pools)) > 0.97 * 4 * len(pools)
    assert dead_share["replace"] == pytest.approx(0.5, abs=0.05)
    assert 0 < dead_share["skip"] < 0.2
    # The logged reward is that of all that was sampled, and not of the pool.
    assert sum(line["reward"] for line in steps("replace")) / 40 == pytest.approx(0.25, abs=0.06)


def test_a_group_whose_answers_are_all_masked_is_replaced(settings):
    given = settings(lambda _: True) | {"max_steps": 1, "max_completion_length": 1}
    start(**given, mask_truncated_completions=True, output_dir="run")
    (line,) = steps("run")
    assert line["eos_rate"] < 0.1
    assert line["frac_reward_zero_std"] < 0.2
    assert line["prompts_sampled"] > 8


def test_a_reward_that_is_mended_inside_a_step_scores_all_its_rounds_anew(settings):
    given = settings(lambda row: row % 3 == 0) | {"num_iterations": 3, "max_steps": 1}
    start(**given, output_dir="run", troubles={"signalled": ["SIGTERM", "pause", 2]}, may_stop=True)
    assert not Path("run/metrics.jsonl").exists()
    Path("reward.py").write_text(REWARD.replace("* each", "* each * 2"))
    start(**given, output_dir="run", resume=True)
    start(**given, output_dir="whole")
    assert "changed-reward" in Path("run/warnings.jsonl").read_text()
    (ours,), (expected,) = steps("run"), steps("whole")
    assert expected["prompts_sampled"] > 4
    assert [ours[name] for name in ("reward", "reward_spread")] == pytest.approx(
        [expected[name] for name in ("reward", "reward_spread")]
    )


def test_a_reward_that_never_differs_ends_with_a_warning_at_a_bounded_cost(settings):
    start(**settings(lambda _: False), output_dir="run")
    assert all(line["prompts_sampled"] <= MOST_POOLS * 4 and line["answers"] == 12 for line in steps("run"))
    assert json.loads(Path("run/warnings.jsonl").read_text().splitlines()[0])["kind"] == "constant-reward"


def test_a_prompts_chance_halves_with_each_equal_group_and_comes_back_with_one_that_differs():
    stream = PromptStream(4, seed=0, skips=True)
    for row, streak in enumerate((0, 1, 300, 300)):
        for _ in range(streak):
            stream.record({row: True})
    stream.record({3: False})
    position, tried = 0, Counter()
    while position < 4 * 2000:
        rows, position, _ = stream.take(position, 1)
        tried.update(rows)
    assert [tried[row] / 2000 for row in range(4)] == pytest.approx([1, 0.5, LEAST_CHANCE, 1], abs=0.03)
    assert sorted(stream.take(0, 9, in_use={0}).rows) == [1, 2, 3]


@pytest.mark.parametrize(
    "changes", [{}, {"num_iterations": 2, "beta": 0.1, "dtype": "bf16", "reward_funcs": "reward.py:relative"}], ids=str
)
def test_it_resumes_exactly_after_a_signal_or_a_reward_that_fails_between_rounds(changes, settings):
    given = settings(lambda row: row % 3 == 0) | changes
    Path("broken").touch()
    with pytest.raises(UserError, match="--resume goes on"):
        start(**given, output_dir="failed")
    Path("broken").unlink()
    start(**given, output_dir="failed", resume=True)
    start(**given, output_dir="stopped", troubles={"signalled": ["SIGTERM", "pause", 9]}, may_stop=True)
    assert Path("stopped.stopped0").exists()
    start(**given, output_dir="stopped", resume=True)
    start(**given, output_dir="whole")
    assert sum(line["prompts_skipped"] for line in steps("whole")) > 0
    assert_identical("failed", "whole")
    assert_identical("stopped", "whole")


@pytest.mark.slow
def test_two_ranks_replace_and_skip_the_same_prompts(settings, tmp_path):
    given = settings(lambda row: row % 3 == 0) | {"learning_rate": 1e-4}
    halves = {"per_device_generation_batch_size": 2, "per_device_training_batch_size": 2, "zero_stage": 3}
    launch(tmp_path, {"runs": [given | halves | {"output_dir": "two"}]})
    start(**given, output_dir="one")
    assert_equal_but_for_rounding("two", "one")
