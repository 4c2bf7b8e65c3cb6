"""The machine's matmul rate, and the FLOPs that a step cannot do without."""

import functools
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from meter import DEVICE, ON_GPU, now
from transformers import AutoConfig, AutoModelForCausalLM

from data_utils.batching import shared_prefix_length
from data_utils.phases.phase_dataset import IGNORED_LABEL
from training.models.blocks import blocks_of

_ROWS = 16384 if ON_GPU else 1024
_SECONDS_PER_RATE = 0.25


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


def matmul_rate(model: str, dtype: torch.dtype) -> float:
    """FLOP/s in the products of one block, over and over with nothing between them, by torch's fastest library."""
    shapes = _outline(model)[1]
    operands = [
        [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in ((_ROWS, inputs), (outputs, inputs))]
        for outputs, inputs in shapes
    ]
    products = [torch.nn.functional.linear]  # MKL's in fp32, which on AMD's CPUs has half the rate of oneDNN's
    if not ON_GPU and torch.backends.mkldnn.is_available():
        products.append(lambda rows, weight: torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], ""))
    seconds = min(_seconds(product, operands) for product in products)
    return 2 * _ROWS * sum(outputs * inputs for outputs, inputs in shapes) / seconds


def _seconds(product: Callable[..., torch.Tensor], operands: list[list[torch.Tensor]]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_PER_RATE:
        started = now()
        for pair in operands:
            product(*pair)
        times.append(now() - started)
    return median(times)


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


def needed_tokens(work: str, rows: list[dict[str, list[int]]]) -> int:
    """As a run counts them: those that go through the model, and the last ones, which are only predicted."""
    return sum(len(_positions(work, row)[0]) + {"sft": 1, "reward": 0, "dpo": 2}[work] for row in rows)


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
