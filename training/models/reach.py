"""How far back each attention layer sees: everything, a sliding window or a chunk.

A window shows only in long rows, and families name it in many ways or only build it into a mask. So it is read
from the very mask that the model's plain pass would give each layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

SURVEY = "d3rlhf_survey"
_SURVEYED_POSITIONS = 2**18
Position = TypeVar("Position", int, Tensor)


class Reach(NamedTuple):
    size: int = 0  # 0 is the whole row
    chunked: bool = False  # whether the row is cut into chunks of `size`, or a window slides over it

    def first_seen(self, position: Position) -> Position:
        """The earliest position that `position` attends to. It may be negative."""
        if not self.size:
            return position * 0
        return position - (position % self.size if self.chunked else self.size - 1)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """From positions that broadcast against each other to booleans."""
        return (keys <= queries) & (keys >= self.first_seen(queries))


def reach_of(attention: nn.Module) -> Reach | None:
    """None for a module that the self-check has not seen attend."""
    return vars(attention).get("packed_reach")


def set_reach(attention: nn.Module, reach: Reach) -> None:
    """For the packed path to read."""
    vars(attention)["packed_reach"] = reach


def _describe_mask(mask_function: Callable[..., Tensor], device: torch.device, **arguments: Any) -> Tensor | None:
    """In place of the mask, the `Reach` that has the same pattern. It is 4-D, which models pass on as it is."""
    size = arguments.get("local_size") or 0
    span = max(2 * size + 2, _SURVEYED_POSITIONS)
    queries = torch.tensor([0, 1, size, size + 1, span // 2, span - 1], device=device)[:, None]
    keys = torch.arange(span, device=device)
    first = keys.new_zeros(())
    seen = mask_function(first, first, queries, keys)
    for reach in (Reach(size), Reach(size, chunked=True)):
        if torch.equal(seen, reach.sees(queries, keys)):
            return torch.tensor(reach, device=device).view(1, 1, 1, 2)
    return None  # no fault yet, as some models make masks that no layer gets


def _note_reach(
    module: nn.Module, query: Tensor, _: Tensor, value: Tensor, attention_mask: Tensor | None, **__: Any
) -> tuple[Tensor, None]:
    if attention_mask is None or attention_mask.shape != (1, 1, 1, 2) or attention_mask.dtype != torch.long:
        raise NotImplementedError("its mask is not that of causal attention over a row, a window or a chunk")
    size, chunked = attention_mask.flatten().tolist()
    reach = Reach(size, bool(chunked))
    if reach_of(module) not in (None, reach):
        raise NotImplementedError("one of its attention layers runs with several masks")
    set_reach(module, reach)
    return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionMaskInterface.register(SURVEY, _describe_mask)
AttentionInterface.register(SURVEY, _note_reach)
