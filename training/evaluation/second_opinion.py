"""The model that --judge names: a classifier that scores each answer, or a chat model that compares the two."""

import logging
from collections.abc import Sequence
from typing import Any

from training.config.evaluation import EvalConfig
from training.errors import UserError
from training.evaluation.judge import Judge, Judged, ModelScores, hardware
from training.models.loading import ModelSource
from training.rewards.chat_judge import ChatJudge
from training.rewards.mixture import MODEL

logger = logging.getLogger(__name__)


class SecondOpinion:
    """Its weights are loaded when it is called, after those of the `reward` have gone."""

    def __init__(self, config: EvalConfig, reward: Judge) -> None:
        self._config = config
        self._reward = reward
        self.source = source = ModelSource.of(config, "judge")
        if config.judge_label and not source.score_count:
            raise UserError(f"--judge_label has no effect on {source.name}, which is no classifier. Leave it out.")
        self._judge = (
            ModelScores(source, config, config.judge_label, label_flag="--judge_label")
            if source.score_count
            else ChatJudge(source)
        )

    def __call__(self, ours: Sequence[Judged], theirs: Sequence[Judged]) -> list[dict[str, Any]]:
        """For each pair of answers, the `margin` by which ours is the better, and what that is made of."""
        config = self._config
        self._reward.release()
        logger.info("  judging %d pairs of answers with %s", len(ours), self.source.name)
        if isinstance(self._judge, ChatJudge):
            pairs = [(one.sample, other.sample) for one, other in zip(ours, theirs, strict=True)]
            return [
                {"margin": each.margin, "orders_agree": each.orders_agree} if each else {"margin": 0.0}
                for each in self._judge(pairs, *hardware(config), config.per_device_eval_batch_size)
            ]
        if self._is_the_reward_model():
            scores = [each.parts[MODEL] or 0.0 for each in (*ours, *theirs)]
        else:
            scores = self._judge([each.sample for each in (*ours, *theirs)])
        both = zip(scores, scores[len(ours) :], strict=False)
        return [{"margin": own - other, "model": own, "baseline": other} for own, other in both]

    def description(self) -> dict[str, Any]:
        """For the summary, with the keys that a reward has there."""
        kind = "chat model" if isinstance(self._judge, ChatJudge) else "classifier"
        as_a_reward: dict[str, Any] = {
            "model": self.source.name,
            "functions": [],
            "environment": None,
            "weights": {MODEL: 1.0},
        }
        return as_a_reward | {"cut_samples": self._judge.cut, "kind": kind}

    def _is_the_reward_model(self) -> bool:
        config = self._config
        reads_alike = config.reward_label == config.judge_label and config.reward_model_input == "dialogue"
        model = self._reward.model
        return bool(model and reads_alike and model.source.fingerprint() == self.source.fingerprint())
