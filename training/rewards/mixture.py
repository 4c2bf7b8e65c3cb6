"""The reward: a weighted sum of a model's score, functions and penalties."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from training.config.environments import EnvironmentSettings, environment_name
from training.config.rewards import FunctionName, RewardSettings
from training.environments.environment import Environment, UnrepeatableError
from training.errors import RewardError, UserError
from training.folders.saved_runs import trust_code
from training.rewards.arguments import Trainer
from training.rewards.function import EnvironmentReward, RewardFunction, Rewards
from training.rewards.sample import Sample

Parts = dict[str, Rewards]  # by name, a value for each sample
MODEL = "model"
LENGTH = "length"
MISSING_EOS = "missing_eos"


class RewardMixture:
    """Constructing one runs the files of the functions and of the environment."""

    def __init__(self, settings: RewardSettings, has_model: bool) -> None:
        self.weights = {MODEL: settings.reward_model_weight} if has_model else {}
        self.trainer = Trainer()
        self.functions: dict[str, RewardFunction] = {}
        for index, given in enumerate(settings.reward_function or ()):
            function = RewardFunction(given, settings)
            if (named := FunctionName.of(given)).source:
                trust_code(named.from_any_folder())
            self._add(function, settings.reward_function_weights[index] if settings.reward_function_weights else 1.0)
        self.environment: Environment | None = None
        if isinstance(settings, EnvironmentSettings) and settings.environment:
            self.environment = environment = Environment(settings)
            trust_code(environment_name(settings.environment).from_any_folder())
            if environment.has_reward:
                self._add(EnvironmentReward(environment.name, settings), 1.0)
            if not (self.weights or settings.has_reward_model):
                raise UserError(
                    f"There is no reward. Give {environment.name} a method get_reward, or add a --reward_function."
                )
        penalties = {LENGTH: settings.length_penalty, MISSING_EOS: settings.missing_eos_penalty}
        self.weights |= {name: -penalty for name, penalty in penalties.items() if penalty}

    def _add(self, function: RewardFunction, weight: float) -> None:
        is_taken = function.name in (MODEL, LENGTH, MISSING_EOS, *self.functions)
        name = f"{function.name}.{len(self.functions) + 1}" if is_taken else function.name
        self.functions[name] = function
        self.weights[name] = weight

    def check_columns(self, rows: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
        """Refuses data that a function could not score. `rows` gives the columns of each row beside its prompt."""
        for function in self.functions.values():
            function.check_columns(rows())

    def parts(self, samples: Sequence[Sample], model_scores: Sequence[float] = ()) -> Parts:
        """Before their weights, and in the order of `weights`."""
        found: Parts = {
            MODEL: list(model_scores),
            LENGTH: [float(sample.length) for sample in samples],
            MISSING_EOS: [float(not sample.stopped) for sample in samples],
        }
        found |= self.function_parts(samples)
        return {name: found[name] for name in self.weights}

    def function_parts(self, samples: Sequence[Sample]) -> Parts:
        """Those of the functions alone. The async ones start first, and run beside all the others."""
        if self.environment:
            samples = self._as_ended(self.environment, samples)
        order = sorted(self.functions, key=lambda name: not self.functions[name].is_async)
        begun = {name: self.functions[name].begin(samples, self.trainer) for name in order}
        return {name: begun[name]() for name in self.functions}

    def _as_ended(self, environment: Environment, samples: Sequence[Sample]) -> list[Sample]:
        """Kept answers have no instances, and get theirs by a replay of their calls."""
        for sample in samples:
            if isinstance(sample.instance, RewardError):
                raise sample.instance
        if self.functions and not all(sample.instance for sample in samples):
            episodes = [(each.transcript, each.turns, each.columns) for each in samples if each.transcript]
            if len(episodes) < len(samples):
                raise UnrepeatableError("These answers were kept without their tool calls.")
            instances = environment.replayed(episodes)
            samples = [sample._replace(instance=instance) for sample, instance in zip(samples, instances, strict=True)]
        return [sample.observed for sample in samples]

    def totals(self, parts: Parts) -> Rewards:
        """Each sample's reward, from the parts that apply to it. The penalties alone make none."""
        totals: Rewards = []
        for row in zip(*parts.values(), strict=True):
            given = {name: value for name, value in zip(parts, row, strict=True) if value is not None}
            is_scored = given.keys() - {LENGTH, MISSING_EOS}
            totals.append(sum(self.weights[name] * value for name, value in given.items()) if is_scored else None)
        return totals


def mean_of(rewards: Iterable[float | None]) -> float | None:
    """Of those that apply; None if none does."""
    given = [reward for reward in rewards if reward is not None]
    return fmean(given) if given else None
