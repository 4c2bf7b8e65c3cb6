"""LoRA in one process."""

import json
import shutil
from pathlib import Path

import architectures
import peft
import pytest
import tiny
import torch
import transformers
from runs import assert_identical, flags, steps, weights
from safetensors.torch import load_file
from torch.testing import assert_close
from troubles import start

from data_utils import create_prompt_dataset
from training.cli import main
from training.errors import UserError
from training.models import blocks
from training.models.loading import ModelSource
from training.objectives.reward import head_gain
from training.trainer.rl import models as rl_models

ALONE = {"lora_dim": 4, "learning_rate": 1e-2, "only_optimize_lora": True}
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
    summary = start(**settings | ALONE, output_dir="run")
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
    stored = json.loads(Path("run/adapter/d3rlhf.json").read_text())
    assert stored == merged.config.d3rlhf
    for model in (merged, peft.PeftModel.from_pretrained(base, "run/adapter")):
        scores = torch.tensor([[model(row[side][None]).logits.item() for side in sides] for row in rows])
        loss = -torch.nn.functional.logsigmoid((scores[:, 0] - scores[:, 1]) * stored["logit_scale"]).mean()
        assert loss.item() == pytest.approx(summary["after"]["eval_loss"], abs=1e-5)
        assert scores.mean().item() == pytest.approx(stored["score_offset"], abs=1e-5)
        assert scores.std(correction=0).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_a_lora_only_actor_is_its_own_reference(stage_settings, monkeypatch):
    settings = stage_settings("ppo") | {"only_optimize_lora": True, "enable_ema": True}
    settings |= {"actor_lora_dim": 4, "critic_lora_dim": 4, "actor_learning_rate": 1e-2}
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
def test_an_actor_that_trains_more_than_lora_shares_its_frozen_matrices_with_the_reference(stage_settings, monkeypatch):
    settings, pairs, share = stage_settings("ppo") | {"actor_lora_dim": 4}, [], rl_models.share_frozen
    monkeypatch.setattr(rl_models, "share_frozen", lambda *models: pairs.append(models) or share(*models))
    start(**settings, output_dir="shared")
    ((reference, actor),) = pairs
    own = {each.data_ptr() for each in actor.parameters()}
    shared = {name for name, each in reference.named_parameters() if each.data_ptr() in own}
    assert shared == {name for name, _ in reference.named_parameters() if name.endswith("_proj.weight")}
    monkeypatch.setattr(rl_models, "share_frozen", lambda *_: None)
    start(**settings, output_dir="copied")
    assert_identical("shared", "copied")


def command(stage_settings, stage, words, model=None):
    settings = stage_settings(stage)
    source = "actor_model_name_or_path" if stage == "ppo" else "model_name_or_path"
    kept = {name: settings[name] for name in settings if name.endswith(("_or_path", "_seq_len", "_output_path"))}
    kept |= {"data_path": settings["data_path"][0], "max_steps": 1, "max_eval_rows": 2, "output_dir": "run"}
    return [stage, *flags(**kept | ({source: model} if model else {})), *words.split()]


@pytest.mark.parametrize(
    ("stage", "words", "rate"),
    [
        ("sft", "--lora_dim 4", 5e-4),
        ("sft", "--lora_dim 4 --learning_rate 5e-5", 5e-5),  # given, though it is the default
        ("dpo", "--lora_dim 4 --learning_rate 5e-6", 5e-6),
        ("dpo", "--lora_dim 4 --lora_learning_rate 2e-5", 2e-5),
        ("reward", "--lora_dim 4 --learning_rate 1e-4", 1e-4),
        ("reward", "--lora_dim 4 --learning_rate 1e-4 --lora_learning_rate 2e-5", 2e-5),
        ("ppo", "--actor_lora_dim 4 --actor_learning_rate 3e-6", 3e-6),
    ],
)
def test_a_given_rate_is_loras_if_that_trains_alone_and_the_runs_config_repeats_it(stage, words, rate, stage_settings):
    assert main(command(stage_settings, stage, f"{words} --only_optimize_lora")) == 0
    assert main([stage, "--config", "run/config.yaml", "--output_dir", "again"]) == 0
    assert [steps(folder)[0]["learning_rate"] for folder in ("run", "again")] == [rate] * 2
    # Adam's first step moves a weight by its rate. A reward model's head starts at 0, and holds LoRA's gradient back.
    saved = load_file(next(Path("run").rglob("adapter_model.safetensors")))
    moved = max(
        values.abs().max() for name, values in saved.items() if ("score" if stage == "reward" else "_B") in name
    )
    if stage == "reward":  # the saved head is divided by the scores' spread
        moved *= json.loads(Path("run/adapter/d3rlhf.json").read_text())["logit_scale"] / head_gain(32)
    assert moved == pytest.approx(1e-4 if stage == "reward" else rate, rel=0.01)


