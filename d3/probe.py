"""Losses and gradients at, and near, the current weights. It leaves the weights and their `.grad` as they were."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Part = tuple[Tensor, float]  # a sum of losses, and how many tokens or examples it is over
Loss = Callable[[Any], Tensor | Iterable[Part]]
Vector = list[Tensor]  # one tensor for each probed parameter
_TOO_COARSE = (
    "This estimator takes small steps, which half precision and autocast round away. "
    'Probe in float32, or use estimator="layer_fisher".'
)


class Probe:
    def __init__(self, model: nn.Module, loss: Loss, parameters: Iterable[nn.Parameter] | None = None) -> None:
        self.model = model
        self._loss = loss
        given = model.parameters() if parameters is None else parameters
        self.parameters = [parameter for parameter in given if parameter.requires_grad]
        if not self.parameters:
            raise ValueError("D3 has no parameter to probe: none of those it was given requires a gradient.")

    def parts(self, batch: Any, examples_apart: bool = False) -> Iterator[Part]:
        """Every pass starts from the same random state, so two passes differ only by their weights."""
        with torch.random.fork_rng(list({parameter.device for parameter in self.parameters if parameter.is_cuda})):
            result = self._loss(batch)
            if isinstance(result, Tensor) and examples_apart:
                raise ValueError(
                    "With a batch's mean loss, the fisher estimator's S is 0. Yield (loss, 1) per example."
                )
            yield from [(result, 1)] if isinstance(result, Tensor) else result

    @torch.no_grad()
    def loss(self, batch: Any) -> float:
        """The batch's mean loss."""
        totals, counts = zip(*((float(total), count) for total, count in self.parts(batch)), strict=True)
        return sum(totals) / sum(counts)

    @torch.enable_grad()
    def gradient(self, batch: Any, each_part: Callable[[Vector, float], None] | None = None) -> tuple[Vector, float]:
        """The gradient of the batch's mean loss, and its count."""
        summed: Vector = []
        counted = 0.0
        for total, count in self.parts(batch, examples_apart=each_part is not None):
            if _has_reentrant_checkpoint(total):
                raise ValueError("D3 cannot take gradients through reentrant checkpoints. Pass use_reentrant=False.")
            # autograd.grad neither writes .grad nor fires the hooks that reduce gradients across ranks.
            gradient = list(map(widened, torch.autograd.grad(total, self.parameters, materialize_grads=True)))
            if each_part:
                each_part(gradient, count)
            # Out of place the first time: autograd may return views, or one tensor for two parameters.
            summed = [a.add_(b) for a, b in zip(summed, gradient, strict=True)] if summed else _copied(gradient)
            counted += count
            del gradient
        return [each.div_(counted) for each in summed], counted

    @contextmanager
    def moved(self, direction: Iterable[Tensor], scale: float) -> Iterator[None]:
        """The weights plus scale x direction. They are swapped out, not edited: subtracting again would round."""
        if any(parameter.element_size() < 4 for parameter in self.parameters):
            raise ValueError(_TOO_COARSE)
        originals = [parameter.data for parameter in self.parameters]
        leaves = [module for module in self.model.modules() if not any(True for _ in module.children())]
        hooks = [leaf.register_forward_pre_hook(self._refuse_autocast) for leaf in leaves]
        try:
            for parameter, step in zip(self.parameters, direction, strict=True):
                parameter.data = torch.add(parameter.data, step, alpha=scale).to(parameter.dtype)
            yield
        finally:
            for parameter, original in zip(self.parameters, originals, strict=True):
                parameter.data = original
            for hook in hooks:
                hook.remove()

    def _refuse_autocast(self, *_: Any) -> None:
        if torch.is_autocast_enabled(self.parameters[0].device.type):
            raise ValueError(_TOO_COARSE)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, so that running statistics stay as they are."""
        modes = {module: module.training for module in self.model.modules()}
        for module in modes:
            # Transformers checkpoints only the layers that are in training mode, and memory may depend on it.
            module.training = module.training and bool(getattr(module, "gradient_checkpointing", False))
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def widened(tensor: Tensor) -> Tensor:
    """Dense, and in at least fp32."""
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Such a checkpoint hides its parameters from the graph, so their gradients would come out as 0 in silence."""
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _copied(gradient: Vector) -> Vector:
    for index, each in enumerate(gradient):
        gradient[index] = each.clone(memory_format=torch.contiguous_format)
    return gradient
