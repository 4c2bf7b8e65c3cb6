"""GRPO and RLOO: several answers to a prompt, and no critic."""

from pathlib import Path

import pytest
import tiny
import torch
from runs import assert_equal_but_for_rounding, assert_identical, steps
from troubles import start

from training import PPOConfig
from training.errors import UserError
from training.models.wrappers import WrappedModel
from training.rollout import decoder
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

LETTERS = (
    "def letters(completions):\n    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in completions]"
)


@pytest.fixture
def grouped(stage_settings):
    settings = stage_settings("ppo") | {"advantage": "grpo", "samples_per_prompt": 3}
    del settings["critic_learning_rate"]
    return settings


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass."""
    counts, run = [], WrappedModel.run_packed
    monkeypatch.setattr(
        WrappedModel, "run_packed", lambda self, ids, *rest: counts.append(len(ids)) or run(self, ids, *rest)
    )
    return counts


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 12])
def test_the_decoder_computes_a_shared_prompt_once_and_gives_the_same_answers(slots, model_folder, computed):
    model, sampling = tiny.load_language_model(model_folder("llama")), Sampling(9, range(0, 380, 5))
    prompts = [tiny.random_ids(length, length) for length in (20, 7, 31, 12)]
    requests = [Request(prompt, (row, each)) for row, prompt in enumerate(prompts) for each in range(3)]
    alone = [Decoder(model).generate([request], sampling, 1)[0] for request in requests]
    computed.clear()
    torch.testing.assert_close(Decoder(model).generate(requests, sampling, slots), alone, atol=1e-4, rtol=0)
    assert sum(computed) == 70 + sum(len(tokens) - 1 for tokens, *_ in alone)


def test_a_group_takes_slots_one_by_one_as_they_come_free(model_folder, monkeypatch):
    model, filled, one_pass = tiny.load_language_model(model_folder("llama")), [], decoder._one_pass
    monkeypatch.setattr(decoder, "_one_pass", lambda *given: one_pass(*given) or filled.append(min(len(given[2]), 6)))
    prompts = [tiny.random_ids(5, row) for row in range(5)]
    requests = [Request(prompt, (row, each)) for row, prompt in enumerate(prompts) for each in range(4)]
    completions = Decoder(model).generate(requests, Sampling(20, range(0, 380, 8)), 6)
    assert len({len(tokens) for tokens, *_ in completions}) > 5
    assert filled[0] == 6
    assert filled == sorted(filled, reverse=True)


def test_every_pass_of_a_step_has_the_prompt_once(grouped, computed, tmp_path):
    data = {"data_path": tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "cloud " * 80}]), "data_split": "0,0,1"}
    start(**grouped | data | {"max_prompt_seq_len": 90, "max_answer_seq_len": 3, "ppo_epochs": 1}, output_dir="run")
    (line,) = steps("run")
    assert line["answers"] == 3
    assert 80 < line["tokens"] <= 99
    # The last are those of the reference, the reward model and the update.
    assert all(80 < count <= line["tokens"] + 3 for count in computed[-3:])
    assert (line["kl"], line["ratio"]) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("advantage", ["grpo", "rloo"])
def test_it_learns_from_a_function_with_no_critic(advantage, grouped):
    Path("rewards.py").write_text(LETTERS)
    grouped |= {"advantage": advantage, "critic_model_name_or_path": None, "reward_function": "rewards.py:letters"}
    summary = start(
        **grouped | {"actor_learning_rate": 5e-3, "kl_coef": 0.001, "lr_scheduler_type": "constant"},
        max_steps=40,
        output_dir="run",
    )
    lines = steps("run")
    assert sum(line["reward"] for line in lines[-6:]) / 6 > sum(line["reward"] for line in lines[:3]) / 3 + 0.1
    assert summary["after"]["eval_reward"] > summary["before"]["eval_reward"]
    assert ("value_loss" in lines[0], Path("run/critic").exists(), lines[0]["answers"]) == (False, False, 24)


@pytest.mark.slow
@pytest.mark.parametrize("advantage", ["grpo", "gae"])
def test_it_resumes_within_a_pool_and_does_not_depend_on_the_batches(advantage, grouped):
    grouped["advantage"] = advantage
    start(**grouped, output_dir="unbroken")
    start(**grouped, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", 8)}, may_stop=True)
    assert "step-000001-update-1" in Path("run.stopped0").read_text()
    start(**grouped, output_dir="run", resume=True)
    assert_identical("run", "unbroken")
    cut = {"per_device_training_batch_size": 1, "gradient_accumulation_steps": 4}
    start(**grouped | cut | {"per_device_generation_batch_size": 1, "generation_batches": 8}, output_dir="cut")
    assert_equal_but_for_rounding("cut", "unbroken")


@pytest.mark.slow
def test_the_pipeline_trains_no_critic_either(stage_settings):
    settings = stage_settings("train") | {"advantage": "rloo", "lora_dim": 2, "max_steps": 1}
    del settings["critic_learning_rate"]
    start(**settings, output_dir="run")
    assert (steps("run/ppo")[0]["answers"], Path("run/ppo/critic").exists()) == (32, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"samples_per_prompt": 1}, "Raise --samples_per_prompt"),
        ({"critic_learning_rate": 1}, "--critic_learning_rate has no effect with --advantage grpo"),
        ({"critic_model_name_or_path": "a", "reward_model_name_or_path": "b"}, "the model a would go unused"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        PPOConfig(advantage="grpo", **settings)
