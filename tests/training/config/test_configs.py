"""How `train` shares its settings out among the stages."""

from training import TrainConfig
from training.config.commands import stage_configs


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
