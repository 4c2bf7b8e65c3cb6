"""A model's stack of repeated blocks, whatever its layout calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks_of(transformer: Any) -> list[nn.Module]:
    """The list of modules that holds the most parameter tensors; empty if there is none."""
    stacks = [module for module in transformer.base_model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=()))


def recompute_in_backward(transformer: Any) -> None:
    """Transformers' own checkpointing works only in training mode, which would turn a checkpoint's dropout on."""
    for block in blocks_of(transformer):
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    # The check compares shapes, and ZeRO-3 has emptied the weights again by then.
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, determinism_check="none")
