"""Whole runs on CUDA, each in a process of its own."""

import json
import math
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from runs import flags, launch, metrics, run, steps

from training import PPOConfig

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
with_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
FROZEN_AWAY = {"offload_reference_model": True, "offload_reward_model": True}


def on_cuda(folder, ranks, *runs):
    return launch(folder, {"runs": runs, "console": True}, ranks, DS_ACCELERATOR="cuda")[0]


def assert_trained(folder):
    first, *_, last = metrics(f"{folder}/sft")
    assert last["eval_loss"] < first["eval_loss"]
    assert steps(f"{folder}/ppo")[0]["kl"] == pytest.approx(0, abs=1e-2)
    assert Path(folder, "ppo/actor/model.safetensors").exists()


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {"dtype": "fp16"}),
        (1, {"dtype": "fp16", "zero_stage": 2}),
        (1, {"zero_stage": 2, "offload": True, "enable_ema": True} | FROZEN_AWAY),
        (1, {"zero_stage": 3, "offload": True, "enable_ema": True, "data_order": "d3"}),
        (1, {"lora_dim": 4, "only_optimize_lora": True, "gradient_checkpointing": True, "learning_rate": 1e-2}),
        pytest.param(1, {"lora_dim": 4, "load_in_4bit": True, "learning_rate": 1e-2}, marks=with_bitsandbytes),
        pytest.param(2, {"zero_stage": 3, "unpin_actor_parameters": True}, marks=two_gpus),
        pytest.param(2, {"zero_stage": 3, "enable_hybrid_engine": True}, marks=two_gpus),
        pytest.param(2, {"zero_stage": 1, "tensor_parallel_size": 2}, marks=two_gpus),
    ],
    ids=str,
)
def test_the_pipeline_trains_stops_and_resumes(ranks, changes, stage_settings, tmp_path):
    settings = stage_settings("train", "llama") | changes | {"output_dir": "run", "max_steps": 12}
    stop = {"troubles": {"signalled": ["SIGTERM", "pause", 30]}, "may_stop": True}
    out = on_cuda(tmp_path, ranks, settings | stop, settings | {"resume": True})
    assert "cuda rank" in out
    assert "resuming from run/ppo/checkpoints" in out
    assert_trained("run")


@pytest.mark.parametrize("layout", ["llama", "gpt2", "qwen2"])
def test_the_hybrid_engine_takes_a_fast_path_or_says_why_not(layout, stage_settings, tmp_path):
    Path("ds_configs").mkdir()
    Path("ds_configs/hybrid_engine.json").write_text('{"hybrid_engine": {"enable_graph_capture": true}}')
    out = on_cuda(tmp_path, 1, stage_settings("train", layout) | {"enable_hybrid_engine": True, "output_dir": "run"})
    # The graph counts left padding among the positions, which only relative ones survive.
    without_kernels = "not a captured graph: in a trial" if layout == "gpt2" else "on a captured graph"
    assert "on injected kernels" in out or without_kernels in out
    assert_trained("run")


def test_grpo_and_dpo_start_at_their_reference_and_move_away(stage_settings, tmp_path):
    grpo = {"advantage": "grpo", "samples_per_prompt": 4, "critic_learning_rate": PPOConfig.critic_learning_rate}
    runs = {"grpo": stage_settings("ppo") | grpo, "dpo": stage_settings("dpo")}
    out = on_cuda(tmp_path, 1, *(settings | {"output_dir": name, "max_steps": 6} for name, settings in runs.items()))
    assert "cuda rank" in out
    first, *_, last = steps("grpo")
    assert first["kl"] == pytest.approx(0, abs=1e-2)
    assert abs(last["kl"]) > abs(first["kl"])
    first, *_, last = steps("dpo")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-2)
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_the_command_runs_packed_in_bf16(zero_stage, model_folder, data_file, tmp_path):
    given = flags(model_name_or_path=model_folder("llama"), data_path=data_file, data_split="6,2,2")
    settings = flags(zero_stage=zero_stage, max_answer_seq_len=8, learning_rate=3e-3)
    out, _ = run([sys.executable, "-m", "training", "train", *given, *settings], tmp_path, DS_ACCELERATOR="cuda")
    assert "cuda rank, bfloat16" in out
    assert "padded path" not in out
    sft = json.loads((tmp_path / "output/sft/summary.json").read_text())
    assert sft["after"]["eval_loss"] < sft["before"]["eval_loss"]
    first = steps(tmp_path / "output/ppo")[0]
    assert (first["kl"], first["clip_fraction"]) == pytest.approx((0, 0), abs=1e-3)
