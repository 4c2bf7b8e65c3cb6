"""The reward that `eval` and `score` judge with, and where they compute."""

import gc
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from training.config.evaluation import InferenceSettings, JudgingSettings
from training.engine.precision import choose_dtype
from training.errors import UserError
from training.models.loading import ModelSource
from training.rewards.classifier import TextRewardModel
from training.rewards.function import EnvironmentReward
from training.rewards.mixture import MODEL, RewardMixture
from training.rewards.packed import PackedRewardModel
from training.rewards.sample import Sample

_OF_FORM = re.compile(r"format|^(json|regex)\b")


def hardware(settings: InferenceSettings) -> tuple[torch.dtype, torch.device]:
    """The precision and the device: a GPU if there is one."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return choose_dtype(settings.dtype, device), device


class Judged(NamedTuple):
    sample: Sample
    reward: float | None  # None if no part applies
    parts: dict[str, float | None]  # before their weights


class ModelScores:
    """A classifier's. Its weights are loaded at the first call, so that a policy need not share the device with it."""

    def __init__(
        self,
        source: ModelSource,
        settings: JudgingSettings,
        label: str | None,
        answer_only: bool = False,
        label_flag: str = "--reward_label",
    ) -> None:
        self.source = source
        self._settings = settings
        self._is_loaded = False
        kind = PackedRewardModel if source.was_saved_here and source.score_count == 1 else TextRewardModel
        self._model = kind(source, label, answer_only, label_flag)

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        if not samples:
            return []
        if not self._is_loaded:
            self._model.load(*hardware(self._settings), self._settings.per_device_eval_batch_size)
            self._is_loaded = True
        # Equal texts are scored once, or the rounding of different batches would break their tie.
        keys = [(sample.observed.dialogue, repr(sample.tools)) for sample in samples]
        distinct = dict(zip(keys, samples, strict=True))
        scores = dict(zip(distinct, self._model(list(distinct.values())), strict=True))
        return [scores[key] for key in keys]

    @property
    def cut(self) -> int:
        """How many samples were too long for it."""
        return self._model.cut

    def release(self) -> None:
        """Frees the weights until the next call."""
        if self._is_loaded:
            self._model.release()
            self._is_loaded = False
            gc.collect()


class Judge:
    """The weighted sum of a reward model, functions and penalties. Beside --judge it may have no part at all."""

    def __init__(self, settings: JudgingSettings) -> None:
        self._settings = settings
        self.model = None
        if settings.reward_model_name_or_path:
            source = ModelSource.of(settings, "reward_model_name_or_path")
            self.model = ModelScores(source, settings, settings.reward_label, settings.reward_model_input == "answer")
        elif settings.reward_model_weight not in (0, 1):
            raise UserError("--reward_model_weight has no effect without --reward_model_name_or_path. Leave it out.")
        self.mixture = RewardMixture(settings, self.model is not None)

    def __call__(self, samples: Sequence[Sample]) -> list[Judged]:
        if not self.mixture.weights:
            return [Judged(sample, None, {}) for sample in samples]
        parts = self.mixture.parts(samples, self.model(samples) if self.model else [])
        return [
            Judged(samples[at], reward, {name: parts[name][at] for name in parts})
            for at, reward in enumerate(self.mixture.totals(parts))
        ]

    @property
    def has_reward(self) -> bool:
        """Penalties alone make none."""
        return bool(self.model or self.mixture.functions)

    def release(self) -> None:
        """Makes room for another model."""
        if self.model:
            self.model.release()

    @property
    def verdicts(self) -> list[str]:
        """The parts that may say whether an answer passes, best first. A penalty's 1 is no pass."""
        functions = self.mixture.functions

        def rank(name: str) -> tuple[bool, ...]:
            is_environment = isinstance(functions[name], EnvironmentReward)
            return not is_environment, name not in ("math", "exact"), bool(_OF_FORM.search(name))

        return sorted((name for name in functions if self.mixture.weights[name] >= 0), key=rank)

    def description(self) -> dict[str, Any]:
        """For the summary."""
        settings = self._settings
        found: dict[str, Any] = {
            "model": settings.reward_model_name_or_path,
            "functions": settings.reward_function or [],
        }
        found["environment"] = getattr(settings, "environment", None)
        return found | {"weights": self.mixture.weights, "cut_samples": self.model.cut if self.model else 0}

    def __str__(self) -> str:
        names = {MODEL: self._settings.reward_model_name_or_path}
        weighted = self.mixture.weights.items()
        return " + ".join(f"{'' if each == 1 else f'{each:g} x '}{names.get(name) or name}" for name, each in weighted)
