"""Makes a half-precision model's own output layers give fp32. Near 100, as GPT-2's logits are, bf16 steps by 0.5."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import PreTrainedModel

from training.models.kernels.products import add_product, fp32_product
from training.models.overriding import overriding

_HALF = (torch.bfloat16, torch.float16)


def with_fp32_logits(transformer: PreTrainedModel) -> AbstractContextManager[None]:
    """For code that lets a language model compute its logits itself."""
    head = transformer.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.dtype not in _HALF:
        return nullcontext()
    return overriding(head, "forward", partial(_logits, head))


def score_in_fp32(classifier: PreTrainedModel) -> None:
    """Convert all that follows the body of a frozen classifier. Families give those layers many names."""
    body = {module for name, module in classifier.base_model.named_modules() if not name.startswith("pooler")}
    for module in classifier.modules():
        is_leaf = next(module.children(), None) is None
        weight = next(module.parameters(), None)
        if is_leaf and module not in body and weight is not None and weight.dtype in _HALF:
            module.float().register_forward_pre_hook(_to_fp32)


def _to_fp32(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.float() if getattr(each, "dtype", None) in _HALF else each for each in inputs)


def _logits(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = _Logits.apply(hidden.flatten(0, -2), head.weight).unflatten(0, hidden.shape[:-1])
    return logits if head.bias is None else logits + head.bias


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return fp32_product(hidden, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        upstream = upstream.to(weight.dtype)
        return upstream @ weight, add_product(None, upstream.T, hidden) if ctx.needs_input_grad[1] else None
