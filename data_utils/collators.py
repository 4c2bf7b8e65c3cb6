"""Padded batches in DeepSpeed-Chat's layout, for users' own loops. The stages pack instead."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class DataCollatorReward:
    """Right-padded `input_ids` and `attention_mask`, [2 * pairs, longest]: the chosen rows first, then the rejected."""

    def __call__(self, data: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        rows = [row[side] for side in ("chosen", "rejected") for row in data]
        ids, mask = pad_rows(rows, data[0]["pad_token_id"])
        return {"input_ids": ids, "attention_mask": mask}


class DataCollatorRLHF:
    """`prompt` and `prompt_att_mask`, [rows, max_token_len] and left-padded. A longer prompt is an error."""

    def __init__(self, max_token_len: int, inference_tp_size: int = 1) -> None:
        self.max_token_len = max_token_len
        self.inference_tp_size = inference_tp_size

    def __call__(self, data: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        rows = [row["prompt"] for row in data]
        if (longest := max(map(len, rows))) > self.max_token_len:
            raise ValueError(
                f"A prompt has {longest} tokens, over max_token_len={self.max_token_len}. "
                "Give create_prompt_dataset the same limit, and it removes the oldest turns."
            )
        ids, mask = pad_rows(rows, data[0]["pad_token_id"], left=True, width=self.max_token_len)
        return {"prompt": ids, "prompt_att_mask": mask}


def pad_rows(rows: Sequence[Tensor], fill: float, left: bool = False, width: int = 0) -> tuple[Tensor, Tensor]:
    """One [rows, width] tensor and its mask. The mask comes from the lengths, so the fill may be a real token."""
    width = max(width, *map(len, rows))
    padded = rows[0].new_full((len(rows), width), fill)
    mask = torch.zeros(len(rows), width, dtype=torch.long, device=padded.device)
    for index, row in enumerate(rows):
        columns = slice(width - len(row), width) if left else slice(len(row))
        padded[index, columns] = row
        mask[index, columns] = 1
    return padded, mask
