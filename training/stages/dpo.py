"""Direct preference optimisation, on the reward phase's pairs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import pack, predicting, shared_prefix_length
from data_utils.phases.splits import Phase
from training.algorithms.losses import pairwise_loss
from training.config.commands import DPOConfig
from training.engine.rendezvous import all_ranks_or_none
from training.stages.supervised import Row, SupervisedStage
from training.trainer.loop import Metrics
from training.trainer.reference_cache import reference_log_probs
from training.trainer.step import measure

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DPOObjective:
    """A pair's common start adds the same to both answers, so only the tokens after it are scored."""

    beta: float
    max_length: int

    def tokens(self, row: Row) -> int:
        pair = row["chosen"], row["rejected"]
        return sum(map(len, pair)) - shared_prefix_length(pair)

    def count(self, row: Row) -> int:
        return 1

    def log_probs(self, model: Callable[..., Any], rows: Sequence[Row]) -> Tensor:
        """[pairs, 2]: of the chosen and the rejected answer."""
        groups, targets = [], []
        for row in rows:
            pair = row["chosen"], row["rejected"]
            start = shared_prefix_length(pair)
            # An answer that fills the limit was cut, and learning its stop token would teach stopping in mid-sentence.
            ends = [max(len(ids) - (len(ids) == self.max_length), start + 1) for ids in pair]
            groups.append([predicting(ids, torch.arange(start, end)) for ids, end in zip(pair, ends, strict=True)])
            targets += [ids[start:end] for ids, end in zip(pair, ends, strict=True)]
        per_token = model(pack(groups), torch.cat(targets)).log_probs
        return torch.stack([answer.sum() for answer in per_token.split(list(map(len, targets)))]).view(-1, 2)

    def sums(self, model: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Tensor]:
        log_probs = self.log_probs(model, rows)
        reference = torch.stack([row["reference"] for row in rows]).to(log_probs.device)
        chosen, rejected = (self.beta * (log_probs - reference)).unbind(dim=1)
        return {
            "loss": pairwise_loss(chosen, rejected).sum(),
            # Rounding alone must not decide the ties that every pair starts as.
            "accuracy": ((chosen - rejected).round(decimals=3).sign() + 1).sum() / 2,
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


@all_ranks_or_none()
def run_dpo(config: DPOConfig) -> dict[str, Any]:
    """Train on preference pairs with no reward model, save to `config.output_dir`, and return the summary."""
    stage = SupervisedStage(config, Phase.REWARD, None, label="dpo")
    if stage.run.finished:
        return stage.run.finished
    objective, train = DPOObjective(config.beta, stage.max_length), stage.data.train
    reference = torch.full((len(train), 2), torch.nan)

    def read_reference(untrained: Any) -> None:
        used = stage.used_rows()
        values = reference_log_probs(
            len(used) + len(stage.eval_rows),
            lambda place: train[used[place]] if place < len(used) else stage.eval_rows[place - len(used)],
            objective.log_probs,
            untrained,
            stage.source,
            replace(config, max_seq_len=stage.max_length),
        )
        reference[used] = values[: len(used)]
        for row, value in zip(stage.eval_rows, values[len(used) :], strict=True):
            row["reference"] = value

    with stage.training("model", before_resuming=read_reference) as trained:

        def evaluate() -> Metrics:
            means = measure(trained, objective, stage.eval_rows, config.per_device_eval_batch_size)
            return {f"eval_{name}": mean for name, mean in means.items()}

        def row_at(index: int) -> Row:
            return train[index] | {"reference": reference[index]}

        summary = stage.fit(trained, objective, evaluate, row_at)
        if after := summary["after"]:
            logger.info(
                f"  on {len(stage.eval_rows)} held-out pairs the chosen answer gained more in "
                f"{after['eval_accuracy']:.1%}; loss {summary['before']['eval_loss']:.3f} -> {after['eval_loss']:.3f}"
            )
        stage.finish(trained, summary)
    return summary
