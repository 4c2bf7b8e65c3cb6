"""One optimizer step, for every stage. Its result does not depend on how its rows are cut up."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from data_utils.batching import PackedBatch, TokenRow, pack
from training.engine.trained_model import TrainedModel
from training.models.passes import share_out
from training.models.router import Routers, Routes

Row = TypeVar("Row", contravariant=True)

# What `accumulate` reports of a mixture of experts.
ROUTER_METRICS = ("expert_imbalance", "router_aux_loss")


class Objective(Protocol[Row]):
    """What a stage minimises. A row is never split between passes."""

    def tokens(self, row: Row) -> int:
        """The row's real tokens."""

    def count(self, row: Row) -> int:
        """What the row adds to the loss's denominator: its labelled tokens, or 1 for a pair."""

    def sequences(self, row: Row) -> list[Tensor]:
        """The whole token ids of each sequence that `sums` gives the model for this row."""

    def sums(self, model: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Tensor]:
        """The "loss" and any other figures, each summed over the rows."""


# From the model, a training pass's rows and its weight, to what runs that pass.
Observer = Callable[[Callable[..., Any], Sequence[Any], int], Callable[..., Any]]


def unobserved(model: Callable[..., Any], rows: Sequence[Any], weight: int) -> Callable[..., Any]:
    return model


def optimizer_step(
    model: TrainedModel[Any],
    objective: Objective[Row],
    rows: Sequence[Row],
    batch_size: int,
    observer: Observer = unobserved,
) -> dict[str, float]:
    """Train on one global batch, which every rank passes whole. Returns the objective's means."""
    means = accumulate(model, objective, rows, batch_size, observer)
    return means | {"skipped": int(not model.step(means["loss"]))}


def accumulate(
    model: TrainedModel[Any],
    objective: Objective[Row],
    rows: Sequence[Row],
    batch_size: int,
    observer: Observer = unobserved,
) -> dict[str, float]:
    """Add the gradient of the objective's mean loss, and of the routers' loss, to the step's. Returns the means."""
    if model.routers:
        return _accumulate_with_routers(model, model.routers, objective, rows, batch_size, observer)
    return accumulate_alone(model, objective, rows, batch_size, observer=observer)


def accumulate_alone(
    model: TrainedModel[Any],
    objective: Objective[Row],
    rows: Sequence[Row],
    batch_size: int,
    coefficient: float = 1,
    observer: Observer = unobserved,
) -> dict[str, float]:
    """Add the gradient of the objective's mean loss, times `coefficient`, and nothing else. Returns its means."""
    count = _count(objective, rows)
    totals: dict[str, Tensor] = {}

    def loss_of(batch: Sequence[Row], weight: int) -> Tensor:
        sums = objective.sums(observer(model, batch, weight), batch)
        _add(totals, sums, weight)
        return sums["loss"] * (coefficient * weight / count)

    model.train_on([partial(loss_of, *each) for each in _passes(model, objective, rows, batch_size)])
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


