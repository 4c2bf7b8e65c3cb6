"""The memory estimate's counts and advice, and the recipes that quote it. `benchmarks/memory.py` measures peaks."""

import re
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import architectures
import pytest
import torch
import transformers
from runs import ROOT
from troubles import start

from training import SFTConfig, TrainConfig
from training.cli.settings import resolve
from training.config.commands import stage_configs
from training.engine.trained_model import TrainedModel
from training.models.loading import ModelSource
from training.trainer.memory import budget
from training.trainer.memory.estimate import RunPlan, estimate
from training.trainer.memory.layouts import layouts
from training.trainer.trainee import Trainee


def shape(kind, width, inner, blocks, heads, key_heads, vocabulary, tied=False):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": vocabulary}
    return kind(**sizes, num_attention_heads=heads, num_key_value_heads=key_heads, tie_word_embeddings=tied)


# Each model's sizes, its billions of parameters, and whether the recipe's rollouts gather it whole.
RECIPES = {
    "1b": (shape(transformers.LlamaConfig, 2048, 8192, 16, 32, 8, 128256, tied=True), 1.24, True),
    "7b": (shape(transformers.Qwen2Config, 3584, 18944, 28, 28, 4, 152064), 7.62, True),
    "70b": (shape(transformers.LlamaConfig, 8192, 28672, 80, 64, 8, 128256), 70.55, False),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_loads_quotes_its_estimate_and_leaves_room(name):
    path, (sizes, billions, gathers_whole) = ROOT / f"launch/actor_{name}.yaml", RECIPES[name]
    sft, reward, ppo = stage_configs(resolve(TrainConfig, [path], {"data_path": ["pairs.jsonl"]}))
    gpus, gigabytes = map(int, re.search(r"(\d+) GPUs? of (\d+) GB", path.read_text()).groups())
    with torch.device("meta"):
        causal = transformers.AutoModelForCausalLM.from_config(sizes)
        scorer = transformers.AutoModelForSequenceClassification.from_config(sizes)
    assert causal.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)

    def model(config, prefix="", frozen_copy=False):
        source = SimpleNamespace(saved_dtype=lambda dtype: dtype, outline=lambda scalar: scorer if scalar else causal)
        return Trainee(config, prefix).plan(source, frozen_copy)

    def needs(models, rows, length, **more):
        plan = RunPlan(models, 2, gpus, 1, rows * length, on_gpu=True, **more)
        return round((estimate(plan).device.total() + budget.GPU_RUNTIME_BYTES) / 1e9)

    length = int(re.search(r"with (\d+) tokens in every row", path.read_text())[1])
    rows = sft.per_device_train_batch_size
    four = (model(ppo, "actor_", not ppo.actor_is_own_reference), model(ppo, "critic_", True))
    rollouts = {
        "cache_slots": ppo.per_device_generation_batch_size,
        "cache_length": length,
        "gathers_whole": gathers_whole,
    }
    found = [
        needs((model(sft),), rows, length),
        needs((model(reward),), 2 * rows, length),
        needs(four, ppo.per_device_training_batch_size, length, **rollouts),
    ]
    assert "sft {}, reward {}, ppo {}\n".format(*found) in path.read_text(), found
    assert max(found) <= 0.8 * gigabytes


@pytest.mark.parametrize(
    "changes", [{}, {"lora_dim": 3}, {"lora_dim": 3, "only_optimize_lora": True, "lora_module_name": "mlp"}]
)
@pytest.mark.parametrize("layout", ["gpt2", "llama", "gemma4_moe"])
def test_weights_gradients_and_adams_state_are_counted_as_they_are_held(layout, changes, stage_settings, monkeypatch):
    estimates, held, step = [], {}, TrainedModel.step
    monkeypatch.setattr(budget, "estimate", lambda plan: estimates.append(estimate(plan)) or estimates[-1])

    def measuring(self, *arguments):
        held["gradients"] = sum(each.grad.nbytes for each in self.model.parameters() if each.grad is not None)
        applied = step(self, *arguments)
        held["weights"] = sum(each.nbytes for each in self.model.parameters())
        held["optimizer"] = sum(2 * state["exp_avg"].nbytes for state in self.engine.optimizer.state.values())
        return applied

    monkeypatch.setattr(TrainedModel, "step", measuring)
    if layout in architectures.ARCHITECTURES:
        settings = stage_settings("sft") | {"model_name_or_path": architectures.save_model(layout, "model")}
    else:
        settings = stage_settings("sft", layout)
    start(**settings, **changes, max_steps=1, output_dir="run")
    assert {name: estimates[0].device[name] for name in held} == held


