"""What bf16 must not cost on CUDA, each in a process of its own."""

import json
import math
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import launch, steps, weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
BF16 = {"dtype": "bf16"}


def on_cuda(folder, *runs, kind="runs"):
    launch(folder, {kind: runs}, 1, DS_ACCELERATOR="cuda")


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_gradients_are_summed_in_fp32(zero_stage, model_folder, tmp_path):
    """A bf16 sum of 512 equal terms stops growing half-way."""
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(1) * 512)
    settings = BF16 | {"stage": "sft", "model_name_or_path": model_folder("llama"), "data_path": [rows]}
    settings |= {"zero_stage": zero_stage, "max_steps": 1, "max_grad_norm": 0, "eval_fraction": 0}
    settings |= {"data_split": "1,0,0", "per_device_train_batch_size": 1}
    runs = [settings | {"gradient_accumulation_steps": passes, "output_dir": str(passes)} for passes in (1, 512)]
    on_cuda(tmp_path, *runs, kind="recorded_runs")
    one, many = (json.loads(Path(name, "gradients0.json").read_text())[0] for name in ("1", "512"))
    assert steps("512")[0]["tokens"] == 512 * steps("1")[0]["tokens"]
    assert one > 0
    assert many == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_updates_far_below_a_bf16_step_reach_the_saved_model(zero_stage, stage_settings, model_folder, tmp_path):
    source = model_folder("llama")
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained("start")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained("start")
    settings = stage_settings("sft", "llama") | {"model_name_or_path": "start", "zero_stage": zero_stage}
    settings |= {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_steps": 10}
    on_cuda(tmp_path, *(settings | {"dtype": dtype, "output_dir": dtype} for dtype in ("fp32", "bf16")))
    start, exact, rounded = (
        torch.cat([tensor.double().flatten() for _, tensor in sorted(weights(name).items())])
        for name in ("start", "fp32", "bf16")
    )
    update = exact - start

    def share_kept(saved):
        return float((saved - start) @ update / (update @ update))

    assert share_kept(exact.bfloat16()) < 0.6  # what rounding to the nearest would leave
    assert share_kept(rounded) == pytest.approx(1, abs=0.1)


def test_at_learning_rate_0_policy_and_reference_agree_exactly(stage_settings, tmp_path):
    ppo = stage_settings("ppo", "llama") | {"actor_learning_rate": 0}
    grpo = {name: value for name, value in ppo.items() if name != "critic_learning_rate"}
    grpo |= {"advantage": "grpo", "samples_per_prompt": 4}
    runs = {"ppo": ppo, "grpo": grpo, "dpo": stage_settings("dpo", "llama") | {"learning_rate": 0}}
    on_cuda(tmp_path, *(settings | BF16 | {"output_dir": name, "max_steps": 2} for name, settings in runs.items()))
    for name in ("ppo", "grpo"):
        figures = [line[figure] for line in steps(name) for figure in ("ratio", "kl", "clip_fraction")]
        assert figures == pytest.approx([1, 0, 0] * 2, abs=1e-6)
    assert [line["loss"] for line in steps("dpo")] == pytest.approx([math.log(2)] * 2, abs=1e-6)
