"""Decides at start-up whether the packed path gives the same numbers as a model's own forward pass."""

import inspect
import logging
from dataclasses import replace

import torch
from torch import Tensor

from data_utils.batching import PackedBatch, TokenRow, pack
from training.errors import UserError, first_line
from training.models.attention import IMPLEMENTATION
from training.models.fast.layers import add_fast_layers, remove_fast_layers
from training.models.wrappers import LanguageModel, WrappedModel

logger = logging.getLogger(__name__)

# Relative to the size of the outputs. Rounding alone stays well below these.
_FULL_PRECISION_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "index_topk")


def choose_path(model: WrappedModel, longest: int, name: str, quiet: bool = False) -> None:
    """Switch `model` to the packed path if that is exact for sequences of up to `longest` tokens."""
    reason = _window_within(model, longest) or _switch_and_compare(model)
    model.packed = reason is None
    if model.packed:
        _try_fast_layers(model, name, quiet)
        return
    _check_plain_pass(model, name)
    if not quiet:
        logger.warning("%s runs on the slower padded path, not the packed one: %s.", name, reason)


def adopt_path(model: WrappedModel, checked: WrappedModel) -> None:
    """Give `model` the path that `choose_path` has found for its copy `checked`."""
    model.packed = checked.packed
    model.masks_left_padding = checked.masks_left_padding
    if model.packed:
        model.transformer.set_attn_implementation(IMPLEMENTATION)
    model.has_fast_layers = checked.has_fast_layers
    if model.has_fast_layers:
        add_fast_layers(model.transformer)


def same_outputs(model: WrappedModel, expected: WrappedModel) -> bool:
    """Whether their hidden states on a few rows differ only by rounding."""
    batch = _probe(expected)
    return _agree(model.wanted_hidden(batch), expected.wanted_hidden(batch), expected.transformer.dtype)


def _window_within(model: WrappedModel, longest: int) -> str | None:
    """A window shows only in long sequences, so it is read from the config and not measured."""
    config = model.transformer.config.get_text_config()
    if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
        return None
    for name in _WINDOW_SETTINGS:
        if (window := getattr(config, name, None)) and window < longest:
            return f"its {name} of {window} tokens is shorter than the longest sequence"
    return None


@torch.no_grad()
def _switch_and_compare(model: WrappedModel) -> str | None:
    transformer = model.transformer
    batch = _probe(model)
    plain = model.wanted_padded(batch, transformer if isinstance(model, LanguageModel) else transformer.base_model)
    original = transformer.config._attn_implementation
    plan = model.plan(batch)
    try:
        transformer.set_attn_implementation(IMPLEMENTATION)
        packed = model.wanted_packed(batch, plan)
        if isinstance(model, LanguageModel):
            packed = model.head.logits(packed)
        if plan.calls != transformer.config.get_text_config().num_hidden_layers:
            reason = "not all its layers use Transformers' attention interface"
        elif not _agree(packed, plain, transformer.dtype):
            reason = "its packed outputs differ from the plain ones"
        else:
            return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture can fail in any way, and the plain pass has just worked
        reason = f"the packed pass fails ({first_line(error)})"
    transformer.set_attn_implementation(original)
    return reason


@torch.no_grad()
def _try_fast_layers(model: WrappedModel, name: str, quiet: bool) -> None:
    transformer = model.transformer
    batch = _probe(model)
    batch = replace(batch, wanted=batch.wanted[::2])
    reason = "their outputs differ"
    expected = model.wanted_packed(batch)
    add_fast_layers(transformer)
    try:
        model.has_fast_layers = _agree(model.wanted_packed(batch), expected, transformer.dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # as above
        reason = f"they fail ({first_line(error)})"
    if not model.has_fast_layers:
        remove_fast_layers(transformer)
        logger.log(logging.DEBUG if quiet else logging.INFO, "  %s runs without our faster layers: %s", name, reason)


@torch.no_grad()
def _check_plain_pass(model: WrappedModel, name: str) -> None:
    """The padded path trusts the model's own masking, so see what that hides."""
    base = model.transformer.base_model
    dtype = model.transformer.dtype
    ids = _probe(model).input_ids[None, :12].to(model.device)

    def hidden(ids: Tensor, padding: int = 0) -> Tensor:
        mask = (torch.arange(ids.shape[1], device=ids.device) >= padding).long()[None]
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
        if "position_ids" in inspect.signature(base.forward).parameters:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        return base(**inputs)[0][0, padding:]

    alone = hidden(ids[:, :4])
    if not _agree(hidden(ids)[:4], alone, dtype):
        raise UserError(f"{name} lets a token see those after it. Only causal language models can be trained.")
    model.masks_left_padding = _agree(hidden(ids.roll(8, dims=1), padding=8), alone, dtype)


def _agree(outputs: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    tolerance = _FULL_PRECISION_TOLERANCE if dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    return bool((outputs.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _probe(model: WrappedModel) -> PackedBatch:
    """Rows of several lengths, two of them with a shared prefix."""
    vocabulary = model.transformer.get_input_embeddings().num_embeddings
    ids = torch.randint(vocabulary, (32,), generator=torch.Generator().manual_seed(0))
    groups = [[ids[:9]], [ids[9:21], torch.cat([ids[9:14], ids[21:24]])], [ids[24:26]], [ids[26:]]]
    return pack([[TokenRow(row, torch.arange(len(row))) for row in group] for group in groups])
