"""What the configs refuse, and how `train` shares its settings out among the stages."""

import pytest

from training import PPOConfig, SFTConfig, TrainConfig
from training.algorithms.tables import ADVANTAGE_ESTIMATORS
from training.config.commands import stage_configs
from training.config.evaluation import EvalConfig
from training.config.files import read_settings, settings_as_yaml
from training.errors import UserError
from training.folders.ownership import model_folders


def test_train_gives_each_stage_the_flags_that_it_can_use():
    given = {"actor_zero_stage": 2, "offload": True, "lora_dim": 4, "critic_lora_dim": 0, "lora_module_name": "h."}
    sft, _, ppo = stage_configs(TrainConfig(**given, gradient_checkpointing=True))
    assert (sft.offload, ppo.offload, ppo.critic_gradient_checkpointing) == (False, True, True)
    assert (sft.lora_dim, ppo.actor_lora_dim, ppo.actor_lora_module_name, ppo.critic_lora_dim) == (4, 4, "h.", 0)


def test_train_hands_its_settings_to_the_stages():
    config = TrainConfig(per_device_train_batch_size=8, zero_stage=2, critic_zero_stage=0, max_steps=9, ppo_max_steps=3)
    sft, reward, ppo = stage_configs(config)
    assert (sft.max_steps, reward.max_steps, ppo.max_steps) == (9, 9, 3)
    assert (reward.zero_stage, ppo.actor_zero_stage, ppo.critic_zero_stage) == (2, 2, 0)
    assert ppo.per_device_generation_batch_size == ppo.per_device_training_batch_size == 8
    assert reward.model_name_or_path == ppo.actor_model_name_or_path == sft.output_dir == "output/sft"


@pytest.mark.parametrize(
    ("kind", "name", "value", "needed"),
    [
        (SFTConfig, "dedup_schedule", True, "dedup"),
        (SFTConfig, "tensorboard_path", "logs", "enable_tensorboard"),
        (PPOConfig, "release_inference_cache", True, "enable_hybrid_engine"),
        (PPOConfig, "unsupervised_dataset_config_name", "en", "unsupervised_dataset_name"),
        (PPOConfig, "unsup_coef", 0, "unsupervised_dataset_name"),
        (PPOConfig, "ema_decay", 0, "enable_ema"),
        (PPOConfig, "print_answers_interval", 2, "print_answers"),
        (PPOConfig, "reward_function_weights", [2], "reward_function"),
        (PPOConfig, "reward_label", 0, "reward_model_name_or_path"),
        (EvalConfig, "reward_model_input", "answer", "reward_model_name_or_path"),
        (EvalConfig, "overwrite", True, "output"),
    ],
)
def test_a_setting_is_refused_without_the_one_that_it_needs(kind, name, value, needed):
    with pytest.raises(UserError, match=rf"^--{name} has no effect without --{needed}\. "):
        kind(**{name: value})


def test_a_new_estimator_with_a_critic_keeps_its_reward_clip_and_its_critics_folder(monkeypatch, tmp_path):
    monkeypatch.setitem(ADVANTAGE_ESTIMATORS, "mine", ADVANTAGE_ESTIMATORS["gae"])
    config = PPOConfig(advantage="mine", cliprange_reward=5)
    (tmp_path / "config.yaml").write_text(settings_as_yaml(config))
    assert read_settings(tmp_path / "config.yaml")["cliprange_reward"] == 5
    assert "critic" in model_folders(vars(config))
