"""The objective of SFT, which PPO's pre-training loss shares."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from data_utils.batching import pack, predicting
from data_utils.phases.phase_dataset import IGNORED_LABEL
from training.models.heads import HeadOutput, SequenceLoss

Row = Mapping[str, Tensor]


class SFTObjective:
    """Cross-entropy on the labelled tokens."""

    def tokens(self, row: Row) -> int:
        return len(row["input_ids"])

    def count(self, row: Row) -> int:
        return len(_labelled(row))

    def sums(self, model: Callable[..., HeadOutput], rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = pack([[predicting(row["input_ids"], _labelled(row))] for row in rows])
        targets = torch.cat([row["labels"][_labelled(row)] for row in rows])
        loss = SequenceLoss(lambda log_probs: -log_probs.sum(), [len(row.wanted) for row in batch.rows], per_token=True)
        return {"loss": model(batch, targets, loss=loss).loss}


def _labelled(row: Row) -> Tensor:
    return (row["labels"] != IGNORED_LABEL).nonzero().squeeze(1)
