"""One optimizer step, for every stage. Its result does not depend on how its rows are cut up."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from training.engine.ranks import Ranks
from training.engine.trained_model import TrainedModel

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
    means = accumulate(model, objective, rows, batch_size)
    return means | {"skipped": int(not model.step(means["loss"]))}


def accumulate(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int, coefficient: float = 1
) -> dict[str, float]:
    """Add the gradient of the objective's mean loss, times `coefficient`, to the step's."""
    return _run(model, objective, rows, batch_size, coefficient)


def step_together(losses: Sequence[tuple[TrainedModel[Any], float]], allowed: bool = True) -> bool:
    """All the models take their step, or all skip it. Each waits for the rest just before its weights would move."""
    if not losses:
        return allowed
    (model, loss), rest, asked = losses[0], losses[1:], []

    def rest_agrees() -> bool:
        asked.append(True)
        return step_together(rest, allowed)

    applied = model.step(loss, rest_agrees)
    if not asked:
        step_together(rest, allowed=False)
    return applied


@torch.no_grad()
def measure(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> dict[str, float]:
    return _run(model, objective, rows, batch_size, None)


def _run(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int, coefficient: float | None
) -> dict[str, float]:
    count = sum(objective.count(row) for row in rows)
    totals: dict[str, Tensor] = {}
    for batch, weight in _batches(sorted(rows, key=objective.tokens, reverse=True), batch_size, model.ranks):
        if coefficient is None:
            sums = objective.sums(model, batch)
        else:
            with model.training_pass():
                sums = objective.sums(model, batch)
                model.backward(sums["loss"] * (coefficient * weight / count))
        totals = {name: totals.get(name, 0) + weight * value.detach().double() for name, value in sums.items()}
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


def _batches(longest_first: Sequence[Row], batch_size: int, ranks: Ranks) -> Iterator[tuple[Sequence[Row], int]]:
    """This rank's batches. Dealing sorted rows in turn evens out the ranks, and groups lengths for the padded path."""
    own = longest_first[ranks.replica :: ranks.replicas]
    for start in range(0, math.ceil(len(longest_first) / ranks.replicas), batch_size):
        batch = own[start : start + batch_size]
        # ZeRO needs every rank in every pass, so a rank without rows runs the shortest one at weight 0.
        yield (batch, 1) if batch else (longest_first[-1:], 0)
