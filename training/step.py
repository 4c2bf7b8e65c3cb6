"""One optimizer step, for every stage. Its result does not depend on how its rows are cut up."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from training.engine.ranks import Ranks
from training.engine.trained_model import TrainedModel
from training.errors import UserError

Row = TypeVar("Row", contravariant=True)


class Objective(Protocol[Row]):
    def tokens(self, row: Row) -> int:
        """The row's real tokens."""
        ...

    def count(self, row: Row) -> int:
        """What the row adds to the loss's denominator: its labelled tokens, or 1 for a pair."""
        ...

    def sums(self, model: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Tensor]:
        """The "loss" and any other figures, each summed over the rows."""
        ...


def optimizer_step(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> dict[str, float]:
    """Train on one global batch, which every rank passes whole. Returns the objective's means."""
    means = _run(model, objective, rows, batch_size, train=True)
    if not math.isfinite(means["loss"]):
        raise UserError(f"The {model.name}'s loss is {means['loss']}, so nothing was saved. Lower its learning rate.")
    model.step()
    return means


@torch.no_grad()
def measure(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> dict[str, float]:
    return _run(model, objective, rows, batch_size, train=False)


def _run(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int, train: bool
) -> dict[str, float]:
    count = sum(objective.count(row) for row in rows)
    totals: dict[str, Tensor] = {}
    for batch, weight in _batches(sorted(rows, key=objective.tokens, reverse=True), batch_size, model.ranks):
        sums = objective.sums(model, batch)
        if train:
            model.backward(sums["loss"] * (weight / count))
        totals = {name: totals.get(name, 0) + weight * value.detach().double() for name, value in sums.items()}
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


def _batches(longest_first: Sequence[Row], batch_size: int, ranks: Ranks) -> Iterator[tuple[Sequence[Row], int]]:
    """This rank's batches. Dealing sorted rows in turn evens out the ranks, and groups lengths for the padded path."""
    own = longest_first[ranks.rank :: ranks.size]
    for start in range(0, math.ceil(len(longest_first) / ranks.size), batch_size):
        batch = own[start : start + batch_size]
        # ZeRO needs every rank in every pass, so a rank without rows runs the shortest one at weight 0.
        yield (batch, 1) if batch else (longest_first[-1:], 0)
