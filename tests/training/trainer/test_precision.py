"""bf16 against fp32 at the default learning rates, judged in plain Transformers."""

import json
import math
from pathlib import Path
from unittest import mock

import architectures
import pytest
import tiny
import torch
import transformers
from runs import metrics, steps, weights
from torch.testing import assert_close
from troubles import start

from training import PPOConfig
from training.checkpoint import identity
from training.engine import precision
from training.errors import UserError
from training.models.loading import ModelSource
from training.models.stored_weights import StoredWeights

pytestmark = pytest.mark.slow

PAIRS = tiny.pairs(4)
CPU = torch.device("cpu")
STOPPED = {"troubles": {"signalled": ["SIGTERM", "pause", 2]}, "may_stop": True}
REWARD = "def short(completions, **_):\n    return [float(len(text.strip()) == 1) for text in completions]\n"


def save(folder, dtype):
    """Wider than the other tests' models: an update survives rounding as a sum over many weights."""
    tokenizer = tiny.make_tokenizer("gpt2", folder)
    config = tiny.make_config("llama", tokenizer)
    config.update({"hidden_size": 128, "head_dim": 32, "intermediate_size": 384, "initializer_range": 0.05})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def judged(stage, folder):
    """What the stage raises. The weights are as they were saved, and the arithmetic is exact."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    auto = transformers.AutoModelForSequenceClassification if stage == "reward" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder).float()

    def value(row, side):
        prompt = tokenizer(row["prompt"]).input_ids
        ids = torch.tensor([[*tokenizer(row["prompt"] + row[side]).input_ids, tokenizer.eos_token_id]])
        logits = model(ids).logits[0]
        if stage == "reward":
            return logits[0] * model.config.d3rlhf["logit_scale"]
        if stage == "grpo":
            is_short = [len(tokenizer.decode(token).strip()) == 1 for token in range(len(tokenizer))]
            return logits[len(prompt) - 1].softmax(0)[is_short].sum()
        return logits[:-1].log_softmax(1).gather(1, ids[0, 1:, None])[len(prompt) - 1 :].sum()

    is_paired = stage in ("reward", "dpo")
    return float(sum(value(row, "chosen") - is_paired * value(row, "rejected") for row in PAIRS))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "grpo"])
def test_the_saved_model_has_the_gain_of_an_fp32_run(stage, stored, tmp_path):
    model = save(tmp_path / "start", stored)
    settings = {"stage": stage, "model_name_or_path": model, "per_device_train_batch_size": 4, "max_steps": 12}
    if stage == "grpo":
        Path("short.py").write_text(REWARD)
        settings = {"stage": "ppo", "actor_model_name_or_path": model, "reward_function": ["short.py:short"]}
        settings |= {"advantage": "grpo", "samples_per_prompt": 32, "max_answer_seq_len": 1, "max_steps": 12}
    share = {"sft": "1,0,0", "grpo": "0,0,1"}.get(stage, "0,1,0")
    settings |= {"data_path": [tiny.write_rows(tmp_path / "pairs.jsonl", PAIRS)], "data_split": share}
    for dtype in ("fp32", "bf16"):
        start(**settings, eval_fraction=0, dtype=dtype, output_dir=dtype)
    before = 0 if stage == "reward" else judged(stage, model)
    full, half = (judged(stage, f"{dtype}/actor" if stage == "grpo" else dtype) - before for dtype in ("fp32", "bf16"))
    assert half > 0.9 * full > 0
    if stage == "dpo":  # and the run itself has seen it
        full, half = (math.log(2) - steps(dtype)[-1]["loss"] for dtype in ("fp32", "bf16"))
        assert half > 0.5 * full > 0


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("more", [{}, {"zero_stage": 3}, {"lora_dim": 2}])
def test_a_run_that_learns_nothing_saves_what_it_loaded(stored, more, stage_settings, tmp_path):
    model = save(tmp_path / "start", stored)
    settings = stage_settings("sft") | {"model_name_or_path": model, "learning_rate": 0, "max_steps": 1}
    start(**settings, **more, **{"lora_learning_rate": 0} if "lora_dim" in more else {}, dtype="bf16", output_dir="run")
    assert_close(weights("run"), weights(model), atol=0, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained("run").dtype == stored


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_every_family_starts_level_with_its_reference_and_keeps_its_digits(name, stage_settings, tmp_path):
    model = architectures.save_model(name, tmp_path / "start")
    settings = stage_settings("dpo") | {"model_name_or_path": model, "learning_rate": 0, "max_steps": 2}
    start(**settings, dtype="bf16", output_dir="run")
    assert {value for line in metrics("run") for key, value in line.items() if key.endswith("chosen_reward")} == {0}
    assert_close(weights("run"), weights(model), atol=0, rtol=0)
    assert {each.dtype for each in architectures.load_plain(name, "run").parameters()} == {torch.float32}


@pytest.mark.parametrize("through", ["whole", "adapter"])
def test_loading_in_bf16_keeps_the_update_of_an_fp32_run(through, stage_settings, tmp_path):
    model = save(tmp_path / "start", torch.bfloat16)
    lora = {"lora_dim": 4, "only_optimize_lora": True} if through == "adapter" else {}
    settings = stage_settings("sft") | lora | {"model_name_or_path": model, "max_steps": 2}
    start(**settings | {"learning_rate": 3e-5 if lora else 5e-6}, dtype="fp32", output_dir="run")
    loaded = ModelSource("run/adapter" if lora else "run", "--model").load_language_model(torch.bfloat16)
    before, exact, ours = (
        torch.cat([tensor.flatten().float() for key, tensor in sorted(each.items()) if "norm" not in key])
        for each in (weights(model), weights("run"), loaded.transformer.state_dict())
    )
    update = exact - before
    assert (exact.bfloat16() - before) @ update < 0.5 * update @ update
    assert float((ours - before) @ update) == pytest.approx(float(update @ update), rel=0.1)


GRPO = {"advantage": "grpo", "samples_per_prompt": 2, "critic_learning_rate": PPOConfig.critic_learning_rate}


def flat(folder):
    return torch.cat([tensor.flatten().float() for _, tensor in sorted(weights(folder).items())])


def test_the_moving_average_has_its_share_of_the_update(stage_settings, tmp_path):
    model = save(tmp_path / "start", torch.bfloat16)
    Path("short.py").write_text("def short(completions, **_):\n    return [-len(text) for text in completions]\n")
    settings = stage_settings("ppo") | GRPO | {"actor_model_name_or_path": model, "critic_model_name_or_path": None}
    settings |= {"reward_function": ["short.py:short"], "actor_learning_rate": 1e-5, "max_steps": 1, "eval_fraction": 0}
    shares = []
    for dtype in ("fp32", "bf16"):
        start(**settings, enable_ema=True, ema_decay=0.9, dtype=dtype, output_dir=dtype)
        shares.append(float((flat(f"{dtype}/actor_ema") - flat(model)).abs().sum()))
    assert shares[1] == pytest.approx(shares[0], rel=0.2)


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_router_in_fp32_is_the_same_in_the_reference_and_is_saved_as_it_was(zero_stage, stage_settings, tmp_path):
    model = architectures.save_model("deepseek_v3", tmp_path / "start")
    architectures.load_plain("deepseek_v3", model, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    architectures.make_tokenizer().save_pretrained(tmp_path / "half")
    assert {each.dtype for key, each in weights("half").items() if key.endswith("gate.weight")} == {torch.float32}
    Path("short.py").write_text(REWARD)
    settings = stage_settings("ppo") | GRPO | {"actor_model_name_or_path": "./half", "critic_model_name_or_path": None}
    settings |= {"reward_function": ["short.py:short"], "actor_learning_rate": 0, "max_steps": 1, "eval_fraction": 0}
    start(**settings, actor_zero_stage=zero_stage, dtype="bf16", output_dir="run")
    assert [line["kl"] for line in metrics("run")] == [0]
    assert_close(weights("run/actor"), weights("half"), atol=0, rtol=0)


def test_an_adapter_on_an_fp32_model_is_saved_without_the_noise_of_a_merge_in_bf16(stage_settings):
    settings = stage_settings("sft") | {"max_steps": 1}
    start(**settings, lora_dim=2, only_optimize_lora=True, output_dir="first")
    settings |= {"model_name_or_path": "first/adapter", "learning_rate": 0}
    start(**settings, dtype="bf16", output_dir="second")
    assert_close(weights("second"), weights("first"), atol=1e-7, rtol=0)


def test_a_run_of_the_release_goes_on_from_weights_rounded_to_the_nearest(stage_settings, tmp_path):
    """Its master weights began there, so the digits to put back are those which that rounding dropped."""
    settings = stage_settings("sft") | {"max_steps": 2, "model_name_or_path": save(tmp_path / "start", torch.bfloat16)}
    start(**settings | {"learning_rate": 1e-5}, dtype="fp32", output_dir="tuned")
    settings |= {"model_name_or_path": "./tuned", "learning_rate": 0, "dtype": "bf16", "output_dir": "run"}
    with mock.patch.object(identity, "LORA_REVISION", 1), mock.patch.object(StoredWeights, "narrowed", nearest):
        start(**settings, **STOPPED)
    start(**settings, resume=True)
    assert_close(weights("run"), weights("tuned"), atol=0, rtol=0)


def nearest(_, stored, dtype):
    return stored.to(dtype)


def test_experts_too_narrow_for_the_grouped_product_train(stage_settings, tmp_path):
    model = architectures.save_model("mixtral", tmp_path / "start", intermediate_size=36)
    start(**stage_settings("sft") | {"model_name_or_path": model}, max_steps=1, dtype="bf16", output_dir="run")
    assert not flat("run").equal(flat(model))


def test_d3_takes_its_finite_differences_in_fp32_beside_4_bit_weights(stage_settings, tmp_path):
    model = architectures.save_model("mixtral", tmp_path / "start")
    settings = stage_settings("sft") | {"max_steps": 2, "dtype": "bf16", "load_in_4bit": True, "lora_dim": 2}
    start(**settings | {"model_name_or_path": model}, output_dir="first")
    start(**settings | {"model_name_or_path": "first"}, data_order="d3_paper", d3_window=2, output_dir="second")
    assert len(steps("second")) == 2


@pytest.fixture
def cpu_with(monkeypatch):
    def set_instructions(*names):
        monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
        monkeypatch.setattr(precision, "_instructions", lambda: set(names))

    return set_instructions


def precision_of(folder):
    return json.loads(Path(folder, "identity.json").read_text())["settings"]["dtype"]


def test_auto_is_bf16_on_a_cpu_that_has_it(cpu_with, monkeypatch):
    for instructions, dtype in (("amx_bf16", torch.bfloat16), ("avx512_bf16", torch.bfloat16), ("avx2", torch.float32)):
        cpu_with(instructions)
        assert precision.choose_dtype("auto", CPU) == dtype
    cpu_with("amx_bf16")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert precision.choose_dtype("auto", CPU) == torch.float32


def test_auto_follows_a_deepspeed_config_that_turns_bf16_off(cpu_with, stage_settings):
    cpu_with("amx_bf16")
    Path("ds.json").write_text('{"bf16": {"enabled": false}}')
    start(**stage_settings("sft"), deepspeed_config="ds.json", max_steps=1, output_dir="run")
    assert precision_of("run") == "fp32"


@pytest.mark.parametrize("stage", ["sft", "train"])
@pytest.mark.parametrize(("first", "then", "dtype"), [("avx2", "amx_bf16", "fp32"), ("amx_bf16", "avx2", "bf16")])
def test_a_resumed_run_keeps_its_precision_on_other_hardware(stage, first, then, dtype, cpu_with, stage_settings):
    settings = stage_settings(stage) | {"max_steps": 2, "output_dir": "run"}
    cpu_with(first)
    start(**settings, **STOPPED)
    assert Path("run.stopped0").exists()
    cpu_with(then)
    with pytest.raises(UserError, match=f"--dtype was {dtype}"):
        start(**settings, resume=True, dtype="bf16" if dtype == "fp32" else "fp32")
    summary = start(**settings, resume=True)
    folders = ["run"] if stage == "sft" else ["run/sft", "run/reward", "run/ppo"]
    assert set(map(precision_of, folders)) == {dtype}
    assert start(**settings, resume=True, overwrite=True) == summary  # finished, and so not run again
