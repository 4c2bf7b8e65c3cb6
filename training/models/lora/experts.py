"""A stack of experts whose matrices are adapted or quantised.

Transformers' own forward pass runs on matrices that are made for the occasion. They are made again in the backward
pass, as keeping them would be a second copy of nearly the whole model.
"""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from training.models.lora.targets import Factors, Matrix
from training.models.overriding import shadowing


def make_on_demand(stack: Matrix) -> None:
    """From now on the module's forward pass sees this matrix dequantised, and with its LoRA."""
    experts = stack.module
    experts.made_on_demand = {*getattr(experts, "made_on_demand", ()), stack.attribute}
    experts.forward = partial(_forward, experts)


def adapt(stack: Matrix, rank: int, scale: float) -> None:
    """Each expert gets factors of its own, which start as PEFT's do."""
    count, outputs, inputs = stack.shape
    down = torch.empty(count, rank, inputs).uniform_(-1, 1) / math.sqrt(inputs)
    for name, values in zip(_names(stack), (torch.zeros(count, outputs, rank), down), strict=True):
        stack.module.register_parameter(name, nn.Parameter(values.to(stack.weight.device, stack.weight.dtype)))
    stack.module.lora_scale = scale
    make_on_demand(stack)


def adapted_stacks(experts: nn.Module) -> list[Matrix]:
    """Of any module; most have none."""
    stacks = (Matrix(experts, attribute) for attribute in sorted(getattr(experts, "made_on_demand", ())))
    return [stack for stack in stacks if hasattr(experts, _names(stack)[0])]


def factors_of(stack: Matrix) -> Factors:
    """Not yet times the module's `lora_scale`."""
    return Factors(*(getattr(stack.module, name) for name in _names(stack)))


def remove_factors(stack: Matrix) -> None:
    for name in _names(stack):
        delattr(stack.module, name)


def _names(stack: Matrix) -> tuple[str, str]:
    return f"lora_B_{stack.attribute}", f"lora_A_{stack.attribute}"


def _forward(experts: Any, *inputs: Any, **options: Any) -> Any:
    run = partial(_on_made_matrices, experts, **options)
    if not torch.is_grad_enabled():
        return run(*inputs)
    return checkpoint(run, *inputs, use_reentrant=False, determinism_check="none")


def _on_made_matrices(experts: Any, *inputs: Any, **options: Any) -> Any:
    with ExitStack() as stack:
        for attribute in sorted(experts.made_on_demand):
            stack.enter_context(shadowing(experts, attribute, _made(Matrix(experts, attribute), inputs[0].dtype)))
        return type(experts).forward(experts, *inputs, **options)


def _made(stack: Matrix, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the activations, which D3 makes fp32 for its finite differences."""
    weight = stack.four_bit.whole(dtype) if stack.four_bit else stack.weight
    if stack in adapted_stacks(stack.module) and stack.module.lora_scale:
        return torch.baddbmm(weight, *stack.as_stored(factors_of(stack)), alpha=stack.module.lora_scale)
    return weight