@pytest.mark.parametrize(
    ("name", "blocks", "cached", "inner"),
    [
        ("gemma4", 4, 2 * 2 * 2 * (8 + 16), (48 + 96) // 2),  # two blocks have MLPs twice as wide
        ("gemma4_moe", 2, 2 * (2 * 8 + 16), 48 + 2 * (16 + 32)),
        ("qwen3_5_moe", 2, 2 * 2 * 16, 16 + 2 * (16 + 32)),
        ("mistral3", 2, 2 * 2 * 2 * 16, 48),
    ],
)
def test_blocks_that_differ_are_each_counted_and_towers_are_not(name, blocks, cached, inner):
    source = ModelSource(architectures.save_model(name, "model"), "--model")
    outline = Trainee(SFTConfig(data_path=["pairs.jsonl"])).plan(source).outline
    assert (outline.blocks, outline.cached_width, outline.inner_width) == (blocks, cached, inner)


def test_a_run_that_will_not_fit_is_told_which_flags_help(stage_settings, caplog, monkeypatch):
    monkeypatch.setattr(budget, "_runtime_bytes", lambda device: 0)  # or the libraries would dwarf a tiny model
    with caplog.at_level("INFO", "training"):
        start(**stage_settings("ppo"), max_steps=1, output_dir="roomy")
        assert "memory per rank: about" in caplog.text
        assert "not fit" not in caplog.text
        start(
            **stage_settings("ppo"),
            critic_gradient_checkpointing=True,
            max_steps=1,
            output_dir="run",
            troubles={"no_room": ()},
        )
    (warning,) = (message for message in caplog.messages if "will probably not fit" in message)
    assert "half the --per_device_training_batch_size with twice the accumulation" in warning
    assert "--data_order" not in warning
    assert "zero_stage 3" not in warning  # one rank gains nothing by it


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (2_048, "--zero_stage 1"),
        (16_384, "--zero_stage 3 --sequence_parallel_size 2 with 2 times the accumulation"),
        (262_144, "--zero_stage 2 --gradient_checkpointing --sequence_parallel_size 4 with 4 times the accumulation"),
    ],
)
def test_the_cheapest_layout_that_fits_is_suggested(tokens, expected, caplog, monkeypatch):
    with torch.device("meta"):
        causal = transformers.AutoModelForCausalLM.from_config(RECIPES["7b"][0])
    source = SimpleNamespace(saved_dtype=lambda dtype: dtype, outline=lambda scalar: causal)
    plan = RunPlan((Trainee(SFTConfig()).plan(source),), 2, 8, 1, tokens)
    ranks = SimpleNamespace(device=torch.device("cuda"), each=lambda action: [action()], any=bool)
    monkeypatch.setattr(budget, "capacity", lambda device: 96e9)
    budget.settle_memory(plan, ranks, "--per_device_train_batch_size")
    assert f"On these ranks, {expected} should." in caplog.text


@pytest.mark.parametrize("now", [{}, {"sequence_size": 2}, {"pipeline_size": 4}, {"tensor_size": 2}])
def test_every_layout_keeps_the_global_batch(now):
    def replicas(plan):
        return 8 // (plan.tensor_size * plan.pipeline_size * plan.sequence_size)

    with torch.device("meta"):
        causal = transformers.AutoModelForCausalLM.from_config(RECIPES["7b"][0])
    source = SimpleNamespace(saved_dtype=lambda dtype: dtype, outline=lambda scalar: causal)
    plan = replace(RunPlan((Trainee(SFTConfig()).plan(source),), 2, 8, 1, 512), **now)
    plan = replace(plan, replicas=8 // (plan.tensor_size * plan.pipeline_size))
    found = set()
    for flags, other in layouts(plan):
        (factor,) = re.findall(r"with (\S+) times the accumulation", flags) or ["1"]
        found.add(Fraction(factor) * replicas(other))
    assert found == {replicas(plan)}


@pytest.mark.parametrize(
    ("family", "d3", "expected"),
    [
        ("llama", {}, {"pipeline", "sequence"}),
        ("gpt2", {}, {"pipeline", "sequence"}),
        ("llama", {"probes": "d3"}, {"pipeline", "sequence"}),
        ("llama", {"probes": "d3", "orders_batches": True}, set()),
        ("bloom", {}, {"pipeline"}),
        ("qwen3_5_text", {}, {"pipeline"}),
    ],
)
def test_no_layout_is_suggested_that_the_run_would_refuse(family, d3, expected):
    with torch.device("meta"):
        causal = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    source = SimpleNamespace(saved_dtype=lambda dtype: dtype, outline=lambda scalar: causal)
    plan = RunPlan((Trainee(SFTConfig()).plan(source),), 2, 2, 1, 512, **d3)
    assert set(re.findall(r"--(\w+)_parallel_size", " ".join(flags for flags, _ in layouts(plan)))) == expected
