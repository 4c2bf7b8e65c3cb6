"""Saves models so that plain Transformers loads them and gives the same answers and scores."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from data_utils.common.permissions import set_mode
from data_utils.tokenization.chat_format import ChatFormat
from training.errors import other_format
from training.folders.layout import ADAPTER_SETTINGS
from training.models.extras import settled_extras
from training.models.families import as_auto_classifier
from training.models.wrappers import ScalarModel, WrappedModel

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG_KEY = "d3rlhf"
_ADDED_PAD_TOKEN = "<|pad|>"


def checked_settings(stored: dict[str, Any], name: str) -> dict[str, Any]:
    """`stored` is what we saved in a model's config or beside an adapter, and empty for one from elsewhere."""
    if (version := stored.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise other_format(name, version, FORMAT_VERSION)
    return stored


def stop_ids(model: WrappedModel, chat_format: ChatFormat) -> list[int]:
    """The format's stop tokens, then any others on which the model's own `generate` would stop."""
    others = model.transformer.generation_config.eos_token_id
    others = others if isinstance(others, list) else [others]
    return list(dict.fromkeys(token for token in (*chat_format.stop_ids, *others) if token is not None))


def save_model(model: WrappedModel, chat_format: ChatFormat, folder: Path) -> None:
    """Write `model`, a whole copy that is of no further use afterwards."""
    transformer = model.transformer
    tokenizer = _with_template(chat_format)
    extras = settled_extras(transformer)
    if isinstance(model, ScalarModel):
        transformer = as_auto_classifier(transformer)
        if transformer is not model.transformer:
            logger.info("  the text part is saved alone, as a %s", type(transformer).__name__)
        _pad_apart_from_stop(transformer, tokenizer, chat_format.stop_ids)
    else:
        tokenizer.pad_token = tokenizer.pad_token or chat_format.stop_token
        _set_generation_config(transformer, stop_ids(model, chat_format), tokenizer.pad_token_id)
    setattr(transformer.config, CONFIG_KEY, _stored(model))
    with without_progress_bars(), extras.among_saved_weights():
        transformer.save_pretrained(folder)
    follow_umask(folder, "config.json")
    tokenizer.save_pretrained(folder)
    if transformer is model.transformer:
        extras.write_processor(folder, tokenizer.chat_template)


def save_beside_adapter(model: WrappedModel, chat_format: ChatFormat, folder: Path) -> None:
    """What makes an adapter's folder a model: the tokenizer, the stop tokens and our settings."""
    tokenizer = _with_template(chat_format)
    if not isinstance(model, ScalarModel):
        tokenizer.pad_token = tokenizer.pad_token or chat_format.stop_token
        _set_generation_config(model.transformer, stop_ids(model, chat_format), tokenizer.pad_token_id)
        model.transformer.generation_config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(_stored(model)) + "\n")
    follow_umask(folder, ADAPTER_SETTINGS)


def follow_umask(folder: Path, config_name: str) -> None:
    """safetensors writes files that only their owner can read. They get the mode of the config beside them."""
    for path in folder.glob("*.safetensors"):
        set_mode(path, (folder / config_name).stat().st_mode)


def _with_template(chat_format: ChatFormat) -> Any:
    tokenizer = copy.deepcopy(chat_format.tokenizer)
    tokenizer.chat_template = chat_format.template.saved
    return tokenizer


def _stored(model: WrappedModel) -> dict[str, Any]:
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if isinstance(model, ScalarModel):
        stored.update(score_offset=float(model.offset), logit_scale=float(model.logit_scale))
    return stored


def _set_generation_config(transformer: Any, stops: list[int], pad_token_id: int) -> None:
    try:
        transformer.generation_config.validate(strict=True)
    except ValueError:
        # Transformers loads contradictory sampling settings but refuses to save them, which would lose the run.
        transformer.generation_config = GenerationConfig(bos_token_id=transformer.generation_config.bos_token_id)
    transformer.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
    transformer.generation_config.pad_token_id = pad_token_id


def _pad_apart_from_stop(transformer: Any, tokenizer: Any, stops: list[int]) -> None:
    """Transformers reads a score on the last token that is not the pad token, and ours is on the stop token."""
    embedded = transformer.get_input_embeddings().num_embeddings
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special and index < embedded]
    pad_id = next((token for token in (tokenizer.pad_token_id, *special) if token not in (None, *stops)), None)
    if pad_id is not None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    else:
        tokenizer.add_special_tokens({"pad_token": _ADDED_PAD_TOKEN})
        if len(tokenizer) > embedded:
            embeddings = transformer.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            torch.nn.init.zeros_(embeddings.weight[-1])
    transformer.config.get_text_config().pad_token_id = tokenizer.pad_token_id


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Transformers draws a bar for every load and save, on every rank."""
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()
