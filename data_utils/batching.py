"""Batches without padding: one flat run of tokens, and a note of who may attend to whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_PADDED_SHARE = 0.1


class TokenRow(NamedTuple):
    """One sequence for the model."""

    ids: Tensor  # [length]
    wanted: Tensor  # [outputs], the positions whose outputs are needed


class Segment(NamedTuple):
    """A stretch of the flat run. It attends to itself, and to the tokens that it shares with an earlier one."""

    length: int
    trunk: int | None = None  # index of the segment that this one branches off
    shared: int = 0  # after so many of that one's tokens


@dataclass(frozen=True)
class PackedBatch:
    """Sequence packing: rows end to end, with no padding."""

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: list[Segment]
    wanted: Tensor  # [outputs], indexes into the flat run, row after row
    rows: list[TokenRow]  # the same batch unpacked, for models that need the padded path


def shared_prefix_length(sequences: Sequence[Tensor | Sequence[int]]) -> int:
    """How many leading tokens all the sequences share, leaving each at least one of its own."""
    limit = min(len(sequence) for sequence in sequences) - 1
    heads = np.stack([np.asarray(sequence[:limit]) for sequence in sequences])
    differs = (heads != heads[0]).any(axis=0)
    return int(differs.argmax()) if differs.any() else limit


def pack(groups: Sequence[Sequence[TokenRow]]) -> PackedBatch:
    """Lay rows end to end. What a row starts with in common with the first of its group is held once."""
    pieces: list[Tensor] = []
    positions: list[Tensor] = []
    segments: list[Segment] = []
    wanted: list[Tensor] = []
    end = 0
    for group in groups:
        trunk = len(segments)
        trunk_start = end
        for place, row in enumerate(group):
            shared = shared_prefix_length([group[0].ids, row.ids]) if place else 0
            pieces.append(row.ids[shared:])
            positions.append(torch.arange(shared, len(row.ids)))
            segments.append(Segment(len(row.ids) - shared, trunk if shared else None, shared))
            wanted.append(row.wanted + torch.where(row.wanted < shared, trunk_start, end - shared))
            end += len(row.ids) - shared
    rows = [row for group in groups for row in group]
    return PackedBatch(torch.cat(pieces), torch.cat(positions), segments, torch.cat(wanted), rows)


def like_lengths(longest_first: Sequence[int], call_cost: float, most_rows: float, most_tokens: float) -> list[slice]:
    """Cut falling lengths into batches to pad. A batch's padding is a tenth of it at most, or `call_cost` tokens."""
    batches = []
    start = padding = 0
    for end, length in enumerate(longest_first):
        padding += longest_first[start] - length
        size = longest_first[start] * (end + 1 - start)
        fits = end - start < most_rows and size <= most_tokens and padding <= max(call_cost, _PADDED_SHARE * size)
        if end > start and not fits:
            batches.append(slice(start, end))
            start = end
            padding = 0
    return [*batches, slice(start, len(longest_first))] if longest_first else []


def last_token(ids: Tensor) -> TokenRow:
    """The row of `ids` [length] that has one output, at its end, where a score is read."""
    return TokenRow(ids, torch.tensor([len(ids) - 1]))


def predicting(ids: Tensor, targets: Tensor) -> TokenRow:
    """The row of `ids` [length] whose outputs predict the tokens at the ascending positions `targets` [outputs]."""
    return TokenRow(ids[: int(targets[-1])], targets - 1)


def epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    """The row indexes as an epoch takes them."""
    return np.random.default_rng([seed, epoch]).permutation(rows)


def epoch_batches(rows: int, batch_size: int, seed: int, epoch: int) -> list[list[int]]:
    """An epoch's global batches. They follow from these four numbers alone, whatever the count of ranks."""
    order = epoch_order(rows, seed, epoch).tolist()
    return [order[start : start + batch_size] for start in range(0, rows, batch_size)]
