"""A model's text part and its stack of repeated blocks, whatever its layout calls them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def is_multimodal(config: Any) -> bool:
    """Whether the text model is only one part of the whole."""
    return not config.is_encoder_decoder and config.get_text_config() is not config


def text_part(transformer: Any) -> Any:
    """The model without its head, and without the towers and projectors that read images or sound."""
    part = transformer.get_decoder() if is_multimodal(transformer.config) else transformer.base_model
    return getattr(part, "model", part) if hasattr(part, "lm_head") else part  # Llama 4 gives itself, head and all


def tower_parameters(transformer: Any) -> list[nn.Parameter]:
    """Those of a multimodal model that no text passes through."""
    if not is_multimodal(transformer.config):
        return []
    parts = (text_part(transformer), transformer.get_output_embeddings(), getattr(transformer, "score", None))
    used = {parameter for part in parts if part is not None for parameter in part.parameters()}
    return [parameter for parameter in transformer.parameters() if parameter not in used]


def blocks_of(transformer: Any) -> list[nn.Module]:
    """The text part's list of modules that holds the most parameter tensors; empty if there is none."""
    stacks = [module for module in text_part(transformer).modules() if isinstance(module, nn.ModuleList)]
    if transformer.config.sub_configs:  # Phi-4 keeps its towers inside the text part
        depth = getattr(transformer.config.get_text_config(), "num_hidden_layers", None)
        stacks = [stack for stack in stacks if len(stack) == depth] or stacks
    return list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=()))


def layer_configs(config: Any, count: int) -> list[Any]:
    """A text config for each of `count` blocks. Where blocks differ, as in Gemma 4, only these may be read."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config] * count


def recompute_in_backward(transformer: Any) -> None:
    """Transformers' own checkpointing works only in training mode, which would turn a checkpoint's dropout on."""
    for block in blocks_of(transformer):
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    # The check compares shapes, and ZeRO-3 has emptied the weights again by then.
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, determinism_check="none")
