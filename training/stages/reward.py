"""Stage 2: the reward model."""

import logging
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from data_utils.batching import last_token, pack, shared_prefix_length
from data_utils.splits import Phase
from training.algorithms.losses import pairwise_loss
from training.config.commands import RewardConfig
from training.engine.rendezvous import all_ranks_or_none
from training.loop import Metrics
from training.reporting.intervals import wilson_interval
from training.stages.phase_data import sample_rows
from training.stages.supervised import DEFAULT_EVAL_ROWS, Row, SupervisedStage
from training.step import measure

logger = logging.getLogger(__name__)


class RewardObjective:
    """The pairwise loss on the score at each answer's stop token. A tie counts as half right."""

    def tokens(self, row: Row) -> int:
        pair = row["chosen"], row["rejected"]
        return sum(map(len, pair)) - shared_prefix_length(pair)

    def count(self, row: Row) -> int:
        return 1

    def sums(self, model: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Tensor]:
        scores = model(pack([[last_token(row["chosen"]), last_token(row["rejected"])] for row in rows]))
        chosen, rejected = scores.view(-1, 2).unbind(dim=1)
        return {
            "loss": pairwise_loss(chosen, rejected).sum(),
            "accuracy": ((chosen - rejected).sign() + 1).sum() / 2,
            "score": scores.sum() / 2,
        }


def longer_answer_accuracy(rows: Sequence[Row]) -> float:
    """The accuracy of "the longer answer wins", in tokens as the model sees them."""
    margins = (len(row["chosen"]) - len(row["rejected"]) for row in rows)
    return statistics.fmean(0.5 if margin == 0 else margin > 0 for margin in margins)


def run_reward(config: RewardConfig) -> dict[str, Any]:
    """Train a reward model, save it to `config.output_dir`, and return the summary."""
    return train_reward(config, None)


@all_ranks_or_none()
def train_reward(config: RewardConfig, batch_replicas: int | None) -> dict[str, Any]:
    stage, objective = SupervisedStage(config, Phase.REWARD, batch_replicas), RewardObjective()
    if stage.run.finished:
        return stage.run.finished
    with stage.training("reward model") as trained:

        def evaluate(rows: Sequence[Row] = stage.eval_rows) -> Metrics:
            means = measure(trained, objective, rows, config.per_device_eval_batch_size)
            return {f"eval_{name}": mean for name, mean in means.items()}

        summary = stage.fit(trained, objective, evaluate)
        final = summary["after"] or evaluate(sample_rows(stage.data.train, config, DEFAULT_EVAL_ROWS))
        # The loss fixes only differences of scores, so their level is arbitrary until it is centred.
        summary["score_offset"] = final["eval_score"]
        trained.model.offset.fill_(final["eval_score"])
        if stage.eval_rows:
            accuracy, pairs = final["eval_accuracy"], len(stage.eval_rows)
            summary["accuracy_interval"] = low, high = list(wilson_interval(accuracy, pairs))
            summary["longer_answer_accuracy"] = baseline = longer_answer_accuracy(stage.eval_rows)
            logger.info(
                f"  held-out accuracy {accuracy:.1%} on {pairs} pairs (95% interval {low:.1%} to {high:.1%}); "
                f"the longer answer wins {baseline:.1%}"
            )
        stage.finish(trained, summary)
    return summary