@torch.no_grad()
def measure(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> dict[str, float]:
    """The objective's means, without a gradient."""
    count = _count(objective, rows)
    totals: dict[str, Tensor] = {}
    for batch, weight in _passes(model, objective, rows, batch_size):
        _add(totals, objective.sums(model, batch), weight)
    return {name: total / count for name, total in model.ranks.sum(totals).items()}


def own_passes(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> list[Sequence[Row]]:
    """The batches of `accumulate` that count on this rank."""
    return [batch for batch, weight in _passes(model, objective, rows, batch_size) if weight]


@torch.no_grad()
def rehearse(
    model: TrainedModel[Any], forward: Callable[..., Any], objective: Objective[Row], batch: Sequence[Row]
) -> None:
    """Give `forward` the very pass that `accumulate` gives `model`. In half precision no other has the same numbers."""
    objective.sums(as_in_training(model, forward, objective, batch), batch)


def as_in_training(
    model: TrainedModel[Any], forward: Callable[..., Any], objective: Objective[Row], batch: Sequence[Row]
) -> Callable[..., Any]:
    """`forward`, with the tokens that a training pass of `model` adds to the objective's."""
    return _on_whole_rows(forward, list(map(objective.sequences, batch))) if model.routers else forward


def passes_by_replica(model: TrainedModel[Any], tokens: Sequence[int], batch_size: int) -> list[list[list[int]]]:
    """How a step or a measurement is cut up, as places in `tokens`."""
    ranks = model.ranks
    packed = not model.model.pads
    return share_out(tokens, batch_size, ranks.replicas, model.model.tokens_per_pass, packed, ranks.pipeline_size)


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


def _accumulate_with_routers(
    model: TrainedModel[Any],
    routers: Routers,
    objective: Objective[Row],
    rows: Sequence[Row],
    batch_size: int,
    observer: Observer,
) -> dict[str, float]:
    """The load-balancing loss needs the experts' shares of the whole step before the first backward pass."""

    def forward(batch: Sequence[Row], weight: int, observer: Observer = unobserved) -> tuple[dict[str, Tensor], Tensor]:
        with routers.recording():
            sums = objective.sums(as_in_training(model, observer(model, batch, weight), objective, batch), batch)
        return sums, weight * routers.take_routes()

    passes = list(_passes(model, objective, rows, batch_size))
    foreseen = []
    # The first pass shows its own routes in time, unless a pipeline's other stages are still waiting for it.
    first = int(model.ranks.pipeline_size == 1)
    for ahead, (batch, weight) in enumerate(passes[first:] if routers.coefficient else (), start=first):
        with torch.no_grad(), model.training_pass(ahead):
            foreseen.append(forward(batch, weight)[1])
    count = _count(objective, rows)
    totals: dict[str, Tensor] = {}
    taken = []
    expected = _over_all_ranks(model, foreseen) if foreseen and not first else None

    def loss_of(batch: Sequence[Row], weight: int) -> Tensor:
        nonlocal expected
        sums, routes = forward(batch, weight, observer)
        _add(totals, sums, weight)
        taken.append(routes.detach())
        loss = sums["loss"] * (weight / count)
        if not routers.coefficient:
            return loss
        expected = expected or _over_all_ranks(model, taken + foreseen)
        return loss + routers.coefficient * Routes(*routes).balancing_loss(expected).float()

    model.train_on([partial(loss_of, *each) for each in passes])
    step = _over_all_ranks(model, taken)
    routers.add_load(step.load)
    means = {name: total / count for name, total in model.ranks.sum(totals).items()}
    means["expert_imbalance"] = float(step.imbalance())
    if routers.coefficient is not None:
        means["router_aux_loss"] = float(step.balancing_loss(step))
    return means


def _on_whole_rows(model: Callable[..., Any], groups: list[list[Tensor]]) -> Callable[..., Any]:
    """An objective leaves out the last tokens, which predict nothing. The routers' loss counts them."""

    def forward(batch: PackedBatch, *inputs: Any, **options: Any) -> Any:
        wanted = (row.wanted for row in batch.rows)
        return model(pack([[TokenRow(ids, next(wanted)) for ids in group] for group in groups]), *inputs, **options)

    return forward


def _count(objective: Objective[Row], rows: Sequence[Row]) -> int:
    """If every token is masked the sums are 0, and so are the means."""
    return max(1, sum(map(objective.count, rows)))


def _over_all_ranks(model: TrainedModel[Any], routes: list[Tensor]) -> Routes:
    return Routes(*model.ranks.total(torch.stack(routes).sum(dim=0), is_of_blocks=True))


def _passes(
    model: TrainedModel[Any], objective: Objective[Row], rows: Sequence[Row], batch_size: int
) -> Iterator[tuple[Sequence[Row], int]]:
    """This rank's batches, with their weights."""
    tokens = list(map(objective.tokens, rows))
    for places in passes_by_replica(model, tokens, batch_size)[model.ranks.replica]:
        # ZeRO needs every rank in every pass, so a rank without rows runs the shortest one at weight 0.
        yield ([rows[place] for place in places], 1) if places else ([rows[tokens.index(min(tokens))]], 0)


def _add(totals: dict[str, Tensor], sums: dict[str, Tensor], weight: int) -> None:
    for name, value in sums.items():
        totals[name] = totals.get(name, 0) + weight * value.detach().double()
