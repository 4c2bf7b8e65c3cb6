"""The reward: a weighted sum of a model's score, functions and penalties."""

from collections.abc import Sequence

from training.config.rewards import RewardSettings
from training.rewards.function import RewardFunction
from training.rewards.sample import Sample

Parts = dict[str, list[float]]  # by name, a value for each sample
MODEL = "model"
LENGTH = "length"
MISSING_EOS = "missing_eos"


class RewardMixture:
    """Constructing one runs the functions' files."""

    def __init__(self, settings: RewardSettings, has_model: bool) -> None:
        self.weights = {MODEL: settings.reward_model_weight} if has_model else {}
        self.functions: dict[str, RewardFunction] = {}
        for index, given in enumerate(settings.reward_function or ()):
            function = RewardFunction(given)
            is_taken = function.name in (MODEL, LENGTH, MISSING_EOS, *self.functions)
            name = f"{function.name}.{index + 1}" if is_taken else function.name
            self.functions[name] = function
            self.weights[name] = settings.reward_function_weights[index] if settings.reward_function_weights else 1.0
        penalties = {LENGTH: settings.length_penalty, MISSING_EOS: settings.missing_eos_penalty}
        self.weights |= {name: -penalty for name, penalty in penalties.items() if penalty}

    def parts(self, samples: Sequence[Sample], model_scores: Sequence[float] = ()) -> Parts:
        """Before their weights, and in the order of `weights`."""
        found = {
            MODEL: list(model_scores),
            LENGTH: [float(sample.length) for sample in samples],
            MISSING_EOS: [float(not sample.stopped) for sample in samples],
        }
        found |= self.function_parts(samples)
        return {name: found[name] for name in self.weights}

    def function_parts(self, samples: Sequence[Sample]) -> Parts:
        """Those of the functions alone."""
        return {name: function(samples) for name, function in self.functions.items()}

    def totals(self, parts: Parts) -> list[float]:
        """Each sample's reward."""
        weighted = ([self.weights[name] * value for value in values] for name, values in parts.items())
        return [sum(row) for row in zip(*weighted, strict=True)]
