"""The gradient and the step of a model without ZeRO, in any precision.

DeepSpeed's own sum half-precision gradients in half precision, launch twenty kernels and wait for the device once for
each weight, and under tensor parallelism clip by the norm of one rank's shards.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from training.engine.ranks import Ranks
from training.models.fast.in_place import accumulate_in_place
from training.models.rounding import round_into


class Zero0:
    """It takes the place of those in `engine`. A pipeline's has only the weights of `model`, and not its layers."""

    def __init__(self, engine: Any, ranks: Ranks, model: nn.Module | None = None) -> None:
        self._ranks = ranks
        self._limit = engine.gradient_clipping()
        self._weights = [each for each in engine.module.parameters() if each.requires_grad]
        self._wrapper = wrapper = engine.optimizer
        self.masters: dict[nn.Parameter, Tensor] = {}  # the fp32 copies of half-precision weights
        if engine.optimizer is not engine.basic_optimizer:
            for weights, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
                self.masters.update(zip(weights, masters, strict=True))
            wrapper.step = self._step_in_half_precision
        for weight in self.masters:
            weight.grad_dtype = torch.float32
        engine.clip_fp32_gradients = lambda: None  # one norm serves both the clip and our check
        # With nothing to reduce, DeepSpeed would still copy every gradient into a bucket and back.
        engine.enable_backward_allreduce &= ranks.data_parallel_size > 1
        if ranks.tensor_size == 1 and ranks.device.type == "cpu":
            accumulate_in_place(model or engine.module)
            (wrapper if self.masters else engine).zero_grad = functools.partial(engine.module.zero_grad, False)

    def fill_gradients(self) -> None:
        """Before a step. DeepSpeed would give an unused weight one in half precision."""
        for weight, master in self.masters.items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(master)

    def clip(self, loss_scale: float = 1) -> bool:
        """Unscale and clip the gradient, and say whether it is finite."""
        weights = [each for each in self._weights if each.grad is not None]
        gradients = [each.grad for each in weights if each.grad is not None]
        squares = _squared_norms(gradients)
        if self._ranks.parts > 1:
            squares = squares * squares.new_tensor(list(map(self._share_of, weights)))
        norm = math.sqrt(self._ranks.total_over_parts(squares.sum())) / loss_scale
        factor = (self._limit / (norm + 1e-6) if 0 < self._limit < norm else 1) / loss_scale
        if factor != 1 and math.isfinite(norm):
            torch._foreach_mul_(gradients, factor)
        return math.isfinite(norm)

    def _share_of(self, weight: Tensor) -> float:
        """A weight that several ranks of a replica hold counts once."""
        if getattr(weight, "ds_pipe_replicated", False):
            return 0
        return 1 if getattr(weight, "tensor_model_parallel", False) else 1 / self._ranks.tensor_size

    def _step_in_half_precision(self) -> None:
        wrapper = self._wrapper
        wrapper.overflow = not self.clip(wrapper.loss_scale)
        if not wrapper.overflow:
            for weight, master in self.masters.items():
                master.grad = weight.grad
            wrapper.optimizer.step()
            for weight, master in self.masters.items():
                master.grad = None
                round_into(weight, master)
        wrapper._update_scale(wrapper.overflow)


def _squared_norms(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cpu:  # a dot product is twice as fast there as PyTorch's norm, and rounds less
        return torch.stack([each.flatten().dot(each.flatten()) for each in gradients])
    return torch.stack(torch._foreach_norm(gradients)).square()
