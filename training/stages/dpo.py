"""Direct preference optimisation and its kin, on the reward phase's pairs."""

import logging
from collections.abc import Callable
from typing import Any

from data_utils.phases.splits import Phase
from training.algorithms.tables import PREFERENCE_LOSSES
from training.config.commands import DPOConfig
from training.engine.rendezvous import all_ranks_or_none
from training.engine.trained_model import TrainedModel
from training.models.wrappers import LanguageModel
from training.objectives.preference import DPOObjective
from training.stages.supervised import Row, SupervisedStage

logger = logging.getLogger(__name__)


@all_ranks_or_none()
def run_dpo(config: DPOConfig) -> dict[str, Any]:
    """Train on preference pairs with no reward model, save to `config.output_dir`, and return the summary."""
    stage = SupervisedStage(config, Phase.REWARD, None, label="dpo")
    if stage.run.finished:
        return stage.run.finished
    objective = DPOObjective(config.beta, stage.max_length, config.loss_type, config.simpo_gamma or 0.0)
    has_reference = PREFERENCE_LOSSES[config.loss_type].has_reference
    trained = stage.load("model")
    row_at = _with_reference(stage, trained, objective) if has_reference else None
    with stage.run.running({"model": trained}):
        summary = stage.fit(trained, objective, row_at=row_at)
        if after := summary["after"]:
            before = summary["before"]
            outcome = "gained more" if has_reference else "is likelier per token"
            logger.info(
                f"  on {len(stage.eval_rows)} held-out pairs the chosen answer {outcome} in "
                f"{after['eval_accuracy']:.1%}; loss {before['eval_loss']:.3f} -> {after['eval_loss']:.3f}"
            )
        stage.finish(trained, summary)
    return summary


def _with_reference(
    stage: SupervisedStage, model: TrainedModel[LanguageModel], objective: DPOObjective
) -> Callable[[int], Row]:
    """Gives the held-out rows their reference log-probs, and returns what reads a training row with its own."""
    reference = stage.reference_log_probs(model, objective, stage.row_at)
    for row, values in zip(stage.eval_rows, reference[len(stage.data.train) :], strict=True):
        row["reference"] = values
    return lambda index: stage.row_at(index) | {"reference": reference[index]}
