"""Stage 1: supervised fine-tuning."""

import logging
import math
from typing import Any

from data_utils.phases.splits import Phase
from training.config.commands import SFTConfig
from training.engine.rendezvous import all_ranks_or_none
from training.objectives.language import SFTObjective
from training.stages.supervised import SupervisedStage
from training.trainer.loop import Metrics

logger = logging.getLogger(__name__)


@all_ranks_or_none()
def run_sft(config: SFTConfig, batch_replicas: int | None = None) -> dict[str, Any]:
    """Fine-tune, save to `config.output_dir`, and return the summary. `batch_replicas` is the pipeline's."""
    stage = SupervisedStage(config, Phase.SFT, batch_replicas)
    objective = SFTObjective()
    if stage.run.finished:
        return stage.run.finished
    trained = stage.load("model")
    with stage.run.running({"model": trained}):

        def evaluate() -> Metrics:
            loss = stage.evaluate(trained, objective)["eval_loss"]
            return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}  # beyond that, exp overflows

        summary = stage.fit(trained, objective, evaluate)
        if stage.eval_rows:
            before, after = (summary[when]["eval_perplexity"] for when in ("before", "after"))
            logger.info("  held-out perplexity %.2f -> %.2f", before, after)
        stage.finish(trained, summary)
    return summary
