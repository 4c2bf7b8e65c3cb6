"""Layers that carry a state along the row: linear attention, state-space layers and short convolutions.

In a flat run that state would pass from one row to the next, and only optional CUDA kernels can reset it. So these
layers alone get the rows apart, while the rest of the model stays flat.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from training.models.attention import PackedAttention
from training.models.blocks import blocks_of
from training.models.reach import reach_of
from training.models.shards import is_sharded


def mixers_of(transformer: Any) -> list[nn.Module]:
    """The parts of blocks that have a convolution over positions and no attention."""
    return [
        part
        for block in blocks_of(transformer)
        for part in block.children()
        if any(isinstance(each, nn.Conv1d) for each in part.modules()) and not any(map(reach_of, part.modules()))
    ]


def keep_rows_apart(transformer: Any) -> None:
    """It changes only passes that have an `attention_plan`."""
    for mixer in mixers_of(transformer):
        mixer.forward = partial(_row_by_row, mixer)


def is_called_once(mixer: nn.Module) -> bool:
    """Under ZeRO-3 each call gathers weights, so no rank may make more calls than another."""
    return any(map(is_sharded, mixer.parameters()))


def _row_by_row(mixer: Any, *inputs: Any, attention_plan: PackedAttention | None = None, **options: Any) -> Any:
    if attention_plan is None:
        return type(mixer).forward(mixer, *inputs, **options)
    attention_plan.visited.add(mixer)
    hidden: Tensor = inputs[0] if inputs else options.pop("hidden_states")
    rows = attention_plan.rows_together if is_called_once(mixer) else attention_plan.rows_by_length
    pieces = hidden[0].index_select(0, rows.sources).split([shape.numel() for shape in rows.shapes])
    outputs = [
        type(mixer).forward(mixer, piece.unflatten(0, shape), *inputs[1:], **options).flatten(0, 1)
        for piece, shape in zip(pieces, rows.shapes, strict=True)
    ]
    return torch.cat(outputs).index_select(0, rows.places)[None]
