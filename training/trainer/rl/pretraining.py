"""The language-model loss on plain text that is mixed into the actor's, so that it forgets less."""

import logging
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from data_utils.errors import naming_the_flag
from data_utils.phases.cache import cache_folder
from data_utils.phases.phase_dataset import IGNORED_LABEL
from data_utils.phases.text_blocks import TextBlocks
from data_utils.sources.lookup import find_source
from data_utils.tokenization.chat_format import ChatFormat
from training.config.commands import PPOConfig
from training.trainer.data.sources import TEXT_FLAG, text_source

logger = logging.getLogger(__name__)

_DEFAULT_PROMPT_LENGTH = 256


def open_text(
    config: PPOConfig, chat_format: ChatFormat, answer_limit: int, position_limit: float
) -> TextBlocks | None:
    """The text, if any is given, in blocks as long as a prompt and an answer."""
    if config.unsupervised_dataset_name is None:
        return None
    length = int(min((config.max_prompt_seq_len or _DEFAULT_PROMPT_LENGTH) + answer_limit, position_limit))
    with naming_the_flag(TEXT_FLAG):
        source = find_source(*text_source(config))
        blocks = TextBlocks(source, chat_format, length, cache_folder(config.data_output_path), config.skip_bad_rows)
    skipped = f", {blocks.bad_rows:,} bad rows skipped" if blocks.bad_rows else ""
    logger.info(
        f"  pre-training text: {blocks.documents:,} documents in {len(blocks):,} blocks of {length} tokens{skipped}"
    )
    return blocks


def text_rows(blocks: TextBlocks, seed: int, start: int, count: int) -> list[dict[str, Tensor]]:
    """Rows for SFT's objective, from place `start` of an endless run of shuffled passes over the blocks."""
    rows = []
    for place in range(start, start + count):
        epoch, index = divmod(place, len(blocks))
        ids = blocks[int(_order(len(blocks), seed, epoch)[index])]
        labels = ids.clone()
        labels[0] = IGNORED_LABEL
        rows.append({"input_ids": ids, "labels": labels})
    return rows


@lru_cache(maxsize=2)
def _order(blocks: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(blocks)
