"""D3 in the supervised stages: a node of its graph is one optimizer step's global batch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from d3 import D3Config, D3Scheduler
from d3.probe import Part
from d3.scheduler import Window
from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.errors import UserError
from training.folders.layout import WINDOWS
from training.models.blocks import blocks_of
from training.models.passes import passes_alone
from training.models.wrappers import ScalarModel, WrappedModel
from training.trainer.loop import StepPlan
from training.trainer.stage_run import StageRun
from training.trainer.step import Objective

logger = logging.getLogger(__name__)

_PRESETS: dict[str, dict[str, Any]] = {
    "d3_paper": {"estimator": "hutchinson", "solver": "rsr"},
    "d3": {"estimator": "layer_fisher", "solver": "balanced"},
}
_PROBED_BLOCKS = 2
_BY_FINITE_DIFFERENCES = ("hutchinson", "directional", "oracle")


def d3_config(settings: SupervisedSettings) -> D3Config:
    """The preset that --data_order names, with the --d3_ flags on top."""
    given = {name: getattr(settings, f"d3_{name}") for name in ("window", "sketch_dim", "estimator", "solver")}
    given = {name: value for name, value in given.items() if value is not None}
    return D3Config(**_PRESETS[settings.data_order] | given, seed=settings.seed)


def last_blocks(model: WrappedModel) -> list[torch.Tensor]:
    """The parameters of the last blocks, and a score head. A backward pass that stops there costs little."""
    last = nn.ModuleList(blocks_of(model.transformer)[-_PROBED_BLOCKS:]) or model
    # A new score head is 0, so at first nothing else has a gradient.
    head = [model.head.weight] if isinstance(model, ScalarModel) else []
    return [*last.parameters(), *head]


def reordered(
    steps: StepPlan,
    rows_of: Callable[[list[int]], Sequence[Any]],
    model: TrainedModel[Any],
    objective: Objective[Any],
    settings: SupervisedSettings,
    run: StageRun,
) -> Iterator[list[int]]:
    """`steps` are all the run's. Those that a resumed run has taken are not yielded."""
    config = d3_config(settings)
    unsharded = model.weights.unsharded
    ranks = model.ranks
    # The Fisher variant takes each part of a loss for an example.
    size = 1 if config.estimator == "fisher" else settings.per_device_train_batch_size

    def loss(indexes: list[int]) -> Iterator[Part]:
        for batch in passes_alone(rows_of(indexes), objective.tokens, size, unsharded):
            yield objective.sums(unsharded, batch)["loss"], sum(map(objective.count, batch))

    def record(window: Window) -> None:
        advantage = [[float(f"{value:.4g}") for value in row] for row in window.advantage]
        run.folder.add_line(WINDOWS, asdict(window) | {"advantage": advantage})
        logger.info(
            f"  D3, steps {window.start + 1}-{window.start + len(window.order)}: cost {window.cost_before:.3g} -> "
            f"{window.cost_after:.3g}, {window.cyclic_share:.1%} cyclic triples, probed in {window.seconds:.1f} s"
        )

    class Scheduler(D3Scheduler):
        def solve(self, batches: Sequence[Any]) -> Window:
            # A small step is lost in bf16's rounding.
            with model.weights.gathered(torch.float32 if config.estimator in _BY_FINITE_DIFFERENCES else None):
                return super().solve(batches)

        def save_state(self, folder: Path) -> dict[str, Any]:
            return self.state_dict()

        def load_state(self, folder: Path, state: dict[str, Any]) -> None:
            # A run of an earlier release may go on with mended rows, which fill another number of steps.
            if len(state["order"]) != min(config.window, steps.steps - state["start"]):
                state = state | {"start": state["start"] + state["done"], "done": 0, "order": []}
            self.load_state_dict(state)

    def merge(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        model.weights.keep_in_step()
        return ranks.merge(tensors)

    trained = {unsharded.get_parameter(name) for name, own in model.model.named_parameters() if own.requires_grad}
    # LoRA may have been put on other blocks than the last.
    probed = trained if settings.data_order == "d3_paper" else trained.intersection(last_blocks(unsharded)) or trained
    if config.estimator == "layer_fisher" and not any(
        isinstance(layer, nn.Linear | Conv1D) and layer.weight in probed for layer in unsharded.modules()
    ):
        raise UserError("D3 probes linear layers, and only experts train. Add some, or use --data_order random.")
    for borrower in probed:
        borrower.requires_grad_(True)
    method = f"{config.estimator} estimate, {config.solver} solver"
    logger.info("  order: %s (%s), in windows of %d steps", settings.data_order, method, config.window)
    scheduler = Scheduler(
        unsharded, loss, config, on_window=record, rank=ranks.rank, world_size=ranks.size, merge=merge
    )
    run.checkpoints.include("d3", scheduler)
    return scheduler.reorder(steps)
