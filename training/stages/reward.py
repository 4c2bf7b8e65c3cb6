"""Stage 2: the reward model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import last_token, pack, shared_prefix_length
from data_utils.phases.splits import Phase
from training.algorithms.losses import pairwise_loss
from training.config.commands import RewardConfig
from training.engine.rendezvous import all_ranks_or_none
from training.engine.trained_model import TrainedModel
from training.evaluation.audit import log_audit
from training.evaluation.token_audit import Groups, audit_tokens
from training.reporting.intervals import share_above_zero, wilson_interval
from training.stages.supervised import DEFAULT_EVAL_ROWS, Row, SupervisedStage
from training.trainer.data.phase_data import sample_rows
from training.trainer.loop import Metrics
from training.trainer.step import measure

_ROOM_FOR_PROBES = 128  # tokens beyond the longest pair: few, since the stage's memory was planned for that pair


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
    return share_above_zero(len(row["chosen"]) - len(row["rejected"]) for row in rows)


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
            summary["accuracy_interval"] = list(wilson_interval(final["eval_accuracy"], len(stage.eval_rows)))
            summary["longer_answer_accuracy"] = longer_answer_accuracy(stage.eval_rows)
            _audit(stage, trained, config)
        stage.finish(trained, summary)
    return summary


def _audit(stage: SupervisedStage, trained: TrainedModel[Any], config: RewardConfig) -> None:
    source = stage.source
    limit = int(min(stage.max_length, source.position_limit, stage.data.longest + _ROOM_FOR_PROBES))
    score = partial(_scores, trained, config.per_device_eval_batch_size)
    if found := audit_tokens(stage.eval_rows, stage.chat_format, limit, score):
        log_audit(found, "held-out ")
        stage.run.folder.record("audit.json", found)
        for warning in found["warnings"]:
            stage.run.warn(warning["kind"], warning["message"])


@torch.no_grad()
def _scores(trained: TrainedModel[Any], batch_size: int, groups: Groups) -> list[list[float]]:
    """Each replica scores its share, and every rank gets all the scores."""
    ranks, scores = trained.ranks, dict[str, Tensor]()
    own = sorted(range(len(groups)), key=lambda at: -max(map(len, groups[at])))[ranks.replica :: ranks.replicas]
    with trained.weights.reading() as model:
        while own:
            size = max(1, 2 * batch_size // max(len(groups[at]) for at in own[:batch_size]))  # as many as in evaluation
            batch, own = own[:size], own[size:]
            flat = model(pack([[last_token(ids) for ids in groups[at]] for at in batch])).cpu()
            scores.update(zip(map(str, batch), flat.split([len(groups[at]) for at in batch]), strict=True))
    merged = ranks.merge(scores)
    return [merged[str(at)].tolist() for at in range(len(groups))]
