"""A model set up for one rollout. Decoding reads all weights for a few tokens, and pays for every small operation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from training.models.attention import AttentionPlan
from training.models.blocks import blocks_of
from training.models.fast.few_rows import with_few_rows
from training.models.fast.layers import LLAMA_LAYOUTS
from training.models.fast.weight_copies import Product, copied, packs
from training.models.heads import LogProbHead
from training.models.kernels import native
from training.models.kernels.build import has_kernels
from training.models.overriding import overriding
from training.models.reach import reach_of
from training.models.row_attention import AttentionRule
from training.models.wrappers import LanguageModel

LARGEST_COPY = 2**31  # in bytes, of one that nobody asked for
_FEWEST_WEIGHTS = 2**23  # a smaller model would not win back the compiler's second
_MOST_HEAD_ROWS = 64  # with more, arithmetic counts for more than reading the weights
_LLAMA_BLOCKS = tuple(f"{layout}DecoderLayer" for layout in LLAMA_LAYOUTS)
# Rounding a router changes which experts run, and an adapter holds the small updates.
_NEVER_ROUNDED = ("gate", "router", "shared_expert_gate", "lora_A", "lora_B")


def is_worth_kernels(model: LanguageModel) -> bool:
    """Whether it decodes with those of `native`."""
    return _is_large(model) and has_kernels(model.head.weight)


@contextmanager
def set_up_to_decode(model: LanguageModel, dtype: torch.dtype | None, may_copy: bool) -> Iterator[None]:
    """For passes without gradients, while the weights stay as they are. With `dtype`, the blocks are rounded to that.

    Otherwise the numbers are the model's own, but for the order of sums. A rounded head would spoil large logits.
    """
    own = model.head.weight.dtype
    fits = sum(each.nbytes for each in model.parameters()) <= LARGEST_COPY
    with ExitStack() as stack:
        if dtype or (may_copy and fits and _is_large(model) and packs(model.device, own)):
            for module, name, stand_in in _stand_ins(model, dtype or own):
                stack.enter_context(overriding(module, name, stand_in))
        else:
            stack.enter_context(with_few_rows(model))
        if is_worth_kernels(model):
            stack.enter_context(overriding(model.head, "product", partial(_logits, model.head)))
        yield


def _logits(head: LogProbHead, hidden: Tensor) -> Tensor:
    if len(hidden) > _MOST_HEAD_ROWS or hidden.shape[1] % native.WIDTH_STEP:
        return LogProbHead.product(head, hidden)
    logits = native.logits(hidden, head.weight)
    return logits if head.bias is None else logits.add_(head.bias)


def _is_large(model: LanguageModel) -> bool:
    return sum(each.numel() for each in model.parameters()) >= _FEWEST_WEIGHTS


def _stand_ins(model: LanguageModel, dtype: torch.dtype) -> Iterator[tuple[nn.Module, str, Callable[..., Tensor]]]:
    head = model.head
    fuses = model.decodes_packed and model.has_fast_layers and is_worth_kernels(model)
    blocks = blocks_of(model.transformer)
    for block in blocks:
        if fuses and _FusedBlock.suits(block):
            yield block, "forward", _FusedBlock(block, dtype, is_last=block is blocks[-1])
            continue
        for name, layer in block.named_modules():
            is_plain = type(layer) in (nn.Linear, Conv1D) and layer.weight.dtype == head.weight.dtype
            if is_plain and set(name.split(".")).isdisjoint(_NEVER_ROUNDED):
                yield layer, "forward", _when_called(partial(_joined, dtype, layer))


def _when_called(make: Callable[[], Product]) -> Product:
    """Some layers never run, as their owners read the weights."""
    made = cache(make)
    return lambda hidden: made()(hidden)


def _joined(dtype: torch.dtype, *layers: Any) -> Product:
    """One product for layers that have the same input."""
    weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return copied(torch.cat(weights) if len(layers) > 1 else weights[0], bias, dtype)


class _FusedBlock:
    """A block of Llama's layout in four products and six kernels."""

    def __init__(self, block: Any, dtype: torch.dtype, is_last: bool) -> None:
        attention = block.self_attn
        self._qkv = _joined(dtype, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = _joined(dtype, attention.o_proj)
        self._gate_up = _joined(dtype, block.mlp.gate_proj, block.mlp.up_proj)
        self._down = _joined(dtype, block.mlp.down_proj)
        self._first_norm = _norm(block.input_layernorm)
        self._second_norm = _norm(block.post_attention_layernorm)
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._dim = attention.head_dim
        self._heads = [len(each.weight) // self._dim for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
        reach = reach_of(attention)
        assert reach is not None  # or the model would not be packed
        self._rule = AttentionRule(attention.scaling, reach)
        self._is_last = is_last

    @staticmethod
    def suits(block: Any) -> bool:
        """Not with LoRA's layers, or those of 4 bits."""
        if type(block).__name__ not in _LLAMA_BLOCKS or block.mlp.config.hidden_act != "silu":
            return False
        return all(type(layer) is nn.Linear for name, layer in block.named_modules() if name.endswith("_proj"))

    def __call__(
        self, hidden: Tensor, *, attention_plan: AttentionPlan, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> Tensor:
        """[1, tokens, width] in and out."""
        rows = hidden[0]
        query, key, value = self._qkv(self._first_norm(rows)).view(len(rows), -1, self._dim).split(self._heads, dim=1)
        if self._head_norms:
            query = self._head_norms[0](query)
            key = self._head_norms[1](key)
        query = native.rotated(query, *position_embeddings)
        key = native.rotated(key, *position_embeddings)
        attended = attention_plan(query, key, value, self._rule).flatten(1)
        if self._is_last and (wanted := attention_plan.wanted) is not None:
            return hidden.index_copy(1, wanted, self._after_attention(rows[wanted], attended[wanted]))
        return self._after_attention(rows, attended)

    def _after_attention(self, rows: Tensor, attended: Tensor) -> Tensor:
        rows = self._out(attended).add_(rows)
        gate, up = self._gate_up(self._second_norm(rows)).chunk(2, dim=1)
        return self._down(native.gated(gate, up)).add_(rows)[None]


def _norm(layer: Any) -> Callable[[Tensor], Tensor]:
    return partial(native.rms_norm, weight=layer.weight, epsilon=layer.variance_epsilon)
