"""From the passes of all ranks to one sketch for each row, the same on every rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from d3.rows.sketches import Whitener
from training.engine.trained_model import TrainedModel
from training.models.passes import passes_alone
from training.models.wrappers import ScalarModel
from training.objectives.preference import AnswerObjective, Row
from training.trainer.ordering.taps import PLACE, Reading, Tap, signed_answers
from training.trainer.step import Objective


class Sketched(NamedTuple):
    """Each is [rows, ...], on the CPU. A sketch that is not finite tells nothing."""

    sketches: Tensor
    counts: Tensor  # of the positions that it sums
    margins: Tensor  # of a reward model's scores; otherwise 0
    vetoed: Tensor


class Sketcher:
    """All ranks call its methods together."""

    def __init__(self, model: TrainedModel[Any], objective: Objective[Row], sketch_dim: int, seed: int) -> None:
        self.tap = Tap(objective, model.model, sketch_dim, seed)
        self._model = model
        self._objective = objective
        self._is_scalar = isinstance(model.model, ScalarModel)

    def of_passes(self, rows: int, updates_whitener: bool) -> Sketched:
        """Of the so many rows that the tap has seen since the last call."""
        readings = self.tap.readings
        self.tap.readings = []
        if not self._is_scalar and (updates_whitener or not self.tap.whitener):
            self._whiten(readings)
        found = torch.cat([torch.column_stack([each.table, each.table.new_tensor(each.counts)]) for each in readings])
        places = torch.tensor([place for each in readings for place in each.places], device=found.device)
        counted = places >= 0
        table = found.new_zeros(rows, found.shape[1]).index_copy_(0, places[counted], found[counted])
        table = self._model.ranks.total(table).cpu()
        return Sketched(table[:, :-3], table[:, -1], table[:, -3], table[:, -2] > 0)

    def of_target(self, rows: Sequence[Row], batch_size: int) -> Tensor:
        """[rows, dim]. They go through a copy that no optimizer knows, and backward only through its head."""
        ranks = self._model.ranks
        placed = [{**row, PLACE: place} for place, row in enumerate(rows)]
        own = placed[ranks.replica :: ranks.replicas]
        objective = self._objective
        with self._model.weights.gathered() as model:
            for batch in passes_alone(own or placed[:1], objective.tokens, batch_size, self._model.model):
                watched = self.tap.watching(model, batch, int(bool(own)))
                if isinstance(objective, AnswerObjective):  # its loss would need a reference, and only scales them
                    log_probs = objective.log_probs(watched, batch)
                    signs = log_probs.new_tensor([[sign for _, sign in signed_answers(row)] for row in batch])
                    loss = -(signs * log_probs).sum()
                else:
                    loss = objective.sums(watched, batch)["loss"]
                if not self._is_scalar:
                    loss.backward()
        return self.of_passes(len(rows), updates_whitener=False).sketches

    def _whiten(self, readings: list[Reading]) -> None:
        own = torch.stack([each.moments * (each.places[0] >= 0) for each in readings]).sum(dim=0)
        moments = self._model.ranks.total(own).cpu()
        moments = moments if moments.isfinite().all() else torch.zeros_like(moments)  # fp16 has overflowed
        whitener = self.tap.whitener.after(moments) if self.tap.whitener else Whitener(moments)
        for reading in readings:
            reading.sketch(whitener)
        self.tap.whitener = whitener
