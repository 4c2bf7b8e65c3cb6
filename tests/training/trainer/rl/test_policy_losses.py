"""Real steps with each loss, top-p and masked truncation: against the papers, on two ranks, resumed and in bf16."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from off_policy import LOSSES
from plain_rl import plain_log_probs, plain_logits, plain_mean, plain_nucleus, plain_token_losses
from runs import all_weights, assert_equal_but_for_rounding, assert_identical, launch, recording_gradients, steps
from torch.testing import assert_close
from troubles import start

from training.objectives.policy import PolicyObjective
from training.trainer.rl.learner import PPOLearner

# About half of the groups have equal rewards.
REWARDS = "def f(completion_ids):\n    return [float(ids[0] % 4 == 1) for ids in completion_ids]"
TEMPERATURE, TOP_P, LIMIT = 0.8, 0.7, 12


@pytest.fixture
def settings_of(stage_settings):
    Path("rewards.py").write_text(REWARDS)

    def settings(loss_type, layout="qwen2", ranks=1):
        found = stage_settings("ppo", layout, ranks) | {"stage": "grpo", "reward_function": "rewards.py:f"}
        del found["critic_learning_rate"], found["critic_model_name_or_path"]
        found |= dict(zip(("cliprange", "epsilon_high"), LOSSES[loss_type], strict=True))
        found |= {"loss_type": loss_type, "temperature": TEMPERATURE, "top_p": TOP_P, "samples_per_prompt": 3}
        found |= {"mask_truncated_completions": True, "dynamic_sampling": "none", "actor_learning_rate": 3e-3}
        return found | {"max_steps": 1, "eval_fraction": 0, "output_dir": "run"}

    return settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_type", "layout", "settings"),
    [
        ("grpo", "qwen2", {}),
        ("dapo", "bloom", {}),
        ("dr_grpo", "qwen2", {"enable_hybrid_engine": True}),
        ("gspo", "qwen2", {"kl_coef": 0.3}),
        ("cispo", "bloom", {"ppo_epochs": 1, "gradient_accumulation_steps": 2}),
    ],
)
def test_every_update_has_the_papers_gradient_over_the_nuclei_that_were_sampled_from(
    loss_type, layout, settings, settings_of, monkeypatch
):
    updates, passed, stop_ids = [], [], set()
    accumulate, sums = PPOLearner._accumulate_policy, PolicyObjective.sums

    def recording(learner, rows):
        means = accumulate(learner, rows)
        stop_ids.update(learner.maker.stop_ids)
        model = learner.maker.actor.model.transformer
        gradients = {name: each.grad.clone() for name, each in model.named_parameters()}
        updates.append((rows, copy.deepcopy(model.state_dict()), gradients, means["loss"]))
        return means

    monkeypatch.setattr(PPOLearner, "_accumulate_policy", recording)
    monkeypatch.setattr(PolicyObjective, "sums", lambda *given: passed.extend(given[2]) or sums(*given))
    settings = settings_of(loss_type, layout) | settings
    start(**settings)

    sampler = transformers.AutoModelForCausalLM.from_pretrained(settings["actor_model_name_or_path"])
    has_left_its_nucleus = False
    for rows, weights, gradients, loss in updates:
        plain = copy.deepcopy(sampler)
        plain.load_state_dict(weights)
        terms = []
        for group in rows:
            scores = torch.stack([episode.score for episode in group])
            advantages = (scores - scores.mean()) / (1 if loss_type == "dr_grpo" else scores.std() + 1e-4)
            for episode, advantage in zip(group, advantages, strict=True):
                inside = plain_nucleus(plain_logits(sampler, episode, TEMPERATURE), TOP_P)
                now = plain_nucleus(plain_logits(plain, episode, TEMPERATURE), TOP_P)
                has_left_its_nucleus |= not now.gather(1, episode.actions[:, None]).all()
                old = plain_log_probs(sampler, episode, TEMPERATURE, inside).detach()
                log_probs = plain_log_probs(plain, episode, TEMPERATURE, inside)
                kl = (log_probs - old).exp() * ((old - log_probs).exp() - 1 - old + log_probs)
                losses = plain_token_losses(loss_type, log_probs, old, advantage, *LOSSES[loss_type])
                has_stopped = int(episode.answer[-1]) in stop_ids
                terms.append((losses + settings.get("kl_coef", 0) * kl)[: None if has_stopped else 0])
        assert 0 < sum(len(each) == 0 for each in terms) < len(terms)
        expected = plain_mean(loss_type, terms, LIMIT)
        expected.backward()
        assert loss == pytest.approx(expected.item(), abs=1e-5)
        assert_close(gradients, {name: each.grad for name, each in plain.named_parameters()}, atol=1e-5, rtol=1e-3)
    assert has_left_its_nucleus == (len(updates) > 1)
    assert (len(passed) < sum(len(rows) for rows, *_ in updates)) == ("kl_coef" not in settings)


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(settings_of, tmp_path):
    def named(name, loss_type, ranks):
        return settings_of(loss_type, ranks=ranks) | {"output_dir": f"{name}-{loss_type}"}

    sharded = named("sharded", "gspo", 2) | {"actor_zero_stage": 3}
    runs = [
        named("two", name, 2) | {"per_device_training_batch_size": 1, "gradient_accumulation_steps": 2}
        for name in LOSSES
    ]
    launch(tmp_path, {"recorded_runs": runs, "runs": [sharded], "logits_per_chunk": 2000})
    for name in LOSSES:
        with recording_gradients(f"one-{name}"):
            start(**named("one", name, 1))
        one, two = (json.loads(Path(f"{ranks}-{name}/gradients0.json").read_text()) for ranks in ("one", "two"))
        assert any(one)
        assert two == pytest.approx(one, rel=1e-3)
        assert_equal_but_for_rounding(f"two-{name}", f"one-{name}")
    assert_equal_but_for_rounding("sharded-gspo", "one-gspo")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_nuclei_last_through_a_resume(dtype, settings_of):
    settings = settings_of("gspo") | {"dtype": dtype}
    start(**settings | {"output_dir": "unbroken"})
    start(**settings, troubles={"signalled": ("SIGTERM", "pause", 3)}, may_stop=True)
    assert "step-000000-update-1" in Path("run.stopped0").read_text()
    start(**settings, resume=True)
    assert_identical("run", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"rollout_dtype": "int8"}, {"enable_hybrid_engine": True}])
def test_in_bf16_the_ratio_starts_at_1_and_the_kl_at_0(settings, settings_of):
    still = {"dtype": "bf16", "actor_learning_rate": 0, "kl_coef": 0.1, "cliprange": None, "epsilon_high": None}
    summary = start(**settings_of("gspo") | still | settings | {"eval_fraction": 0.2})
    (line,) = steps("run")
    assert (line["ratio"], line["clip_fraction"], line["kl"]) == pytest.approx((1, 0, 0), abs=1e-9)
    assert summary["after"]["eval_kl"] == 0


@pytest.mark.parametrize("has_critic", [False, True])
def test_a_pool_that_is_all_truncated_moves_nothing(has_critic, settings_of, stage_settings, model_folder, caplog):
    settings = stage_settings("ppo") if has_critic else settings_of("dapo")
    settings |= {"actor_model_name_or_path": model_folder("qwen2"), "max_answer_seq_len": 2, "output_dir": "run"}
    start(**settings | {"mask_truncated_completions": True, "max_steps": 1, "eval_fraction": 0})
    (line,) = steps("run")
    assert (line["eos_rate"], line["loss"], line.get("value_loss", 0), line["skipped"]) == (0, 0, 0, 0)
    assert line["ratio"] == pytest.approx(1, abs=1e-4)
    assert line["entropy"] > 1
    assert ("all-answers-masked" in caplog.text) == (line["answers"] >= 16)  # the monitor's smallest window
    assert_close(*(list(all_weights(each).values()) for each in ("run/actor", model_folder("qwen2"))), atol=0, rtol=0)
