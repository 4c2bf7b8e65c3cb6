"""Real PPO steps on episodes whose masks have holes, and the one pass that gives the critic's values."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from plain_rl import plain_gae, plain_log_probs, plain_values, plain_whitened
from runs import assert_equal_but_for_rounding, assert_identical, steps
from torch.testing import assert_close
from troubles import start

from training.engine.trained_model import TrainedModel
from training.models.wrappers import ScalarModel
from training.rollout import experience
from training.rollout.experience import ExperienceMaker
from training.trainer.rl.learner import PPOLearner

ONE_UPDATE = {"ppo_epochs": 1, "generation_batches": 1, "per_device_generation_batch_size": 4}
ONE_UPDATE |= {"per_device_training_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.fixture
def holes(monkeypatch):
    """Some tokens of each answer become a tool's, at its start, in its middle or at its end."""
    episode_of = experience._episode

    def masked(request, completion, trusted):
        mask = completion.tokens % 3 != 0
        mask[len(mask) // 2] = True
        log_probs = completion.log_probs.where(mask, torch.nan) if request.seed[-1] % 2 else None
        return episode_of(request, completion._replace(log_probs=log_probs, action_mask=mask), trusted)

    monkeypatch.setattr(experience, "_episode", masked)


def test_steps_on_masked_episodes_have_the_plain_gradients(holes, stage_settings, monkeypatch):
    settings = stage_settings("ppo") | ONE_UPDATE | {"max_steps": 2, "eval_fraction": 0, "samples_per_prompt": 2}
    pools, before_steps, collect, step = [], [], ExperienceMaker.collect, TrainedModel.step

    def recording(trained, *arguments):
        named = dict(trained.model.transformer.named_parameters())
        gradients = {name: each.grad.clone() for name, each in named.items()}
        offset = float(getattr(trained.model, "offset", 0))
        before_steps.append((trained.name, copy.deepcopy(trained.model.transformer.state_dict()), gradients, offset))
        return step(trained, *arguments)

    monkeypatch.setattr(ExperienceMaker, "collect", lambda *given: pools.append(collect(*given)) or pools[-1])
    monkeypatch.setattr(TrainedModel, "step", recording)
    start(**settings, kl_coef=0.3, gamma=0.9, lam=0.8, output_dir="run")

    masks = ["".join(str(int(each)) for each in episode.action_mask) for pool in pools for episode in pool]
    assert all(any(map(has, masks)) for has in (lambda m: m[0] == "0", lambda m: "101" in m, lambda m: m[-1] == "0"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(settings["actor_model_name_or_path"])
    baseline = sum(float(episode.score) for episode in pools[0]) / len(pools[0])
    for pool, line, at in zip(pools, steps("run"), (0, 2), strict=True):
        (_, actor_weights, actor_gradients, _), (_, critic_weights, critic_gradients, offset) = before_steps[
            at : at + 2
        ]
        actor = copy.deepcopy(reference)
        actor.load_state_dict(actor_weights)
        critic = transformers.AutoModelForSequenceClassification.from_pretrained(settings["critic_model_name_or_path"])
        critic.load_state_dict(critic_weights)
        log_probs = [plain_log_probs(actor, episode) for episode in pool]
        log_ratios = [
            (own - plain_log_probs(reference, each)).detach() for own, each in zip(log_probs, pool, strict=True)
        ]
        values = [plain_values(critic, episode) - offset for episode in pool]
        rows = zip(pool, log_ratios, values, strict=True)
        advantages = torch.cat([plain_gae(e.score - baseline, kl, own.detach(), 0.3, 0.9, 0.8) for e, kl, own in rows])
        (-plain_whitened(advantages) * torch.cat(log_probs)).mean().backward()
        value_loss = 0.5 * (torch.cat(values) - (torch.cat(values).detach() + advantages)).square().mean()
        value_loss.backward()
        for plain, gradients in ((actor, actor_gradients), (critic, critic_gradients)):
            assert_close(gradients, {name: each.grad for name, each in plain.named_parameters()}, atol=1e-5, rtol=1e-3)
        expected = {"kl": torch.cat(log_ratios).sum().item() / 8, "value_loss": value_loss.item(), "ratio": 1}
        expected |= {"answer_length": len(advantages) / 8}
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert abs(steps("run")[1]["kl"]) > 1e-3


def test_the_pool_keeps_its_masks_through_a_resume(holes, stage_settings):
    settings = stage_settings("ppo") | {"max_steps": 1, "eval_fraction": 0}
    start(**settings, output_dir="unbroken")
    start(**settings, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", 3)}, may_stop=True)
    assert "step-000000-update-1" in Path("run.stopped0").read_text()
    start(**settings, output_dir="run", resume=True)
    assert_identical("run", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("samples", [1, 2])
def test_a_pool_of_one_update_takes_its_values_from_the_critics_training_pass(samples, stage_settings, monkeypatch):
    settings = stage_settings("ppo") | ONE_UPDATE | {"max_steps": 3, "samples_per_prompt": samples}
    reads, forward, set_values = [], ScalarModel.forward, PPOLearner._set_values

    def recording(model, batch):
        reads.append(model.head.weight.requires_grad and not torch.is_grad_enabled())
        return forward(model, batch)

    monkeypatch.setattr(ScalarModel, "forward", recording)
    start(**settings, output_dir="skipped")
    assert sum(reads) == 2  # the first pool's two passes
    monkeypatch.setattr(PPOLearner, "_set_values", lambda *given, learns: set_values(*given, learns=False))
    start(**settings, output_dir="scored")
    assert sum(reads) == 2 + 3 * 2
    assert_equal_but_for_rounding("skipped", "scored")
