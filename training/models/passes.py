"""Cuts a step's rows into the forward passes of each replica."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from transformers import PreTrainedConfig

from data_utils.batching import like_lengths
from training.models.wrappers import WrappedModel

Row = TypeVar("Row")

# A CPU's matmuls gain next to nothing beyond this many bytes of hidden states, or so many of each feature in a wide
# model. Half precision needs twice the tokens: it multiplies faster, but adds to the same fp32 gradients in each pass.
_CPU_PASS_BYTES = 1_600_000
_CPU_PASS_BYTES_PER_FEATURE = 2048
# The tokens of padding that are worth one more pass: where passes cost next to nothing, and elsewhere.
_CHEAP_PASS_COST = 32
_DEAR_PASS_COST = 256
_PASSES_PER_STAGE = 4  # with so many in a step, the stages of a pipeline wait for under a fifth of it


def tokens_per_pass(
    config: PreTrainedConfig, device: torch.device, dtype: torch.dtype, fetches_or_reduces: bool = False
) -> float:
    """A limit only where more passes cost nothing: not on a GPU, nor if each pass moves weights or gradients."""
    width = getattr(config.get_text_config(), "hidden_size", None)
    if device.type != "cpu" or fetches_or_reduces or not width:
        return math.inf
    return max(_CPU_PASS_BYTES_PER_FEATURE, _CPU_PASS_BYTES // width) // dtype.itemsize


def share_out(
    tokens: Sequence[int], batch_size: int, replicas: int, token_limit: float, packed: bool = True, stages: int = 1
) -> list[list[list[int]]]:
    """By replica, its passes as places in `tokens`. All replicas have equally many, of which some may be empty.

    Packed passes get equal tokens, and so `batch_size` rows only on average. Padded ones get rows of like length.
    """
    if stages > 1:
        batch_size = min(batch_size, max(1, len(tokens) // (replicas * stages * _PASSES_PER_STAGE)))
    longest_first = sorted(range(len(tokens)), key=lambda place: -tokens[place])
    if not packed:
        shares = [longest_first[replica::replicas] for replica in range(replicas)]
        cost = _DEAR_PASS_COST if math.isinf(token_limit) else _CHEAP_PASS_COST
        # The first replica has the longest rows, and the others' are next to them in length.
        cuts = like_lengths([tokens[place] for place in shares[0]], cost, batch_size, token_limit)
        return [[own[cut] for cut in cuts] for own in shares]
    count = math.ceil(len(tokens) / replicas / batch_size)
    count = max(count, min(math.ceil(sum(tokens) / replicas / token_limit), len(tokens) // replicas))
    passes: list[tuple[int, int, list[int]]] = [(0, index, []) for index in range(count * replicas)]
    for place in longest_first:
        load, index, rows = passes[0]
        heapq.heapreplace(passes, (load + tokens[place], index, [*rows, place]))
    heaviest_first = [rows for *_, rows in sorted(passes, key=lambda each: (-each[0], each[1]))]
    # Dealt back and forth, so that no replica has the heaviest pass of every turn.
    turns = [heaviest_first[turn * replicas : (turn + 1) * replicas][:: -1 if turn % 2 else 1] for turn in range(count)]
    return [[turn[replica] for turn in turns] for replica in range(replicas)]


def passes_alone(
    rows: Sequence[Row], tokens: Callable[[Row], int], batch_size: int, model: WrappedModel
) -> list[list[Row]]:
    """For rows that are all one replica's."""
    (passes,) = share_out(list(map(tokens, rows)), batch_size, 1, model.tokens_per_pass, not model.pads)
    return [[rows[place] for place in places] for places in passes]
