"""A[i, j]: how a step on batch i changes the loss of batch j. The advantage matrix is S = A^T - A.

Each batch is measured alone, into a few short vectors. So ranks can share a window out, and no gradient outlives its
batch. The first-order term of A is symmetric and cancels in S, so the estimates leave it out. None takes a
second derivative, which fused attention does not have.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from d3.config import D3Config
from d3.probe import Probe, Vector, widened
from d3.sketch import Sketch, signs
from d3.solvers import whitener

Measured = dict[str, Tensor]
# Large enough to stand clear of fp32's rounding, and small enough to stay where the loss is quadratic.
_STEP_PER_WEIGHT = 1e-5
_STEP_LENGTH = 2e-3


class Fisher(NamedTuple):
    gradient: Vector
    size: float  # the count that the loss is a mean over
    diagonal: Vector


class WindowProbe:
    """Measures the batches of one window. `number` counts the windows, so that each has random draws of its own."""

    def __init__(self, probe: Probe, config: D3Config, batches: Sequence[Any], number: int) -> None:
        self._probe = probe
        self._config = config
        self._batches = batches
        self._seed = [config.seed, number]
        self._sketch = Sketch(config.sketch_dim, self._draw(), probe.parameters[0].device)
        self._loss = cache(lambda index: probe.loss(batches[index]))  # at the weights as they are

    def measure(self, index: int) -> Measured:
        """The sketches and figures of that batch which the estimator and the solver need."""
        config = self._config
        probe = self._probe
        batch = self._batches[index]
        if config.estimator == "first_order" and config.solver != "balanced":
            return {}
        scales = self._scales if config.solver == "balanced" else None  # first, while no other gradient is held
        measured: Measured = {}
        if config.estimator in ("fisher", "layer_fisher"):
            estimate = fisher_diagonal if config.estimator == "fisher" else layer_fisher_diagonal
            gradient, count, diagonal = estimate(probe, batch)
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
            others = [at for at in range(len(self._batches)) if at != index][: config.probes]
            references = [(self._batches[at], self._loss(at)) for at in others]
            measured["curvature"] = curvature_along(probe, gradient, references).mean()
        elif config.estimator == "oracle":
            measured["influence"] = self._look_ahead(gradient)
        if "diagonal" in measured:
            measured["squares"] = self._sketch(each.square() for each in gradient)
        if scales is not None:
            measured["count"] = torch.tensor(float(count))
            measured["step"] = self._sketch(each * scale() for each, scale in zip(gradient, scales, strict=True))
        return measured

    def _look_ahead(self, gradient: Vector) -> Tensor:
        before = [self._loss(index) for index in range(len(self._batches))]
        with self._probe.moved(gradient, -self._config.gamma):
            after = [self._probe.loss(batch) for batch in self._batches]
        return torch.tensor(after, dtype=torch.float64) - torch.tensor(before, dtype=torch.float64)

    @cached_property
    def _scales(self) -> list[Callable[[], Tensor]]:
        return [whitener(each) for each in self._probe.gradient(self._batches[0])[0]]

    def _draw(self, *key: int) -> int:
        return int(np.random.SeedSequence(self._seed, spawn_key=key).generate_state(1)[0])


def stacked(measured: Sequence[Measured], name: str) -> Tensor:
    """That entry of every batch, [batches, ...]."""
    return torch.stack([each[name] for each in measured])


def advantage_matrix(measured: Sequence[Measured], gamma: float) -> Tensor:
    """S, [batches, batches]."""
    if "influence" in measured[0]:
        influence = stacked(measured, "influence")
    elif "diagonal" in measured[0]:
        influence = gamma**2 / 2 * stacked(measured, "squares") @ stacked(measured, "diagonal").T
    elif "curvature" in measured[0]:
        influence = gamma**2 / 2 * stacked(measured, "curvature")[:, None].expand(-1, len(measured))
    else:
        influence = torch.zeros(len(measured), len(measured), dtype=torch.float64)
    return influence.T - influence


def hutchinson_diagonal(probe: Probe, batch: Any, gradient: Vector, seed: int) -> Vector:
    """z * Hz for one vector z of random signs, whose expectation is the Hessian's diagonal."""

    def directions() -> Iterator[Tensor]:  # drawn twice, so that z is never held whole
        generator = torch.Generator(probe.parameters[0].device).manual_seed(seed)
        return (signs(tuple(each.shape), generator).to(each.device) for each in probe.parameters)

    with probe.moved(directions(), _STEP_PER_WEIGHT):
        moved, _ = probe.gradient(batch)
    parts = zip(moved, gradient, directions(), strict=True)
    return [after.sub_(before).mul_(z).div_(_STEP_PER_WEIGHT) for after, before, z in parts]


def fisher_diagonal(probe: Probe, batch: Any) -> Fisher:
    """The diagonal is the mean square of the examples' gradients; each part is taken for one."""
    squares = [torch.zeros_like(widened(parameter.detach())) for parameter in probe.parameters]

    def add(gradient: Vector, count: float) -> None:
        for square, each in zip(squares, gradient, strict=True):
            square.addcmul_(each, each, value=1 / count)

    gradient, count = probe.gradient(batch, add)
    return Fisher(gradient, count, [square.div_(count) for square in squares])


def layer_fisher_diagonal(probe: Probe, batch: Any) -> Fisher:
    """The diagonal is the mean square of each token's share of it in linear layers.

    That share is an outer product, so its squares sum to (output gradient^2)^T (input^2): one more matmul, no noise.
    """
    squares = {parameter: torch.zeros_like(widened(parameter.detach())) for parameter in probe.parameters}

    def watch(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        def add(output_gradient: Tensor) -> None:
            outs, ins = (widened(each).reshape(-1, each.shape[-1]).square() for each in (output_gradient, seen))
            left, right = (outs, ins) if isinstance(layer, nn.Linear) else (ins, outs)
            squares[layer.weight].addmm_(left.T, right)

        if output.requires_grad:
            seen = inputs[0].detach()
            output.register_hook(add)
        return output.clone()  # an in-place activation on the output itself would lose the hook

    # GPT-2's Conv1D is a linear layer with its weight transposed.
    linear = (each for each in probe.model.modules() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D")
    layers = [layer for layer in linear if layer.weight in squares]
    if not layers:
        raise ValueError("The layer_fisher estimator needs a linear layer's weight among the probed parameters.")
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch))
        gradient, count = probe.gradient(batch)
    return Fisher(gradient, count, [square.div_(count) for square in squares.values()])


def curvature_along(probe: Probe, gradient: Vector, references: Sequence[tuple[Any, float]]) -> Tensor:
    """g^T H g for each reference batch, given with its loss, by a central difference."""
    if not (length := math.sqrt(sum(float(each.square().sum()) for each in gradient))):
        return torch.zeros(len(references), dtype=torch.float64)
    step = _STEP_LENGTH / length
    rises = []
    for sign in (1, -1):
        with probe.moved(gradient, sign * step):
            rises.append([probe.loss(batch) - loss for batch, loss in references])
    return torch.tensor(rises, dtype=torch.float64).sum(dim=0) / step**2
