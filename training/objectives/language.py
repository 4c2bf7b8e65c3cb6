"""The objective of SFT, which PPO's pre-training loss shares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import pack, predicting
from data_utils.phases.phase_dataset import IGNORED_LABEL
from training.models.heads import HeadOutput, SequenceLoss

Row = Mapping[str, Any]  # `input_ids` and `labels`, and perhaps `branches` that have their own


class SFTObjective:
    """Cross-entropy on the labelled tokens."""

    def tokens(self, row: Row) -> int:
        return sum(len(each["input_ids"]) - each.get("shared", 0) for each in _sequences(row))

    def count(self, row: Row) -> int:
        return sum(len(_labelled(each)) for each in _sequences(row))

    def sequences(self, row: Row) -> list[Tensor]:
        return [each["input_ids"] for each in _sequences(row)]

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = pack([[predicting(each["input_ids"], _labelled(each)) for each in _sequences(row)] for row in rows])
        targets = torch.cat([each["labels"][_labelled(each)] for row in rows for each in _sequences(row)])
        loss = SequenceLoss(lambda log_probs: -log_probs.sum(), [len(row.wanted) for row in batch.rows], per_token=True)
        return {"loss": model(batch, targets, loss=loss).loss}


def _sequences(row: Row) -> list[Row]:
    return [row, *row.get("branches", ())]


def _labelled(row: Row) -> Tensor:
    return (row["labels"] != IGNORED_LABEL).nonzero().squeeze(1)
