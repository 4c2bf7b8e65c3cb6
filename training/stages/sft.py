"""Stage 1: supervised fine-tuning."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import pack, predicting
from data_utils.phase_dataset import IGNORED_LABEL
from data_utils.splits import Phase
from training.config.commands import SFTConfig
from training.loop import Metrics
from training.stages.supervised import Row, SupervisedStage
from training.step import measure

logger = logging.getLogger(__name__)


class SFTObjective:
    """Cross-entropy on the labelled tokens."""

    def tokens(self, row: Row) -> int:
        return len(row["input_ids"])

    def count(self, row: Row) -> int:
        return len(_labelled(row))

    def sums(self, model: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = pack([[predicting(row["input_ids"], _labelled(row))] for row in rows])
        log_probs, _ = model(batch, torch.cat([row["labels"][_labelled(row)] for row in rows]))
        return {"loss": -log_probs.sum()}


def _labelled(row: Row) -> Tensor:
    return (row["labels"] != IGNORED_LABEL).nonzero().squeeze(1)


def run_sft(config: SFTConfig) -> dict[str, Any]:
    """Fine-tune, save to `config.output_dir`, and return the summary."""
    stage, objective = SupervisedStage(config, Phase.SFT), SFTObjective()
    model = stage.source.language_model(stage.dtype, stage.ranks.device, stage.data.longest)
    with stage.training("model", model) as trained:

        def evaluate() -> Metrics:
            loss = measure(trained, objective, stage.eval_rows, config.per_device_eval_batch_size)["loss"]
            return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}  # beyond that, exp overflows

        summary = stage.fit(trained, objective, evaluate)
        if stage.eval_rows:
            before, after = (summary[when]["eval_perplexity"] for when in ("before", "after"))
            logger.info("  held-out perplexity %.2f -> %.2f", before, after)
        stage.finish(trained, summary)
    return summary
