"""Estimates of a batch's curvature. None takes a second derivative, which fused attention does not have."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from d3.probe import Probe, Vector, dot, widened
from d3.sketch import signs

# Large enough to stand clear of fp32's rounding, and small enough to stay where the loss is quadratic.
_STEP_PER_WEIGHT, _STEP_LENGTH = 1e-5, 2e-3


def hutchinson_diagonal(probe: Probe, batch: Any, gradient: Vector, seed: int) -> Vector:
    """z * Hz for one vector z of random signs, whose expectation is the Hessian's diagonal."""

    def directions() -> Iterator[Tensor]:  # drawn twice, so that z is never held whole
        generator = torch.Generator(probe.parameters[0].device).manual_seed(seed)
        return (signs(tuple(each.shape), generator).to(each.device) for each in probe.parameters)

    with probe.moved(directions(), _STEP_PER_WEIGHT):
        moved, _ = probe.gradient(batch)
    parts = zip(moved, gradient, directions(), strict=True)
    return [after.sub_(before).mul_(z).div_(_STEP_PER_WEIGHT) for after, before, z in parts]


def fisher_diagonal(probe: Probe, batch: Any) -> tuple[Vector, float, Vector]:
    """The gradient, its count, and the mean square of the examples' gradients; each part is taken for one."""
    squares = [torch.zeros_like(widened(parameter.detach())) for parameter in probe.parameters]

    def add(gradient: Vector, count: float) -> None:
        for square, each in zip(squares, gradient, strict=True):
            square.addcmul_(each, each, value=1 / count)

    gradient, count = probe.gradient(batch, add)
    return gradient, count, [square.div_(count) for square in squares]


def layer_fisher_diagonal(probe: Probe, batch: Any) -> tuple[Vector, float, Vector]:
    """The gradient, its count, and the mean square of each token's share of it in linear layers.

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

    layers = [layer for layer in probe.model.modules() if _is_linear(layer) and layer.weight in squares]
    if not layers:
        raise ValueError("The layer_fisher estimator needs a linear layer's weight among the probed parameters.")
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch))
        gradient, count = probe.gradient(batch)
    return gradient, count, [square.div_(count) for square in squares.values()]


def curvature_along(probe: Probe, gradient: Vector, references: Sequence[tuple[Any, float]]) -> Tensor:
    """g^T H g for each reference batch, given with its loss, by a central difference."""
    if not (length := math.sqrt(dot(gradient, gradient))):
        return torch.zeros(len(references), dtype=torch.float64)
    step, rises = _STEP_LENGTH / length, []
    for sign in (1, -1):
        with probe.moved(gradient, sign * step):
            rises.append([probe.loss(batch) - loss for batch, loss in references])
    return torch.tensor(rises, dtype=torch.float64).sum(dim=0) / step**2


def _is_linear(layer: Any) -> bool:
    # GPT-2's Conv1D is a linear layer with its weight transposed.
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
