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

# Of the reward model, and of PPO's two.
_FACTORS = {"learning_rate": 0.6, "actor_learning_rate": 0.15, "critic_learning_rate": 0.06}
_USUAL_RMS = 0.02  # for weights that are stored quantised, or are all zeros
_NARROWEST = 128  # the rule was not tried below it


def with_default_rate(config: Config, name: str, source: ModelSource) -> Config:
    """Fills in the setting `name` for a model that starts from `source`."""
    if getattr(config, name) is not None:
        return config
    rate = _FACTORS[name] * (source.weight_rms() or _USUAL_RMS) / max(source.width, _NARROWEST)
    return replace(config, **{name: Default(f"{rate:.0e}")})  # type: ignore[arg-type]
