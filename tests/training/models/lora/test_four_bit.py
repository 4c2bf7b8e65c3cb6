"""QLoRA, held against PEFT on bitsandbytes' own layers, and against a base that was rounded beforehand."""

import json
import sys
from pathlib import Path

import architectures
import pytest
import tiny
import torch
import transformers
from runs import all_weights, assert_identical, run, steps
from torch.testing import assert_close
from troubles import start

from training import PPOConfig, SFTConfig
from training.cli import main
from training.errors import UserError
from training.models.libraries import load_bitsandbytes, load_peft
from training.models.loading import ModelSource
from training.models.lora.four_bit import quantisable

QLORA = {"lora_dim": 4, "learning_rate": 1e-2, "load_in_4bit": True, "max_steps": 3}
IDS = torch.stack([tiny.random_ids(12, seed) for seed in range(3)])


def by_transformers(folder, **options):
    load_bitsandbytes()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    return model.train()  # or its layers may switch to a kernel in bf16


def in_four_bits(name, dtype=torch.float32):
    return ModelSource(name, "--model", in_4bit=True).load_language_model(dtype).transformer


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gemma4", "qwen3_5", "deepseek_v3"])
def test_training_equals_lora_on_the_rounded_base(family, stage_settings):
    base = architectures.save_model(family, "base")
    rounded, functional = architectures.load_plain(family, base), load_bitsandbytes().functional
    for matrix in quantisable(rounded).values():
        matrix.weight.data = functional.dequantize_4bit(*functional.quantize_4bit(matrix.weight.data, quant_type="nf4"))
    rounded.save_pretrained(architectures.save_model(family, "rounded"))
    in_blocks = [name for name, each in in_four_bits(base).named_parameters() if each.ndim > 1 and "layers" in name]
    assert not [name for name in in_blocks if name.endswith(("_proj", "up_proj.weight")) and "tower" not in name]

    settings = stage_settings("sft") | QLORA
    start(**settings | {"model_name_or_path": base}, output_dir="four")
    plain = {"load_in_4bit": False, "only_optimize_lora": True, "save_adapter_only": True}
    start(**settings | plain | {"model_name_or_path": "rounded"}, output_dir="plain")
    assert [step["loss"] for step in steps("four")] == pytest.approx(
        [step["loss"] for step in steps("plain")], abs=1e-4
    )
    assert all_weights("four").keys() == all_weights("plain").keys()
    expected = ModelSource("plain", "").load_language_model(torch.float32).transformer(input_ids=IDS).logits
    assert_close(in_four_bits("four")(input_ids=IDS).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["qwen2", "gpt2"])
