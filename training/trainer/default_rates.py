"""The learning rates of the reward model, the actor and the critic, where no flag gives them.

Adam moves each weight by about the rate, and a layer's output by that times its width. So a rate suits a model in
proportion to its weights' size over its width, which differs fiftyfold between common models.
"""

from dataclasses import replace
from typing import TypeVar

from training.config.fields import Default
from training.config.run import RunSettings
from training.models.loading import ModelSource

Config = TypeVar("Config", bound=RunSettings)

# Of the reward model, and of PPO's two: the factor, and the narrowest width at which the rule is known to hold.
# At a width of 128 it would move an actor ten times as far in KL as a wider one, and PPO would diverge.
_RULES = {"learning_rate": (0.6, 128), "actor_learning_rate": (0.15, 512), "critic_learning_rate": (0.06, 128)}
_USUAL_RMS = 0.02  # for weights that are stored quantised, or are all zeros


def with_default_rate(config: Config, name: str, source: ModelSource) -> Config:
    """Fills in the setting `name` for a model that starts from `source`."""
    if getattr(config, name) is not None:
        return config
    factor, narrowest = _RULES[name]
    rate = factor * (source.weight_rms() or _USUAL_RMS) / max(source.width, narrowest)
    return replace(config, **{name: Default(f"{rate:.0e}")})  # type: ignore[arg-type]
