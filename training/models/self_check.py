"""Decides at start-up whether the packed path gives the same numbers as a model's own forward pass."""

import inspect
import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from data_utils.batching import PackedBatch, TokenRow, pack
from training.errors import UserError, first_line
from training.models.agreement import agree, agrees_with_pass
from training.models.attention import IMPLEMENTATION
from training.models.blocks import blocks_of
from training.models.fast.layers import add_fast_layers, remove_fast_layers
from training.models.fast.linear import use_faster_library
from training.models.mixers import keep_rows_apart, mixers_of
from training.models.reach import SURVEY, reach_of, set_reach
from training.models.wrappers import LanguageModel, WrappedModel

logger = logging.getLogger(__name__)

_WINDOW_SETTING = re.compile(r"(window(_size|_len|_length)?|attention_chunk_size|index_topk)$")
_BLOCKS_WITHOUT_MIXING = ("mlp", "moe")
_HEAD_GAIN = 16  # makes logits so large that any cap on them shows


def choose_path(model: WrappedModel, longest: int, name: str, quiet: bool = False) -> None:
    """Switch `model` to the packed path if that is exact for sequences of up to `longest` tokens."""
    with model.plain_attention(), _steady_routing(model):
        reason = _obstacle(model, longest)
        model.packed = reason is None
        model.carries_state = model.packed and bool(mixers_of(model.transformer))
        model.has_window = any(size < longest for size in _window_sizes(model))
        model.has_usual_head = model.packed or _has_usual_head(model)
        if not model.decodes_packed:
            _check_plain_pass(model, name)
    use_faster_library(model.transformer)
    if model.packed:
        model.set_attention(IMPLEMENTATION)
        with _steady_routing(model):
            _try_fast_layers(model, name, quiet)
    elif not quiet:
        logger.warning("%s runs on the slower padded path, not the packed one: %s.", name, reason)


def adopt_path(model: WrappedModel, checked: WrappedModel) -> None:
    """Give `model` the path that `choose_path` has found for its copy `checked`."""
    model.packed = checked.packed
    model.carries_state = checked.carries_state
    model.has_window = checked.has_window
    model.has_usual_head = checked.has_usual_head
    model.masks_left_padding = checked.masks_left_padding
    use_faster_library(model.transformer)
    if model.packed:
        model.set_attention(IMPLEMENTATION)
        for name, module in checked.named_modules():
            if reach := reach_of(module):
                set_reach(model.get_submodule(name), reach)
        keep_rows_apart(model.transformer)
    model.has_fast_layers = checked.has_fast_layers
    if model.has_fast_layers:
        add_fast_layers(model.transformer)


def probe_states(model: WrappedModel) -> Tensor:
    """Its last hidden states on a few fixed rows."""
    with _steady_routing(model):
        return model.wanted_hidden(_probe(model))


class _FirstExperts(TorchFunctionMode):
    """Makes `topk` take the first k, so that every router sends every token to the same experts."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, inputs: Any = (), options: Any = None) -> Any:
        return (self._first if function in (torch.topk, Tensor.topk) else function)(*inputs, **options or {})

    @staticmethod
    def _first(input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
        values = input.narrow(dim, 0, k).clone()
        indices = torch.ones_like(values, dtype=torch.long).cumsum(dim) - 1
        return torch.return_types.topk((values, indices))


def _steady_routing(model: WrappedModel) -> AbstractContextManager[Any]:
    """In half precision, rounding alone sends a token to another expert, and two right passes then differ widely."""
    return nullcontext() if model.transformer.dtype == torch.float32 else _FirstExperts()


@torch.no_grad()
def _obstacle(model: WrappedModel, longest: int) -> str | None:
    """Why the model cannot take the packed path, if it cannot."""
    transformer = model.transformer
    batch = _probe(model)
    plain_pass = partial(model.wanted_padded, batch, transformer if isinstance(model, LanguageModel) else model.body)
    plain = plain_pass()
    try:
        if reason := _survey(model) or _unseen_setting(model, longest):
            return reason
        keep_rows_apart(transformer)
        plan = model.plan(batch)
        with model.attending(IMPLEMENTATION):
            packed = model.wanted_packed(batch, plan)
        if plan.visited != set(mixers_of(transformer)):
            return "its layers that carry a state cannot be told where rows end"
        if isinstance(model, LanguageModel):
            if not _same_logits(model, batch, model.wanted_padded(batch, model.body), _HEAD_GAIN):
                return "it changes its logits in a way that our head does not know"
            packed = model.head.logits(packed)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture can fail in any way, and the plain pass has just worked
        return f"the packed pass fails ({first_line(error)})"
    is_plain = agrees_with_pass(packed, model, plain_pass, plain)
    return None if is_plain else "its packed outputs differ from the plain ones"


def _survey(model: WrappedModel) -> str | None:
    """Note each layer's reach. A block that mixes positions in an unknown way may do so too slightly to be measured."""
    unknown = "not all its layers use Transformers' attention interface"
    try:
        with model.attending(SURVEY):
            model.body(input_ids=_probe(model).input_ids[None, :4].to(model.device), use_cache=False)
    except (torch.OutOfMemoryError, NotImplementedError):
        raise
    except (RuntimeError, ValueError):  # they took the survey's stand-in for a real mask
        return unknown
    mixing = {module for mixer in mixers_of(model.transformer) for module in mixer.modules()}
    blocks = blocks_of(model.transformer)
    for block in blocks:
        is_known = any(reach_of(each) or each in mixing for each in block.modules())
        if not (is_known or getattr(block, "block_type", None) in _BLOCKS_WITHOUT_MIXING):
            return unknown
        if any(isinstance(each, nn.Conv1d) and each not in mixing for each in block.modules()):
            return "its attention has a convolution"
    return None if blocks else unknown


