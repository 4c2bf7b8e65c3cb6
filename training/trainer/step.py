"""One optimizer step, for every stage. Its result does not depend on how its rows are cut up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from training.engine.trained_model import TrainedModel
from training.models.passes import share_out

Row = TypeVar("Row", contravariant=True)


class Objective(Protocol[Row]):
    """What a stage minimises. A row is never split between passes."""

    def tokens(self, row: Row) -> int:
        """The row's real tokens."""

    def count(self, row: Row) -> int:
        """What the row adds to the loss's denominator: its labelled tokens, or 1 for a pair."""

    def sums(self, model: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Tensor]:
        """The "loss" and any other figures, each summed over the rows."""


def optimizer_step(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> dict[str, float]:
    """Train on one global batch, which every rank passes whole. Returns the objective's means."""
    means = accumulate(model, objective, rows, batch_size)
    return means | {"skipped": int(not model.step(means["loss"]))}


def accumulate(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int, coefficient: float = 1
) -> dict[str, float]:
    """Add the gradient of the objective's mean loss, times `coefficient`, to the step's. Returns its means."""
    count = sum(map(objective.count, rows))
    totals: dict[str, Tensor] = {}
    for batch, weight in _passes(model, objective, rows, batch_size):
        with model.training_pass():
            sums = objective.sums(model, batch)
            model.backward(sums["loss"] * (coefficient * weight / count))
        totals = _added(totals, sums, weight)
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


@torch.no_grad()
def measure(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int, gather_once: bool = False
) -> dict[str, float]:
    """The objective's means, without a gradient. `gather_once` runs a sharded model as a rollout does."""
    count = sum(map(objective.count, rows))
    totals: dict[str, Tensor] = {}
    with model.weights.reading() if gather_once else nullcontext(model) as forward:
        for batch, weight in _passes(model, objective, rows, batch_size):
            totals = _added(totals, objective.sums(forward, batch), weight)
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


def step_together(actor: TrainedModel[Any], loss: float, critic: TrainedModel[Any], value_loss: float) -> bool:
    """Both take their step, or both skip it. The actor waits for the critic just before its weights would move."""
    was_asked = False

    def critic_agrees() -> bool:
        nonlocal was_asked
        was_asked = True
        return critic.step(value_loss)

    applied = actor.step(loss, critic_agrees)
    if not was_asked:
        critic.step(value_loss, lambda: False)
    return applied


def _passes(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> Iterator[tuple[Sequence[Row], int]]:
    """This rank's batches, with their weights."""
    tokens = list(map(objective.tokens, rows))
    shares = share_out(tokens, batch_size, model.ranks.replicas, model.model.tokens_per_pass, not model.model.pads)
    for places in shares[model.ranks.replica]:
        # ZeRO needs every rank in every pass, so a rank without rows runs the shortest one at weight 0.
        yield ([rows[place] for place in places], 1) if places else ([rows[tokens.index(min(tokens))]], 0)


def _added(totals: dict[str, Tensor], sums: dict[str, Tensor], weight: int) -> dict[str, Tensor]:
    return {name: totals.get(name, 0) + weight * value.detach().double() for name, value in sums.items()}
