"""Scores sampled answers on several ranks, and keeps some so that a mended reward function can score them again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from data_utils.common.permissions import create_result_file
from data_utils.tokenization.chat_format import ChatFormat
from training.engine.ranks import Ranks
from training.errors import RewardError, UserError, other_format
from training.rewards.classifier import TextRewardModel
from training.rewards.mixture import Parts, RewardMixture
from training.rewards.sample import Sample

FORMAT_VERSION = 1
_ROUNDING = 1e-5
Prompts = Sequence[Mapping[str, Any]]  # rows of a PPO cache


class ScoredAnswer(NamedTuple):
    ids: list[int]
    stopped: bool
    parts: list[float]  # in the order of the mixture's weights
    score: float

    def sample(self, row: Mapping[str, Any], chat_format: ChatFormat) -> Sample:
        """As a reward reads it, after the prompt `row`."""
        return Sample.of(row, self.ids, chat_format, self.ids[-1:] if self.stopped else ())


@dataclass
class Scorer:
    """All ranks call `score` and `rescore` together."""

    mixture: RewardMixture
    text_model: TextRewardModel | None
    chat_format: ChatFormat
    ranks: Ranks

    def score(self, samples: Sequence[Sample], model_scores: Sequence[float]) -> Parts:
        """The parts of this rank's rewards. `model_scores` are those of a model that reads token ids, if any."""
        if not (self.text_model or self.mixture.functions):
            return self.mixture.parts(samples, model_scores)
        parts: Parts = {}

        def compute() -> None:
            parts.update(self.mixture.parts(samples, self.text_model(samples) if self.text_model else model_scores))

        try:
            self.ranks.each(compute)  # so that a failure on one rank is one on all
        except UserError as error:
            raise RewardError(str(error)) from None
        return parts

    def rescore(self, answers: Sequence[ScoredAnswer], rows: Prompts) -> list[ScoredAnswer]:
        """Call the functions again. The very same answers come back if the functions still agree with them."""
        if not answers:
            return []
        size = len(answers) // len(rows)
        # The shares in which they were first scored, since a function may compare the answers of its batch.
        own = [place for place in range(len(answers)) if place // size % self.ranks.replicas == self.ranks.replica]
        samples = [answers[place].sample(rows[place // size], self.chat_format) for place in own]
        earlier = self._parts_of(answers)
        parts = self._parts_of(answers)
        for places, share in self.ranks.each(lambda: (own, self.mixture.function_parts(samples))):
            for name, values in share.items():
                for place, value in zip(places, values, strict=True):
                    parts[name][place] = value
        if all(agree(earlier[name], parts[name]) for name in self.mixture.functions):
            return list(answers)
        # Rounded as an episode holds them.
        by_answer = torch.tensor(list(parts.values())).T.tolist()
        scores = torch.tensor(self.mixture.totals(parts)).tolist()
        return [
            answer._replace(parts=own_parts, score=score)
            for answer, own_parts, score in zip(answers, by_answer, scores, strict=True)
        ]

    def means(self, answers: Sequence[ScoredAnswer]) -> dict[str, float]:
        """The metric "reward", and one for each part where there are several."""
        parts = {f"reward/{name}": fmean(values) for name, values in self._parts_of(answers).items()}
        return {"reward": fmean(answer.score for answer in answers), **(parts if len(parts) > 1 else {})}

    def _parts_of(self, answers: Sequence[ScoredAnswer]) -> Parts:
        return {name: [answer.parts[at] for answer in answers] for at, name in enumerate(self.mixture.weights)}


def agree(earlier: Sequence[float], now: Sequence[float], doubt: float = 0.0) -> bool:
    """Whether they are equal but for `doubt` and rounding, which follows the largest of them."""
    limit = doubt + _ROUNDING * max(map(abs, earlier), default=0.0)
    return all(abs(first - second) <= limit for first, second in zip(earlier, now, strict=True))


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
            return [ScoredAnswer(*(answer[name] for name in ScoredAnswer._fields)) for answer in content["answers"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it.") from None
    raise other_format(path, version, FORMAT_VERSION)
