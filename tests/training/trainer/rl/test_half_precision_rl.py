"""PPO and GRPO in bf16, where a number depends on the shape of its pass and the sampler's differ from the trainer's."""

from pathlib import Path

import architectures
import pytest
import torch
from runs import assert_identical, launch, metrics, steps
from troubles import start

from training import PPOConfig
from training.errors import UserError
from training.models.wrappers import LanguageModel, ScalarModel
from training.objectives import policy
from training.rollout.experience import ExperienceMaker

GRPO = {"advantage": "grpo", "samples_per_prompt": 3, "critic_learning_rate": PPOConfig.critic_learning_rate}
ONE_UPDATE = {"ppo_epochs": 1, "per_device_training_batch_size": 2, "gradient_accumulation_steps": 4}
UNEVEN = {"ppo_epochs": 3, "per_device_training_batch_size": 3, "per_device_generation_batch_size": 5}
LORA = {"actor_lora_dim": 2, "actor_lora_learning_rate": 0}
INT8 = {"rollout_dtype": "int8"}
STILL = {"dtype": "bf16", "actor_learning_rate": 0, "critic_learning_rate": 0, "max_steps": 2, "temperature": 0.9}
DIFFERENCE = "sampling/sampling_logp_difference/mean"


def assert_nothing_moved(folder):
    assert {(line["clip_fraction"], line["ratio"], line["kl"]) for line in steps(folder)} == {(0, 1, 0)}
    assert {line["eval_kl"] for line in metrics(folder) if "eval_kl" in line} == {0}
    assert all(line[DIFFERENCE] > 0 for line in steps(folder))


@pytest.fixture
def shapes_matter(monkeypatch):
    """A tiny model may round alike in any pass, so the pass's size is made to show."""
    log_probs, values = LanguageModel.forward, ScalarModel.forward

    def shaped(model, batch, targets, temperature=1, *rest, **options):
        shift = 0 if temperature == 1 else len(batch.input_ids) / 1000  # the self-check's is 1
        return log_probs(model, batch, targets, temperature + shift, *rest, **options)

    monkeypatch.setattr(LanguageModel, "forward", shaped)
    monkeypatch.setattr(ScalarModel, "forward", lambda model, batch: values(model, batch) + len(batch.input_ids) / 1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("qwen2", UNEVEN),
        ("llama", ONE_UPDATE),
        ("qwen2", GRPO | UNEVEN),
        ("gpt2", GRPO | ONE_UPDATE),
        ("llama", GRPO | ONE_UPDATE | LORA | {"only_optimize_lora": True}),
        ("opt", UNEVEN | LORA | INT8),
        ("bloom", GRPO | UNEVEN | {"advantage": "rloo"}),
    ],
)
def test_at_learning_rate_0_nothing_is_clipped_and_the_kl_is_0(
    layout, settings, stage_settings, shapes_matter, monkeypatch
):
    gaps, value_loss = [0], policy.clipped_value_loss

    def recording(values, old_values, *rest):
        gaps.append(float((values.detach() - old_values).abs().max()))
        return value_loss(values, old_values, *rest)

    monkeypatch.setattr(policy, "clipped_value_loss", recording)
    start(**stage_settings("ppo", layout) | STILL | settings, output_dir="run")
    assert_nothing_moved("run")
    assert max(gaps) < 1e-6  # the critic's offset is taken off in fp32, in another order


@pytest.mark.slow
def test_nor_in_a_mixture_of_experts(stage_settings, shapes_matter, tmp_path):
    folder = str(architectures.save_model("gpt_oss", tmp_path / "experts"))
    models = {"actor_model_name_or_path": folder, "critic_model_name_or_path": None}
    Path("rewards.py").write_text("def length(completions):\n    return list(map(len, completions))")
    settings = stage_settings("ppo") | STILL | GRPO | models | {"max_steps": 1}
    start(**settings, reward_function="rewards.py:length", output_dir="run")
    assert_nothing_moved("run")


@pytest.mark.slow
def test_nor_on_two_ranks(stage_settings, tmp_path):
    small = {"per_device_generation_batch_size": 1, "generation_batches": 1}
    cases = {
        "sharded": UNEVEN | {"actor_zero_stage": 3, "critic_zero_stage": 2} | INT8,
        "on_policy": GRPO | ONE_UPDATE | small | {"actor_zero_stage": 2},
        "split": GRPO | {"tensor_parallel_size": 2},
    }
    runs = [stage_settings("ppo", ranks=2) | STILL | own | {"output_dir": name} for name, own in cases.items()]
    launch(tmp_path, {"runs": runs})
    for name in cases:
        assert_nothing_moved(tmp_path / name)


def test_on_policy_grpo_runs_the_actor_once_and_logs_the_mismatch(stage_settings, monkeypatch):
    pools, passes, collect, forward = [], [], ExperienceMaker.collect, LanguageModel.forward

    def recording(model, *inputs, **options):
        if pools:
            passes.append((model.head.weight.requires_grad, torch.is_grad_enabled()))
        return forward(model, *inputs, **options)

    monkeypatch.setattr(ExperienceMaker, "collect", lambda *given: pools.append(collect(*given)) or pools[-1])
    monkeypatch.setattr(LanguageModel, "forward", recording)
    start(**stage_settings("ppo") | STILL | GRPO | ONE_UPDATE | {"max_steps": 1, "eval_fraction": 0}, output_dir="run")
    assert passes == [(False, False)] * 4 + [(True, True)] * 4
    differences = torch.cat([each.log_probs - each.sampling_log_probs for each in pools[0]])
    (line,) = steps("run")
    assert line[DIFFERENCE] == pytest.approx(float(differences.abs().mean()))
    assert line["sampling/importance_sampling_ratio/max"] == pytest.approx(float(differences.max().exp()))


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "pause"), [(INT8, 8), (GRPO | ONE_UPDATE, 4)])
def test_a_run_resumes_within_a_pool_to_the_bit(settings, pause, stage_settings):
    settings = stage_settings("ppo") | {"dtype": "bf16", "max_steps": 2, "eval_fraction": 0} | settings
    start(**settings, output_dir="unbroken")
    start(**settings, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", pause)}, may_stop=True)
    assert list(Path("run/checkpoints").rglob("pool.safetensors"))
    start(**settings, output_dir="run", resume=True)
    assert_identical("run", "unbroken")


@pytest.mark.parametrize("rollout_dtype", ["auto", "bf16", "int8"])
def test_in_fp32_only_a_rounded_copy_has_a_mismatch_and_evaluations_do_without_it(rollout_dtype, stage_settings):
    settings = stage_settings("ppo") | STILL | ONE_UPDATE | {"dtype": "fp32", "max_steps": 1}
    summary = start(**settings, rollout_dtype=rollout_dtype, output_dir="run")
    (line,) = steps("run")
    assert (line.get(DIFFERENCE, 0) > 1e-4) == (rollout_dtype != "auto")
    assert (line["ratio"], line["kl"], summary["after"]["eval_kl"]) == pytest.approx((1, 0, 0), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_hybrid_engine": True},
        {"tensor_parallel_size": 2},
        {"unpin_actor_parameters": True, "actor_zero_stage": 3},
        {"load_in_4bit": True, "actor_lora_dim": 2, "critic_lora_dim": 2, "only_optimize_lora": True},
    ],
)
def test_a_rounded_copy_is_refused_where_it_cannot_be_made(settings):
    with pytest.raises(UserError, match=f"--rollout_dtype does not work with --{next(iter(settings))}"):
        PPOConfig(**INT8, **settings)
