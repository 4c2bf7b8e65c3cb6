"""Top-p, tools and the losses without pairs or a reference, as whole runs on CUDA in bf16."""

import math

import pytest
import torch
from runs import launch, metrics, steps
from tool_use import counting_settings, save_caller

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def on_cuda(folder, *runs):
    out, err = launch(folder, {"runs": runs, "console": True}, 1, DS_ACCELERATOR="cuda")
    assert "cuda rank, bfloat16" in out
    assert "captured graph" not in out + err
    return out


@pytest.fixture
def counting(tmp_path):
    (tmp_path / "caller").mkdir()
    return counting_settings(save_caller(tmp_path / "caller"))


def test_with_top_p_each_loss_starts_at_a_ratio_of_1_and_the_samplers_log_probs(counting, tmp_path):
    settings = counting | {"top_p": 0.8, "kl_coef": 0.1, "actor_learning_rate": 0, "max_steps": 1, "eval_fraction": 0}
    losses = ("grpo", "dapo", "dr_grpo", "gspo", "cispo")
    on_cuda(tmp_path, *(settings | {"loss_type": name, "output_dir": name} for name in losses))
    for name in losses:
        (line,) = steps(name)
        assert (line["ratio"], line["kl"], line["clip_fraction"]) == pytest.approx((1, 0, 0), abs=1e-6)
        # The softmax over the whole vocabulary would be off by about log(0.8).
        assert line["sampling/sampling_logp_difference/mean"] < -math.log(0.8) / 10


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_a_run_with_tools_stops_and_resumes(stage, counting, tmp_path):
    critic = {"critic_model_name_or_path": "caller/reward", "actor_lora_dim": 2, "actor_zero_stage": 3}
    settings = counting | {"stage": stage, "output_dir": "run"} | (critic if stage == "ppo" else {"top_p": 0.9})
    stop = {"troubles": {"signalled": ["SIGTERM", "pause", 3]}, "may_stop": True}
    assert "resuming from run/checkpoints" in on_cuda(tmp_path, settings | stop, settings | {"resume": True})
    assert [line["tools/call_frequency"] > 0 for line in steps("run")] == [True, True]


def test_kto_starts_level_with_its_reference_and_each_preference_loss_falls(stage_settings, tmp_path):
    runs = {name: stage_settings("dpo") | {"loss_type": name} for name in ("ipo", "simpo", "orpo")}
    runs["kto"] = stage_settings("kto")
    on_cuda(tmp_path, *(settings | {"output_dir": name, "max_steps": 8} for name, settings in runs.items()))
    assert {value for name, value in steps("kto")[0].items() if name.endswith(("reward", "kl"))} == {0}
    for name in runs:
        first, *_, last = metrics(name)
        assert last["eval_loss"] < first["eval_loss"]
