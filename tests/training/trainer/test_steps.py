"""Gradient checkpointing, dropout, fp16 and skipped steps, in one process."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from runs import assert_equal_but_for_rounding, assert_identical, metrics, recording_gradients, steps, weights
from torch.testing import assert_close
from troubles import start

from training.errors import UserError
from training.models import heads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ("opt", {}),
        ("bloom", {"dropout": 0.1}),
        ("llama", {"lora_dim": 4, "only_optimize_lora": True, "data_order": "d3_paper"}),
    ],
)
def test_gradient_checkpointing_keeps_less_and_changes_nothing(layout, more, stage_settings):
    def kept_for_backward(name, **changes):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ):
            start(**stage_settings("sft", layout), **more, **changes, output_dir=name)
        return sum(sizes)

    assert kept_for_backward("checkpointed", gradient_checkpointing=True) < kept_for_backward("plain") / 2
    assert_equal_but_for_rounding("checkpointed", "plain")


@pytest.mark.parametrize("layout", ["gpt2", "llama"])  # Llama has it only in attention
def test_dropout_acts_in_training_only_and_follows_from_the_seed(layout, stage_settings):
    settings = stage_settings("sft", layout) | {"max_steps": 2}
    for name, dropout in (("off", None), ("zero", 0), ("on", 0.5), ("again", 0.5)):
        start(**settings, dropout=dropout, output_dir=name)
    assert_identical("zero", "off")
    assert_identical("again", "on")
    assert metrics("on")[0] == metrics("off")[0]
    assert steps("on")[0]["loss"] != pytest.approx(steps("off")[0]["loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["loss", "gradient"])
@pytest.mark.parametrize(("zero_stage", "dtype"), [(0, "fp32"), (1, "fp32"), (3, "fp32"), (0, "bf16"), (2, "bf16")])
def test_a_step_that_is_not_finite_leaves_no_trace(what, zero_stage, dtype, stage_settings):
    # Every step has all the rows, so a skipped step only delays the rest.
    settings = stage_settings("sft") | {"zero_stage": zero_stage, "dtype": dtype, "per_device_train_batch_size": 64}
    settings |= {"lr_scheduler_type": "constant", "num_warmup_steps": 2}
    start(**settings, max_steps=5, output_dir="run", troubles={"not_finite": ("sft", what, [2, 3])})
    assert [line["skipped"] for line in steps("run")] == [0, 1, 1, 0, 0]
    assert [line["learning_rate"] for line in steps("run")] == [0, 5e-4, 5e-4, 5e-4, 1e-3]
    start(**settings, max_steps=3, output_dir="clean")
    assert metrics("run")[-1]["eval_loss"] == pytest.approx(
        metrics("clean")[-1]["eval_loss"], abs=1e-5 if dtype == "fp32" else 2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [0, 2, 3])
@pytest.mark.parametrize("model", ["actor", "critic"])
def test_in_fp16_an_overflow_in_one_model_makes_both_skip(model, zero_stage, stage_settings, tmp_path):
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 4}}')
    settings = stage_settings("ppo") | {
        "actor_zero_stage": zero_stage,
        "critic_zero_stage": zero_stage,
        "dtype": "fp16",
    }
    settings |= {"deepspeed_config": "ds.json", "max_steps": 1}
    troubles = {"fp16_on_any_cpu": (), "not_finite": (model, "gradient", [1, 2, 3, 4])}
    start(**settings, output_dir="run", troubles=troubles)
    assert steps("run")[0]["skipped"] == 4
    for name in ("actor", "critic"):
        assert_close(weights(f"run/{name}"), weights(settings[f"{name}_model_name_or_path"]), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [0, 2])
def test_fp16_finds_its_loss_scale_and_then_learns_as_fp32_does(zero_stage, stage_settings, tmp_path):
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": "auto", "initial_scale_power": 22}}')
    settings = stage_settings("sft") | {"zero_stage": zero_stage, "per_device_train_batch_size": 64}
    settings |= {"lr_scheduler_type": "constant", "deepspeed_config": "ds.json"}
    half = start(**settings, dtype="fp16", max_steps=14, output_dir="half", troubles={"fp16_on_any_cpu": ()})
    skipped = [line["skipped"] for line in steps("half")]
    assert (skipped[0], skipped[-1]) == (1, 0)
    full = start(**settings, max_steps=skipped.count(0), output_dir="full")
    gains = [each["before"]["eval_loss"] - each["after"]["eval_loss"] for each in (half, full)]
    assert gains[0] == pytest.approx(gains[1], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [0, 1, 3])
def test_adam_gets_the_same_gradient_in_fp16_as_in_fp32(zero_stage, stage_settings):
    norms = []
    for dtype in ("fp32", "fp16"):
        settings = stage_settings("sft") | {"zero_stage": zero_stage, "max_steps": 4, "learning_rate": 0}
        with recording_gradients(dtype):
            start(**settings, max_grad_norm=0, dtype=dtype, output_dir=dtype, troubles={"fp16_on_any_cpu": ()})
        norms.append(json.loads(Path(dtype, "gradients0.json").read_text())[-1])
    assert norms[1] == pytest.approx(norms[0], rel=0.01)


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_an_overflow_at_every_scale_stops_the_run(zero_stage, stage_settings):
    troubles = {"fp16_on_any_cpu": (), "not_finite": ("sft", "gradient", range(40))}
    with pytest.raises(UserError, match=r"model's gradient .* Use --dtype bf16"):
        start(
            **stage_settings("sft"),
            zero_stage=zero_stage,
            dtype="fp16",
            max_steps=30,
            output_dir="run",
            troubles=troubles,
        )


def test_in_bf16_the_first_update_is_as_large_under_zero0_as_under_zero2(stage_settings):
    settings, moved = stage_settings("sft") | {"dtype": "bf16", "max_steps": 1, "learning_rate": 0.1}, []
    name = "model.layers.0.mlp.up_proj.weight"
    for zero_stage in (0, 2):
        start(**settings, zero_stage=zero_stage, output_dir=str(zero_stage))
        moved.append(
            float((weights(str(zero_stage))[name] - weights(settings["model_name_or_path"])[name]).abs().median())
        )
    assert moved == pytest.approx([0.1, 0.1], rel=0.02)  # Adam's first step is the learning rate


def test_saved_weights_follow_the_umask(stage_settings):
    start(**stage_settings("sft"), lora_dim=2, only_optimize_lora=True, max_steps=1, output_dir="run")
    Path("plain").touch()
    assert [path.stat().st_mode for path in Path("run").rglob("*.safetensors")] == [Path("plain").stat().st_mode] * 2


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_the_size_of_the_heads_chunks_changes_nothing(zero_stage, stage_settings, monkeypatch):
    settings = stage_settings("sft") | {"zero_stage": zero_stage, "max_steps": 2, "per_device_train_batch_size": 16}
    start(**settings, output_dir="whole")
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", 5 * 400)
    with mock.patch.object(heads._FusedLoss, "apply", wraps=heads._FusedLoss.apply) as fused:
        start(**settings, output_dir="chunked")
    assert fused.called
    assert_equal_but_for_rounding("chunked", "whole")
