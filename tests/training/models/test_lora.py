"""LoRA in one process."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from runs import assert_identical, steps, weights
from torch.testing import assert_close
from troubles import start

from data_utils import create_prompt_dataset
from training.errors import UserError
from training.models import blocks
from training.models.loading import ModelSource

ALONE = {"lora_dim": 4, "lora_learning_rate": 1e-2, "only_optimize_lora": True}
IDS = torch.stack([tiny.random_ids(12, seed) for seed in range(3)])


def changed(folder, source):
    ours, before = weights(folder), weights(source)
    assert ours.keys() == before.keys()
    return {name for name in ours if not ours[name].equal(before[name])}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gpt2", "llama", "opt", "bloom"])
def test_the_default_fits_any_layout_and_the_adapter_equals_the_merged_model(layout, stage_settings):
    settings = stage_settings("sft", layout)
    source = settings["model_name_or_path"]
    summary = start(**settings, **ALONE, output_dir="run")
    assert summary["after"]["eval_loss"] < summary["before"]["eval_loss"]
    assert steps("run")[0]["learning_rate"] == 1e-2
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    in_blocks = {each for block in blocks.blocks_of(base) for each in block.parameters() if each.ndim == 2}
    assert changed("run", source) == {name for name, each in base.named_parameters() if each in in_blocks}

    moved = shutil.move("run", "moved")
    merged = transformers.AutoModelForCausalLM.from_pretrained(moved)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(f"{moved}/adapter")
    assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-5, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(f"{moved}/adapter").chat_template
    again = start(**settings | {"model_name_or_path": moved}, output_dir="again", max_steps=1)
    assert again["before"]["eval_loss"] == pytest.approx(summary["after"]["eval_loss"], abs=1e-5)


def test_a_filter_picks_layers_and_the_rest_trains_unless_lora_is_alone(stage_settings):
    settings = stage_settings("sft") | {"lora_dim": 4, "lora_module_name": "layers.1.mlp"}
    source = settings["model_name_or_path"]
    start(**settings, only_optimize_lora=True, data_order="d3", output_dir="alone")
    assert changed("alone", source) == {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    start(**settings, lora_learning_rate=0, output_dir="rest")
    assert changed("rest", source) == weights(source).keys() - changed("alone", source)
    assert not Path("rest/adapter").exists()


@pytest.mark.parametrize("stage", ["sft", "train"])
def test_a_filter_that_matches_nothing_lists_the_candidates(stage, stage_settings):
    flag = "lora" if stage == "sft" else "critic_lora"
    with pytest.raises(UserError, match=rf"--{flag}_module_name decoder.layers. is in .* transformer.h.N.attn.c_attn,"):
        start(
            **stage_settings(stage, "gpt2"),
            **{f"{flag}_dim": 2, f"{flag}_module_name": "decoder.layers."},
            output_dir="run",
        )
    assert not Path("run").exists()


@pytest.mark.parametrize("layout", ["gpt2", "qwen2"])
def test_a_lora_only_reward_model_trains_its_head_and_scores_the_same_merged_or_not(layout, stage_settings):
    settings = stage_settings("reward", layout) | ALONE | {"eval_fraction": 0.3}
    summary = start(**settings, output_dir="run")
    assert weights("run")["score.weight"].abs().min() > 0
    base = transformers.AutoModelForSequenceClassification.from_pretrained(settings["model_name_or_path"], num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    paths = settings["data_path"]
    _, rows = create_prompt_dataset(-1, paths, "1,1,1", None, 2, 1234, tokenizer, 512, eval_fraction=0.3)
    merged, sides = transformers.AutoModelForSequenceClassification.from_pretrained("run"), ("chosen", "rejected")
    for model in (merged, peft.PeftModel.from_pretrained(base, "run/adapter")):
        scores = torch.tensor([[model(row[side][None]).logits.item() for side in sides] for row in rows])
        loss = -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).mean()
        assert loss.item() == pytest.approx(summary["after"]["eval_loss"], abs=1e-5)
    stored = json.loads(Path("run/adapter/d3rlhf.json").read_text())
    assert stored == {"format_version": 1, "score_offset": pytest.approx(scores.mean().item(), abs=1e-5)}


@pytest.mark.slow
def test_a_lora_only_actor_is_its_own_reference(stage_settings, monkeypatch):
    settings = stage_settings("ppo") | {"only_optimize_lora": True, "enable_ema": True}
    settings |= {"actor_lora_dim": 4, "critic_lora_dim": 4, "actor_lora_learning_rate": 1e-2}
    loads, load = [], ModelSource.load_language_model
    monkeypatch.setattr(
        ModelSource, "load_language_model", lambda *given, **more: loads.append(1) or load(*given, **more)
    )
    start(**settings, output_dir="own")
    assert len(loads) == 1
    assert abs(steps("own")[1]["kl"]) > 1e-2
    assert "score.weight" in changed("own/critic", settings["critic_model_name_or_path"])

    monkeypatch.setattr("training.PPOConfig.actor_is_own_reference", False)
    start(**settings, output_dir="copied")
    assert len(loads) == 3
    assert_identical("own", "copied")


@pytest.mark.slow
def test_only_the_last_stage_saves_an_adapter_alone_and_it_is_no_input(stage_settings):
    start(**stage_settings("train"), **ALONE, save_adapter_only=True, max_steps=1, output_dir="run")
    assert Path("run/sft/model.safetensors").exists()
    assert [path.name for path in Path("run/ppo/actor").iterdir()] == ["adapter"]
    with pytest.raises(UserError, match="holds only a LoRA adapter"):
        start(**stage_settings("sft") | {"model_name_or_path": "run/ppo/actor"}, output_dir="next")
