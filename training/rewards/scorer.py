"""Scores sampled answers on several ranks, and keeps some so that a mended reward function can score them again."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_utils.common.permissions import create_result_file
from data_utils.tokenization.chat_format import ChatFormat
from training.engine.ranks import Ranks
from training.environments.environment import UnrepeatableError
from training.environments.transcript import Transcript, tool_metrics
from training.errors import RewardError, UserError, other_format
from training.rewards.classifier import TextRewardModel
from training.rewards.function import Rewards
from training.rewards.mixture import Parts, RewardMixture, mean_of
from training.rewards.sample import Sample

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ROUNDING = 1e-5
Prompts = Sequence[Mapping[str, Any]]  # rows of a PPO cache


class ScoredAnswer(NamedTuple):
    ids: list[int]
    stopped: bool
    parts: Rewards  # in the order of the mixture's weights
    score: float | None  # None if no part applies
    transcript: str = ""  # a `Transcript`'s JSON, if it was an episode with tools

    def sample(self, row: Mapping[str, Any], chat_format: ChatFormat) -> Sample:
        """As a reward reads it, after the prompt `row`."""
        sample = Sample.of(row, self.ids, chat_format, self.ids[-1:] if self.stopped else ())
        return sample.in_episode(Transcript.from_json(self.transcript)) if self.transcript else sample


@dataclass
class Scorer:
    """All ranks call `score` and `rescore` together."""

    mixture: RewardMixture
    text_model: TextRewardModel | None
    chat_format: ChatFormat
    ranks: Ranks
    _logged: dict[str, list[float]] = field(default_factory=dict)  # by the functions of all ranks
    _has_warned: bool = False

    def score(self, samples: Sequence[Sample], model_scores: Sequence[float]) -> Parts:
        """The parts of this rank's rewards. `model_scores` are those of a model that reads token ids, if any."""
        if not (self.text_model or self.mixture.functions or self.mixture.environment):
            return self.mixture.parts(samples, model_scores)
        parts: Parts = {}

        def compute() -> dict[str, list[float]]:
            self.mixture.trainer.logged.clear()
            parts.update(self.mixture.parts(samples, self.text_model(samples) if self.text_model else model_scores))
            return self.mixture.trainer.logged

        try:
            shares = self.ranks.each(compute, may_take_hours=False)  # so that a failure on one rank is one on all
        except UserError as error:
            raise RewardError(str(error)) from None
        for name, values in (item for share in shares for item in share.items()):
            self._logged.setdefault(name, []).extend(filter(math.isfinite, values))
        unscored = [each for each, total in zip(samples, self.mixture.totals(parts), strict=True) if total is None]
        if unscored and not self._has_warned:
            self._has_warned = True
            logger.warning("No reward function applies to %s. Such answers teach nothing (`unscored`).", unscored[0])
        return parts

    def take_logged(self) -> dict[str, float]:
        """The means of what the functions have passed to `log_metric` since the last call."""
        means = {name: fmean(values) for name, values in self._logged.items() if values and name != "step"}
        self._logged.clear()
        return means

    def rescore(self, answers: Sequence[ScoredAnswer], rows: Prompts, step: int) -> list[ScoredAnswer]:
        """Call the functions as after `step`. The very same answers come back if they still agree with them."""
        if not answers:
            return []
        size = len(answers) // len(rows)
        # The shares in which they were first scored, since a function may compare the answers of its batch.
        own = [place for place in range(len(answers)) if place // size % self.ranks.replicas == self.ranks.replica]
        samples = [answers[place].sample(rows[place // size], self.chat_format) for place in own]
        earlier = self._parts_of(answers)
        parts = self._parts_of(answers)

        def share_now() -> tuple[list[int], Parts] | None:
            try:
                return own, self.mixture.function_parts(samples)
            except UnrepeatableError as error:
                logger.info("  %s So its earlier rewards are kept unchecked.", error)
                return None

        with self.mixture.trainer.as_at(step):
            shares = self.ranks.each(share_now, may_take_hours=False)
        if None in shares:
            return list(answers)
        for places, share in shares:
            for name, values in share.items():
                for place, value in zip(places, values, strict=True):
                    parts[name][place] = value
        if all(agree(earlier[name], parts[name]) for name in self.mixture.functions):
            return list(answers)
        # Rounded as an episode holds them.
        by_answer = [as_rewards(as_tensor(own)) for own in zip(*parts.values(), strict=True)]
        scores = as_rewards(as_tensor(self.mixture.totals(parts)))
        return [
            answer._replace(parts=own_parts, score=score)
            for answer, own_parts, score in zip(answers, by_answer, scores, strict=True)
        ]

    def means(self, answers: Sequence[ScoredAnswer]) -> dict[str, float]:
        """The metric "reward", and one for each part where there are several, over the answers that they apply to."""
        parts = {f"reward/{name}": mean_of(values) for name, values in self._parts_of(answers).items()}
        means = {"reward": mean_of(answer.score for answer in answers), **(parts if len(parts) > 1 else {})}
        means["unscored"] = fmean(answer.score is None for answer in answers) or None
        tools = tool_metrics([Transcript.from_json(answer.transcript) for answer in answers if answer.transcript])
        return {name: mean for name, mean in means.items() if mean is not None} | tools

    def _parts_of(self, answers: Sequence[ScoredAnswer]) -> Parts:
        return {name: [answer.parts[at] for answer in answers] for at, name in enumerate(self.mixture.weights)}


def as_tensor(rewards: Sequence[float | None]) -> Tensor:
    """An episode has NaN for None."""
    return torch.tensor([math.nan if reward is None else reward for reward in rewards])


def as_rewards(tensor: Tensor) -> Rewards:
    """The reverse of `as_tensor`."""
    return [None if math.isnan(reward) else reward for reward in tensor.flatten().tolist()]


def agree(earlier: Sequence[float | None], now: Sequence[float | None], doubt: float = 0.0) -> bool:
    """Whether they are equal but for `doubt` and rounding, which follows the largest of them."""
    limit = doubt + _ROUNDING * max((abs(reward or 0) for reward in earlier), default=0.0)
    return all(
        first is second if first is None or second is None else abs(first - second) <= limit
        for first, second in zip(earlier, now, strict=True)
    )


def write_answers(path: Path, answers: Sequence[ScoredAnswer], quoted: Sequence[Path] = ()) -> None:
    """`path` is in a folder that is yet to be published. It is no more readable than the `quoted` files."""
    if answers:
        create_result_file(path, quoted)
        content = {"format_version": FORMAT_VERSION, "answers": [answer._asdict() for answer in answers]}
        path.write_text(json.dumps(content) + "\n")


def read_answers(path: Path) -> list[ScoredAnswer]:
    """Empty if none were kept."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version == FORMAT_VERSION:
            return [ScoredAnswer(**answer) for answer in content["answers"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it.") from None
    raise other_format(path, version, FORMAT_VERSION)
