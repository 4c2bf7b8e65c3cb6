"""D3 in the supervised stages: a node of its graph is one optimizer step's global batch."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from d3 import D3Config, D3Scheduler
from d3.probe import Part
from d3.scheduler import Window
from training.config.groups import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.models.wrappers import ScalarModel, WrappedModel
from training.reporting.run_folder import RunFolder
from training.step import Objective

logger = logging.getLogger(__name__)

_PRESETS: dict[str, dict[str, Any]] = {
    "d3_paper": {"estimator": "hutchinson", "solver": "rsr"},
    "d3": {"estimator": "layer_fisher", "solver": "balanced"},
}
_PROBED_BLOCKS = 2
_BY_FINITE_DIFFERENCES = ("hutchinson", "directional", "oracle")


def d3_config(settings: SupervisedSettings) -> D3Config:
    given = {name: getattr(settings, f"d3_{name}") for name in ("window", "sketch_dim", "estimator", "solver")}
    given = {name: value for name, value in given.items() if value is not None}
    return D3Config(**_PRESETS[settings.data_order] | given, seed=settings.seed)


def last_blocks(model: WrappedModel) -> list[torch.Tensor]:
    """The parameters of the last blocks, and a score head. A backward pass that stops there costs little."""
    stacks = [module for module in model.transformer.base_model.modules() if isinstance(module, nn.ModuleList)]
    last = max(stacks, key=lambda stack: len(list(stack.parameters())))[-_PROBED_BLOCKS:] if stacks else model
    # A new score head is 0, so at first nothing else has a gradient.
    head = [model.head.weight] if isinstance(model, ScalarModel) else []
    return [*last.parameters(), *head]


def reordered(
    steps: Iterable[list[int]],
    rows_of: Callable[[list[int]], Sequence[Any]],
    model: TrainedModel[Any],
    objective: Objective[Any],
    settings: SupervisedSettings,
    folder: RunFolder,
) -> Iterator[list[int]]:
    config, twin, ranks = d3_config(settings), model.twin, model.ranks
    # The Fisher variant takes each part of a loss for an example.
    size = 1 if config.estimator == "fisher" else settings.per_device_train_batch_size

    def loss(indexes: list[int]) -> Iterator[Part]:
        rows = sorted(rows_of(indexes), key=objective.tokens, reverse=True)
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield objective.sums(twin, batch)["loss"], sum(map(objective.count, batch))

    def record(window: Window) -> None:
        folder.log_window(window)
        logger.info(
            f"  D3, steps {window.start + 1}-{window.start + len(window.order)}: cost {window.cost_before:.3g} -> "
            f"{window.cost_after:.3g}, {window.cyclic_share:.1%} cyclic triples, probed in {window.seconds:.1f} s"
        )

    class Scheduler(D3Scheduler):
        def solve(self, batches: Sequence[Any]) -> Window:
            # A small step is lost in bf16's rounding.
            with model.lent(torch.float32 if config.estimator in _BY_FINITE_DIFFERENCES else None):
                return super().solve(batches)

    probed = set(twin.parameters() if settings.data_order == "d3_paper" else last_blocks(twin))
    for borrower, parameter in zip(twin.parameters(), model.model.parameters(), strict=True):
        borrower.requires_grad_(parameter.requires_grad and borrower in probed)
    logger.info(
        "  order: %s (%s estimate, %s solver), in windows of %d steps",
        *(settings.data_order, config.estimator, config.solver, config.window),
    )
    scheduler = Scheduler(
        twin, loss, config, on_window=record, rank=ranks.rank, world_size=ranks.size, merge=ranks.merge
    )
    return scheduler.reorder(steps)
