"""A[i, j]: how a step on batch i changes the loss of batch j. The advantage matrix is S = A^T - A.

Each batch is measured alone, into a few short vectors. So ranks can share a window out, and no gradient outlives its
batch. The first-order term of A is symmetric and cancels in S, so the estimates leave it out.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from d3.balance import whitener
from d3.config import D3Config
from d3.curvature import curvature_along, fisher_diagonal, hutchinson_diagonal, layer_fisher_diagonal
from d3.probe import Probe, Vector
from d3.sketch import Sketch

Measured = dict[str, Tensor]


class WindowProbe:
    """Measures the batches of one window. `number` counts the windows, so that each has random draws of its own."""

    def __init__(self, probe: Probe, config: D3Config, batches: Sequence[Any], number: int) -> None:
        self._probe, self._config, self._batches = probe, config, batches
        self._seed = [config.seed, number]
        self._sketch = Sketch(config.sketch_dim, self._draw(), probe.parameters[0].device)

    def measure(self, index: int) -> Measured:
        config, probe, batch = self._config, self._probe, self._batches[index]
        if config.estimator == "first_order" and config.solver != "balanced":
            return {}
        scales = self._scales if config.solver == "balanced" else None  # first, while no other gradient is held
        measured: Measured = {}
        if config.estimator in ("fisher", "layer_fisher"):
            gradient, count, diagonal = (fisher_diagonal if config.estimator == "fisher" else layer_fisher_diagonal)(
                probe, batch
            )
            measured["diagonal"] = self._sketch(diagonal)
            del diagonal
        else:
            gradient, count = probe.gradient(batch)
        if config.estimator == "hutchinson":
            seeds = [self._draw(index, each) for each in range(config.probes)]
            measured["diagonal"] = torch.stack(
                [self._sketch(hutchinson_diagonal(probe, batch, gradient, seed)) for seed in seeds]
            ).mean(dim=0)
        elif config.estimator == "directional":
            # Never on the batch itself, which curves far more along its own gradient than any other does.
            others = [reference for at, reference in enumerate(self._references) if at != index][: config.probes]
            measured["curvature"] = curvature_along(probe, gradient, others).mean()
        elif config.estimator == "oracle":
            measured["influence"] = self._look_ahead(gradient)
        if "diagonal" in measured:
            measured["squares"] = self._sketch(each.square() for each in gradient)
        if scales is not None:
            measured["count"] = torch.tensor(float(count))
            measured["step"] = self._sketch(each * scale() for each, scale in zip(gradient, scales, strict=True))
        return measured

    def _look_ahead(self, gradient: Vector) -> Tensor:
        before = self._losses
        with self._probe.moved(gradient, -self._config.gamma):
            after = [self._probe.loss(batch) for batch in self._batches]
        return torch.tensor(after, dtype=torch.float64) - torch.tensor(before, dtype=torch.float64)

    @cached_property
    def _losses(self) -> list[float]:
        return [self._probe.loss(batch) for batch in self._batches]

    @cached_property
    def _references(self) -> list[tuple[Any, float]]:
        return [(batch, self._probe.loss(batch)) for batch in islice(self._batches, self._config.probes + 1)]

    @cached_property
    def _scales(self) -> Any:
        return [whitener(each) for each in self._probe.gradient(self._batches[0])[0]]

    def _draw(self, *key: int) -> int:
        return int(np.random.SeedSequence(self._seed, spawn_key=key).generate_state(1)[0])


def stacked(measured: Sequence[Measured], name: str) -> Tensor:
    return torch.stack([each[name] for each in measured])


def advantage_matrix(measured: Sequence[Measured], gamma: float) -> Tensor:
    if "influence" in measured[0]:
        influence = stacked(measured, "influence")
    elif "diagonal" in measured[0]:
        influence = gamma**2 / 2 * stacked(measured, "squares") @ stacked(measured, "diagonal").T
    elif "curvature" in measured[0]:
        influence = gamma**2 / 2 * stacked(measured, "curvature")[:, None].expand(-1, len(measured))
    else:
        influence = torch.zeros(len(measured), len(measured), dtype=torch.float64)
    return influence.T - influence