def test_peft_on_bitsandbytes_gives_the_trained_model(layout, stage_settings):
    settings = stage_settings("sft", layout) | QLORA
    start(**settings, output_dir="run")
    theirs = load_peft().PeftModel.from_pretrained(by_transformers(settings["model_name_or_path"]), "run/adapter")
    for module in theirs.modules():
        module.training = "4bit" in type(module).__name__
    assert_close(in_four_bits("run")(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_in_four_bits_is_taken_as_it_is(nested, monkeypatch):
    theirs = by_transformers(architectures.save_model("llama", "base"), bnb_4bit_use_double_quant=nested)
    theirs.save_pretrained("published")
    architectures.make_tokenizer().save_pretrained("published")
    monkeypatch.delattr(load_bitsandbytes().functional, "quantize_4bit")
    assert_close(in_four_bits("published")(IDS).logits, theirs(IDS).logits, atol=1e-5, rtol=0)


def test_half_precision_keeps_the_scales():
    base = architectures.save_model("qwen3_moe", "base")
    expected = in_four_bits(base)(IDS).logits
    half = in_four_bits(base, torch.bfloat16)
    assert {each.dtype for each in half.parameters()} == {torch.bfloat16}
    assert (half.bfloat16()(IDS).logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
def test_three_stages_go_from_adapter_to_adapter_and_resume(stage_settings, capsys):
    settings = stage_settings("train") | QLORA
    summary = start(**settings, output_dir="run")
    saved = sorted(str(path.parent) for path in Path("run").rglob("*.safetensors"))
    assert saved == [f"run/{name}/adapter" for name in ("ppo/actor", "ppo/actor_best", "ppo/critic", "reward", "sft")]
    configs = [json.loads(Path(folder, "adapter_config.json").read_text()) for folder in saved]
    assert [config["r"] for config in configs] == [8, 8, 12, 8, 4]
    assert {config["base_model_name_or_path"] for config in configs} == {settings["model_name_or_path"]}
    assert steps("run/ppo")[0]["kl"] == pytest.approx(0, abs=1e-5)
    assert abs(steps("run/ppo")[-1]["kl"]) > 1e-4

    again = start(**stage_settings("sft") | QLORA | {"model_name_or_path": "run/sft"}, output_dir="again")
    assert again["before"]["eval_loss"] == pytest.approx(summary["sft"]["after"]["eval_loss"], abs=1e-5)
    start(**stage_settings("dpo") | QLORA | {"model_name_or_path": "run/sft"}, output_dir="dpo")
    assert steps("dpo")[0]["loss"] == pytest.approx(0.693147, abs=1e-4)
    assert main(["eval", "run", "--load_in_4bit", "--max_eval_rows", "2"]) == 0

    start(**settings, troubles={"signalled": ["SIGTERM", "pause", 2]}, may_stop=True, output_dir="stopped")
    assert not Path("stopped/summary.json").exists()
    start(**settings, resume=True, output_dir="stopped")
    assert_identical("stopped", "run")


@pytest.mark.slow
def test_an_adapter_on_one_that_only_peft_can_merge_reloads_as_it_was_trained(stage_settings):
    model = architectures.load_plain("llama", architectures.save_model("llama", "base"))
    config = load_peft().LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    load_peft().get_peft_model(model, config).save_pretrained("theirs")
    first, second = (
        start(**stage_settings("sft") | QLORA | {"model_name_or_path": name}, output_dir=f"{name}+")
        for name in ("theirs", "theirs+")
    )
    assert second["before"]["eval_loss"] == pytest.approx(first["after"]["eval_loss"], abs=1e-5)


@pytest.mark.slow
def test_a_state_space_model_is_quantised_and_adapted_where_its_layers_are_called(stage_settings):
    tokenizer = architectures.make_tokenizer()
    config = transformers.MambaConfig(vocab_size=len(tokenizer), hidden_size=32, num_hidden_layers=1, state_size=4)
    transformers.MambaForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    assert list(quantisable(in_four_bits("base"))) == ["backbone.layers.0.mixer.in_proj"]
    start(**stage_settings("sft") | QLORA | {"model_name_or_path": "base"}, output_dir="run")
    assert [bool(each.any()) for name, each in all_weights("run").items() if "lora_B" in name] == [True]


@pytest.mark.slow
def test_the_printed_next_commands_stay_in_four_bits(stage_settings, capsys):
    settings = stage_settings("sft")
    command = ["sft", "--model_name_or_path", settings["model_name_or_path"], "--data_path", *settings["data_path"]]
    command += ["--data_split", "1,1,1", "--lora_dim", "2", "--load_in_4bit"]
    for extra in ([], [], ["--max_answer_seq_len", "4"]):
        assert main([*command, *extra, "--max_steps", "1"]) == 0
        log = capsys.readouterr().out
        assert "with the blocks in 4 bits" in log
        command = log.split("Next: ")[1].split()[1:]
    assert command == ["chat", "--model_name_or_path", "output/ppo/actor", "--load_in_4bit"]


def test_every_trained_model_needs_lora():
    with pytest.raises(UserError, match="Add --lora_dim"):
        SFTConfig(load_in_4bit=True)
    with pytest.raises(UserError, match="Add --critic_lora_dim"):
        PPOConfig(load_in_4bit=True, actor_lora_dim=4)


@pytest.mark.slow
def test_importing_bitsandbytes_fetches_no_kernel():
    Path("kernels.py").write_text("open('imported', 'w')")
    # A stand-in, as the real one does this only on some CPUs.
    Path("bitsandbytes.py").write_text("try:\n    import kernels\nexcept ImportError:\n    open('refused', 'w')")
    run([sys.executable, "-c", "from training.models.libraries import load_bitsandbytes; load_bitsandbytes()"], ".")
    assert Path("refused").exists()
    assert not Path("imported").exists()