def _unseen_setting(model: WrappedModel, longest: int) -> str | None:
    """One that takes effect only in long sequences, and that none of the model's masks accounts for."""
    settings = vars(model.config.get_text_config())
    if settings.get("attn_temperature_tuning"):
        return "its attention's temperature follows a token's place in the batch"
    if set(settings.get("layer_types") or ()) == {"full_attention"} and not settings.get("index_topk"):
        return None
    seen = _window_sizes(model)
    for name, size in settings.items():
        if _WINDOW_SETTING.search(name) and type(size) is int and 0 < size < longest and size not in seen:
            return f"its {name} of {size} tokens is shorter than the longest sequence, and is in none of its masks"
    return None


def _window_sizes(model: WrappedModel) -> set[int]:
    return {reach.size for reach in map(reach_of, model.modules()) if reach and reach.size}


@torch.no_grad()
def _has_usual_head(model: WrappedModel) -> bool:
    """Whether a padded pass can leave the logits to our head, which computes only those that are wanted."""
    if not isinstance(model, LanguageModel):
        return False
    batch = _probe(model)
    hidden = model.wanted_padded(batch, model.body)
    if hidden.shape[1] != model.head.weight.shape[1] or hidden.dtype != model.head.weight.dtype:
        return False
    return all(_same_logits(model, batch, hidden, gain) for gain in (1, _HEAD_GAIN))


def _same_logits(model: LanguageModel, batch: PackedBatch, hidden: Tensor, gain: int) -> bool:
    """Of our head on `hidden` and of the plain pass, if the inputs of both heads are multiplied by `gain`."""
    with model.transformer.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0] * gain):
        plain = model.wanted_padded(batch, model.transformer)
    logits = model.head.logits(hidden * gain)
    return logits.shape == plain.shape and agree(logits, plain, model.transformer.dtype)


@torch.no_grad()
def _try_fast_layers(model: WrappedModel, name: str, quiet: bool) -> None:
    transformer = model.transformer
    batch = _probe(model)
    batch = replace(batch, wanted=batch.wanted[::2])
    reason = "their outputs differ"
    expected = model.wanted_packed(batch)
    add_fast_layers(transformer)
    try:
        fast = model.wanted_packed(batch)
        remove_fast_layers(transformer)
        model.has_fast_layers = agrees_with_pass(fast, model, lambda: model.wanted_packed(batch), expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # as above
        reason = f"they fail ({first_line(error)})"
    if model.has_fast_layers:
        add_fast_layers(transformer)
    else:
        remove_fast_layers(transformer)
        logger.log(logging.DEBUG if quiet else logging.INFO, "  %s runs without our faster layers: %s", name, reason)


@torch.no_grad()
def _check_plain_pass(model: WrappedModel, name: str) -> None:
    """The padded path trusts the model's own masking, so see what that hides."""
    base = model.body
    ids = _probe(model).input_ids[None, :12].to(model.device)

    def hidden(ids: Tensor, padding: int = 0) -> Tensor:
        mask = (torch.arange(ids.shape[1], device=ids.device) >= padding).long()[None]
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
        if "position_ids" in inspect.signature(base.forward).parameters:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        return base(**inputs)[0][0, padding:]

    pass_alone = partial(hidden, ids[:, :4])
    alone = pass_alone()
    if not agrees_with_pass(hidden(ids)[:4], model, pass_alone, alone):
        raise UserError(f"{name} lets a token see those after it. Only causal language models can be trained.")
    model.masks_left_padding = agrees_with_pass(hidden(ids.roll(8, dims=1), padding=8), model, pass_alone, alone)


def _probe(model: WrappedModel) -> PackedBatch:
    """Rows of several lengths, two of them with a shared prefix."""
    vocabulary = model.transformer.get_input_embeddings().num_embeddings
    ids = torch.randint(vocabulary, (32,), generator=torch.Generator().manual_seed(0))
    groups = [[ids[:9]], [ids[9:21], torch.cat([ids[9:14], ids[21:24]])], [ids[24:26]], [ids[26:]]]
    return pack([[TokenRow(row, torch.arange(len(row))) for row in group] for group in groups])
