"""Experts, token rows, an adapter as the start and a base in four bits under ZeRO, each held against one rank."""

import architectures
import pytest
import torch
from runs import assert_equal_but_for_rounding, launch
from troubles import start

from training.models.libraries import load_peft

pytestmark = pytest.mark.slow

LORA = {"lora_dim": 2, "learning_rate": 1e-2, "only_optimize_lora": True, "max_steps": 2}
Z3 = {"zero_stage": 3}
# The stage, the start, what the run is, and how it is spread over the ranks.
RUNS = {
    "rows_and_experts": ("train", "base", LORA, Z3 | {"troubles": {"no_room": []}}),
    "from_adapter": ("reward", "first", LORA, Z3 | {"gradient_checkpointing": True}),
    "from_dora": ("dpo", "dora", LORA, Z3),
    "four_bits_3": ("train", "first", LORA | {"load_in_4bit": True}, Z3),
    "four_bits_2": ("sft", "base", LORA | {"load_in_4bit": True}, {"zero_stage": 2, "offload": True}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stage_settings):
    folder = tmp_path_factory.mktemp("two")
    base = architectures.save_model("qwen3_moe", folder / "base")
    model = architectures.load_plain("qwen3_moe", base)
    model.get_input_embeddings().weight.data[architectures.make_tokenizer().convert_tokens_to_ids("<|im_start|>")] = 0
    model.save_pretrained(base)
    torch.manual_seed(0)
    config = load_peft().LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    load_peft().get_peft_model(model, config).save_pretrained(folder / "dora")
    first = {"model_name_or_path": base, "output_dir": str(folder / "first"), "save_adapter_only": True}
    start(**stage_settings("sft") | LORA | first)
    jobs = []
    for name, (stage, source, what, how) in RUNS.items():
        what = what | {"model_name_or_path": str(folder / source)}
        start(**stage_settings(stage) | what, output_dir=str(folder / f"{name}-alone"))
        own = {"output_dir": str(folder / name), "data_output_path": str(folder / "cache")}
        jobs.append(stage_settings(stage, ranks=2) | what | how | own)
    launch(folder, {"runs": jobs})
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_equal_one(name, folder):
    assert b"trainable_tokens" in (folder / "first/adapter/adapter_model.safetensors").read_bytes()
    assert_equal_but_for_rounding(folder / name, folder / f"{name}-alone")
