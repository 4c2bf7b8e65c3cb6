"""One optimizer step, for every stage. Its result does not depend on how its rows are cut up."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from training.engine.trained_model import TrainedModel
from training.models.passes import share_out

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
    for batch, weight in _batches(model, rows, list(map(objective.tokens, rows)), batch_size):
        if coefficient is None:
            sums = objective.sums(model, batch)
        else:
            with model.training_pass():
                sums = objective.sums(model, batch)
                model.backward(sums["loss"] * (coefficient * weight / count))
        totals = {name: totals.get(name, 0) + weight * value.detach().double() for name, value in sums.items()}
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


def _batches(
    model: TrainedModel[Any], rows: Sequence[Row], tokens: Sequence[int], batch_size: int
) -> Iterator[tuple[Sequence[Row], int]]:
    """This rank's batches, with their weights."""
    ranks, wrapped = model.ranks, model.model
    for places in share_out(tokens, batch_size, ranks.replicas, wrapped.tokens_per_pass, wrapped.packed)[ranks.replica]:
        # ZeRO needs every rank in every pass, so a rank without rows runs the shortest one at weight 0.
        yield ([rows[place] for place in places], 1) if places else ([rows[tokens.index(min(tokens))]], 0)
