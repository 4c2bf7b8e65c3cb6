"""Direct preference optimisation, on the reward phase's pairs."""

import logging
from typing import Any

import torch
from torch import Tensor

from data_utils.phases.splits import Phase
from training.config.commands import DPOConfig
from training.engine.rendezvous import all_ranks_or_none
from training.engine.trained_model import TrainedModel
from training.models.wrappers import LanguageModel
from training.objectives.preference import DPOObjective, Pair
from training.stages.supervised import SupervisedStage
from training.trainer.reference_cache import Batch, reference_log_probs

logger = logging.getLogger(__name__)


@all_ranks_or_none()
def run_dpo(config: DPOConfig) -> dict[str, Any]:
    """Train on preference pairs with no reward model, save to `config.output_dir`, and return the summary."""
    stage = SupervisedStage(config, Phase.REWARD, None, label="dpo")
    if stage.run.finished:
        return stage.run.finished
    objective = DPOObjective(config.beta, stage.max_length, config.loss_type)
    train = stage.data.train
    trained = stage.load("model")
    reference = _read_reference(stage, trained, objective)
    with stage.run.running({"model": trained}):
        summary = stage.fit(trained, objective, row_at=lambda index: train[index] | {"reference": reference[index]})
        if after := summary["after"]:
            logger.info(
                f"  on {len(stage.eval_rows)} held-out pairs the chosen answer gained more in "
                f"{after['eval_accuracy']:.1%}; loss {summary['before']['eval_loss']:.3f} -> {after['eval_loss']:.3f}"
            )
        stage.finish(trained, summary)
    return summary


def _read_reference(stage: SupervisedStage, model: TrainedModel[LanguageModel], objective: DPOObjective) -> Tensor:
    """[training rows, 2], and NaN for a row that no step takes. The held-out rows are given theirs."""
    used = sorted({index for rows in stage.plan for index in rows})

    def row_at(place: int) -> Pair:
        return stage.data.train[used[place]] if place < len(used) else stage.eval_rows[place - len(used)]

    places = {index: place for place, index in enumerate(used)}
    batches = [Batch([places[index] for index in rows], is_trained=True) for rows in stage.plan]
    if stage.eval_rows:
        batches.append(Batch(list(range(len(used), len(used) + len(stage.eval_rows))), is_trained=False))
    values = reference_log_probs(batches, row_at, objective, model, stage.source, stage.config)
    for row, value in zip(stage.eval_rows, values[len(used) :], strict=True):
        row["reference"] = value
    reference = torch.full((len(stage.data.train), 2), torch.nan)
    reference[used] = values[: len(used)]
    return reference