@pytest.mark.parametrize(("stage", "prefix"), [("sft", ""), ("dpo", ""), ("ppo", "actor_"), ("train", "actor_")])
def test_a_rate_that_would_move_nothing_is_refused(stage, prefix, stage_settings, capsys):
    words = f"--{prefix}lora_dim 4 --only_optimize_lora --{prefix}learning_rate 1e-5 --{prefix}lora_learning_rate 1e-3"
    assert main(command(stage_settings, stage, words)) != 0
    assert f"--{prefix}learning_rate 1e-05 would have no effect" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize("given", ["q_proj,v_proj", "q_proj v_proj", "q_proj, v_proj --lora_module_name v_proj"])
def test_targets_are_separated_by_commas_or_spaces(given, stage_settings, capsys):
    assert main(command(stage_settings, "sft", f"--lora_dim 2 --only_optimize_lora --lora_module_name {given}")) == 0
    assert "trains LoRA of rank 2 on q_proj, v_proj (" in capsys.readouterr().out
    names = changed("run", stage_settings("sft")["model_name_or_path"])
    assert {name.split(".")[-2] for name in names} == {"q_proj", "v_proj"}


@pytest.mark.slow
@pytest.mark.parametrize("own_rate", [{}, {"lora_learning_rate": 2e-3}])
def test_a_pipeline_that_the_first_release_began_keeps_its_rates_and_layers(own_rate, stage_settings, monkeypatch):
    """Its identities are today's without the revision."""
    settings = stage_settings("train") | {"lora_dim": 2, "only_optimize_lora": True, "max_steps": 2} | own_rate
    settings |= {"model_name_or_path": architectures.save_model("qwen3_moe", "base"), "output_dir": "run"}
    with monkeypatch.context() as then:
        then.setattr("training.checkpoint.identity.LORA_REVISION", 1)
        start(**settings, troubles={"signalled": ["SIGTERM", "pause", 1]}, may_stop=True)
    assert not Path("run/reward").exists()
    for path in (Path("run/identity.json"), Path("run/sft/identity.json")):
        path.write_text(
            json.dumps({key: each for key, each in json.loads(path.read_text()).items() if key != "lora_revision"})
        )
    start(**settings, resume=True)
    assert main(["sft", "--config", "run/sft/config.yaml", "--output_dir", "again"]) == 0
    rates = {steps(folder)[0]["learning_rate"] for folder in ("run/sft", "run/reward", "again")}
    assert rates == {own_rate.get("lora_learning_rate", 5e-4)}
    assert not [name for name in load_file("run/ppo/actor/adapter/adapter_model.safetensors") if "experts" in name]


def test_d3_with_lora_on_experts_alone_is_explained(stage_settings):
    settings = stage_settings("sft") | ALONE | {"model_name_or_path": architectures.save_model("qwen3_moe", "base")}
    with pytest.raises(UserError, match="only experts train"):
        start(**settings, lora_module_name="experts", d3_solver="balanced", output_dir="run")


def test_each_target_must_match(stage_settings):
    with pytest.raises(UserError, match="k_poj is in the name of no"):
        start(**stage_settings("sft"), lora_dim=2, lora_module_name="q_proj k_poj", output_dir="run")


def test_without_the_freezing_flag_the_log_names_what_else_trains_and_experts_have_lora(stage_settings, capsys):
    model = architectures.save_model("qwen3_moe", "base")
    assert main(command(stage_settings, "sft", "--lora_dim 2 --lora_learning_rate 0", model)) == 0
    log = capsys.readouterr().out
    assert "o_proj, each expert's down_proj, each expert's gate_up_proj (" in log
    assert "in full, at 5e-05: embed_tokens, norms, gate, lm_head (" in log
    assert "--only_optimize_lora freezes those" in log
    assert not [name for name in changed("run", model) if "_proj" in name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [(name, None) for name in (*architectures.MIXTURES, "gemma3", "gemma4", "mistral3")]
    + [("mixtral", "w1,w2,w3"), ("deepseek_v3", "gate_proj up_proj down_proj"), ("gpt_oss", "down_proj")],
)
def test_every_expert_is_adapted_and_peft_gives_the_trained_model(family, targets, stage_settings):
    model = architectures.save_model(family, "base")
    settings = stage_settings("sft") | ALONE | {"model_name_or_path": model, "max_steps": 2}
    summary = start(**settings, lora_module_name=targets, output_dir="run")
    base, merged = (architectures.load_plain(family, folder) for folder in (model, "run"))
    moved = {name: each != merged.get_parameter(name) for name, each in base.named_parameters()}
    stacks = [name for name in moved if ".experts." in name and name.endswith("down_proj" if targets else "_proj")]
    assert bool(stacks) == (family in architectures.MIXTURES)
    assert all(moved[name].flatten(1).any(dim=1).all() for name in stacks)
    assert not [name for name in moved if moved[name].any() and any(tower in name for tower in architectures.TOWERS)]
    adapted = peft.PeftModel.from_pretrained(base, "run/adapter")
    assert_close(adapted(input_ids=IDS).logits, merged(input_ids=IDS).logits, atol=1e-4, rtol=0)
    again = start(**settings | {"model_name_or_path": "run/adapter", "max_steps": 1}, output_dir="again")
    assert again["before"]["eval_loss"] == pytest.approx(summary["after"]["eval_loss"], abs=1e-5)
