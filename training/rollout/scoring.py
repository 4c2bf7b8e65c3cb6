"""The reward of one rank's episodes, whatever it is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from training.engine.ranks import Ranks
from training.errors import RewardError, UserError
from training.rewards.classifier import TextRewardModel
from training.rewards.mixture import Parts, RewardMixture
from training.rewards.sample import Sample
from training.rollout.episodes import Episode


@dataclass
class Scorer:
    mixture: RewardMixture
    text_model: TextRewardModel | None
    tokenizer: Any
    stop_ids: list[int]
    ranks: Ranks

    def sample(self, row: Mapping[str, Any], episode: Episode) -> Sample:
        return Sample.of(row, episode.answer.tolist(), self.tokenizer, self.stop_ids)

    def score(self, rows: Sequence[Mapping[str, Any]], episodes: Sequence[Episode]) -> None:
        """All ranks call it together. A model that reads token ids has put its scores in the episodes already."""
        samples = [self.sample(row, episode) for row, episode in zip(rows, episodes, strict=True)]
        parts: Parts = {}

        def compute() -> None:
            by_ids = [float(episode.score) for episode in episodes if episode.score.numel()]
            parts.update(self.mixture.parts(samples, self.text_model(samples) if self.text_model else by_ids))

        try:
            if self.text_model or self.mixture.functions:
                self.ranks.each(compute)  # so that a failure on one rank is one on all
            else:
                compute()
        except UserError as error:
            raise RewardError(str(error)) from None
        for row, (episode, total) in enumerate(zip(episodes, self.mixture.totals(parts), strict=True)):
            episode.score, episode.parts = torch.tensor(total), torch.tensor([part[row] for part in parts.values()])
