from dataclasses import replace

import pytest

from training import PPOConfig
from training.errors import UserError


@pytest.mark.parametrize(
    ("given", "clips", "scaling"),
    [
        ({}, (0.2, 0.2), "group"),
        ({"cliprange": 0.1, "scale_rewards": "Batch"}, (0.1, 0.1), "batch"),
        ({"epsilon_high": 0.28, "scale_rewards": False}, (0.2, 0.28), "none"),
        ({"loss_type": "dr_grpo"}, (0.2, 0.2), "none"),
        ({"loss_type": "dr_grpo", "scale_rewards": "True"}, (0.2, 0.2), "group"),
        ({"loss_type": "gspo", "scale_rewards": "None"}, (3e-4, 4e-4), "none"),
        ({"loss_type": "gspo", "cliprange": 0.2}, (0.2, 0.2), "group"),
        ({"loss_type": "cispo", "cliprange": 0.2}, (0.2, 5), "group"),
    ],
)
def test_a_loss_brings_its_own_defaults(given, clips, scaling):
    config = PPOConfig(advantage="grpo", **given)
    assert (config.clips, config.reward_scaling) == (clips, scaling)
    assert replace(config) == config


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss_type": "cispo", "cliprange": 0.1}, "no effect with --loss_type cispo"),
        ({"advantage": "rloo", "scale_rewards": "batch"}, "no effect without --advantage grpo"),
        ({"advantage": "grpo", "scale_rewards": "std"}, "one of group, batch, none"),
        ({"top_p": 0}, "above 0"),
        ({"top_p": 95}, "at most 1"),
    ],
)
def test_what_cannot_be_meant_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        PPOConfig(**given)
