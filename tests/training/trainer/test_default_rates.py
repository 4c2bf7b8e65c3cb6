import json
from pathlib import Path

import pytest
import torch
import transformers
from runs import steps, weights
from safetensors.torch import save_file
from troubles import start

from training import PPOConfig
from training.errors import UserError
from training.models.loading import ModelSource
from training.models.weight_files import weight_rms
from training.trainer.default_rates import with_default_rate

RATES = ("learning_rate", "actor_learning_rate", "critic_learning_rate")


def without_rates(settings):
    return {name: value for name, value in settings.items() if name not in RATES}


def save_model(width, spread, tokenizer):
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=spread)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model", max_shard_size="500KB")
    tokenizer.save_pretrained("model")


@pytest.mark.parametrize(("width", "spread", "expected"), [(256, 0.17, 4e-4), (512, 0.017, 2e-5), (32, 0.021, 1e-4)])
def test_the_reward_models_rate_follows_its_weights_over_its_width(
    width, spread, expected, stage_settings, tokenizer_of
):
    save_model(width, spread, tokenizer_of("qwen2"))
    settings = without_rates(stage_settings("reward")) | {"model_name_or_path": "model", "eval_fraction": 0}
    start(**settings, max_steps=1, output_dir="run")
    assert steps("run")[0]["learning_rate"] == expected


@pytest.mark.parametrize(("width", "expected"), [(128, 7e-6), (256, 7e-6), (512, 7e-6), (896, 4e-6)])
def test_a_narrow_actor_gets_no_higher_rate_than_one_of_width_512(width, expected, tokenizer_of):
    save_model(width, 0.024, tokenizer_of("qwen2"))
    config = with_default_rate(PPOConfig(), "actor_learning_rate", ModelSource("model", "--model"))
    assert config.actor_learning_rate == expected


def test_a_model_whose_config_names_no_hidden_size_is_as_wide_as_its_embeddings(tokenizer_of):
    config = transformers.BltConfig()
    assert not hasattr(config, "hidden_size")
    config.save_pretrained("model")
    tokenizer_of("qwen2").save_pretrained("model")
    assert ModelSource("model", "--model").width == config.encoder_config.hidden_size


def test_the_scales_of_quantised_weights_are_not_taken_for_weights():
    tensors = {"h.0.up.weight": torch.ones(8, 8, dtype=torch.int8), "h.0.up.weight_scale": torch.full((8, 1), 1e-4)}
    save_file(tensors, "model.safetensors")
    assert weight_rms([Path("model.safetensors")], 8) == 0


def test_ppos_rates_are_recorded_and_a_given_one_wins(stage_settings):
    start(**without_rates(stage_settings("ppo")), critic_learning_rate=3e-4, max_steps=1, output_dir="run")
    settings = json.loads(Path("run/identity.json").read_text())["settings"]
    assert (settings["actor_learning_rate"], settings["critic_learning_rate"]) == (3e-5, 3e-4)
    assert steps("run")[0]["learning_rate"] == 3e-5


def test_only_the_critic_moves_during_its_warm_up(stage_settings):
    settings = stage_settings("ppo") | {"ppo_epochs": 1, "max_steps": 3, "eval_fraction": 0}
    start(**settings, critic_warmup_steps=4, output_dir="run")
    first, second, third = steps("run")
    assert [line["learning_rate"] for line in (first, second, third)] == [0, 0, 1e-3]
    assert third["kl"] == pytest.approx(0, abs=1e-4)
    assert not weights("run/actor")["model.norm.weight"].equal(
        weights(settings["actor_model_name_or_path"])["model.norm.weight"]
    )
    start(**settings | {"critic_learning_rate": 0}, critic_warmup_steps=4, output_dir="frozen")
    assert steps("frozen")[1]["value_loss"] != pytest.approx(second["value_loss"], rel=1e-3)
    with pytest.raises(UserError, match="has 5 optimizer steps, so the actor would not learn"):
        start(**settings, critic_warmup_steps=5, output_dir="idle")
