"""The machine's matmul rate, and the FLOPs that a step cannot do without."""

import functools
from statistics import median
from typing import Any

import torch
from meter import DEVICE, ON_GPU, now
from transformers import AutoConfig, AutoModelForCausalLM

from data_utils.batching import shared_prefix_length
from data_utils.phases.phase_dataset import IGNORED_LABEL
from training.models.blocks import blocks_of

FULL_RATE_ROWS, SQUARE = (16384, 8192) if ON_GPU else (1024, 2048)
_SECONDS_PER_RATE = 1.0


@functools.cache
def _outline(model: str) -> tuple[Any, list[tuple[int, int]]]:
    """The config, and the (outputs, inputs) of a block's matrices."""
    with torch.device("meta"):
        transformer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    layers = [
        each for each in blocks_of(transformer)[0].modules() if getattr(each, "weight", torch.empty(0)).dim() == 2
    ]
    shapes = [each.weight.shape if isinstance(each, torch.nn.Linear) else each.weight.shape[::-1] for each in layers]
    return transformer.config, [(outputs, inputs) for outputs, inputs in shapes]


def matmul_rate(model: str, dtype: torch.dtype, rows: int = FULL_RATE_ROWS) -> float:
    """FLOP/s in the products of one block, over and over with nothing between them."""
    return _rate(_outline(model)[1], dtype, rows)


def square_rate(dtype: torch.dtype) -> float:
    return _rate([(SQUARE, SQUARE)], dtype, SQUARE)


def _rate(shapes: list[tuple[int, int]], dtype: torch.dtype, rows: int) -> float:
    products = [
        [
            torch.ones(shape, dtype=dtype, device=DEVICE)
            for shape in ((rows, inputs), (outputs, inputs), (rows, outputs))
        ]
        for outputs, inputs in shapes
    ]
    for left, right, _ in products:
        left.normal_(), right.normal_()
    times: list[float] = []
    while sum(times) < _SECONDS_PER_RATE:
        started = now()
        for left, right, result in products:
            torch.mm(left, right.T, out=result)
        times.append(now() - started)
    return 2 * rows * sum(outputs * inputs for outputs, inputs in shapes) / median(times)


def needed_flops(model: str, work: str, rows: list[dict[str, list[int]]]) -> int:
    """No padding, a pair's common start once, and beyond the last block's keys and values only what the loss reads."""
    config, shapes = _outline(model)
    width, heads = config.hidden_size, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or width // heads
    block = sum(outputs * inputs for outputs, inputs in shapes)
    keys_and_values = 2 * width * head_width * (getattr(config, "num_key_value_heads", None) or heads)
    products = 0
    for row in rows:
        computed, wanted = _positions(work, row)
        all_cost, wanted_cost = (
            sum(block + 2 * heads * head_width * (position + 1) for position in positions)
            for positions in (computed, wanted)
        )
        products += (config.num_hidden_layers - 1) * all_cost + wanted_cost
        products += keys_and_values * (len(computed) - len(wanted))
        products += len(wanted) * width * (1 if work == "reward" else config.vocab_size)
    return 2 * products * (4 if work == "dpo" else 3)  # forward, twice that backward, and DPO's reference


def _positions(work: str, row: dict[str, list[int]]) -> tuple[list[int], list[int]]:
    """Those that go through the model, and those whose outputs the loss reads."""
    if work == "sft":
        wanted = [position for position, label in enumerate(row["labels"][1:]) if label != IGNORED_LABEL]
        return list(range(wanted[-1] + 1)), wanted
    pair = row["chosen_ids"], row["rejected_ids"]
    if work == "reward":
        shared = shared_prefix_length(pair)
        return [*range(len(pair[0])), *range(shared, len(pair[1]))], [len(ids) - 1 for ids in pair]
    shared = len(row["prompt_ids"])
    own = [position for ids in pair for position in range(shared, shared + len(ids) - 1)]
    return [*range(shared), *own], [shared - 1, *own]
