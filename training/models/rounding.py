"""Rounding to half precision that keeps a small update.

A weight of 0.1 has bf16 neighbours 5e-4 away, so rounding to the nearest undoes an update of 1e-5. With a dither, one
such weight in fifty moves to its neighbour, and the model as a whole moves as far as it should.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_PERIOD = 2**18 - 1  # it fits a CPU's cache, and is odd so that a matrix's columns do not repeat it
_PERIODS_ON_A_GPU = 32
_SAMPLES = 2**14


@torch.no_grad()
def round_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, without bias. A number that `target` can hold stays as it is.

    The dither follows from a number's place alone, so the same weights give the same result in every step and run.
    """
    if not is_finer(source.dtype, target.dtype):
        return target.copy_(source)
    if not target.is_contiguous():
        return target.copy_(rounded(source, target.dtype))
    dither = _dither(source.device, target.dtype)
    kept_bits = -1 << _DROPPED_BITS[target.dtype]
    for into, part in zip(target.view(-1).split(len(dither)), source.reshape(-1).split(len(dither)), strict=True):
        bits = part.float().view(torch.int32) + dither[: len(part)]
        into.copy_(bits.bitwise_and_(kept_bits).view(torch.float32))
    return target


def rounded(source: Tensor, dtype: torch.dtype) -> Tensor:
    """`source.to(dtype)`, without bias."""
    if source.dtype == dtype:
        return source
    result = round_into(source.new_empty(source.shape, dtype=dtype), source)
    return result.masked_fill_(source.isnan(), torch.nan)  # the dither can carry CUDA's NaN over into a zero


def is_finer(dtype: torch.dtype, than: torch.dtype) -> bool:
    """Whether the second is a half precision with fewer digits."""
    return than in _DROPPED_BITS and dtype.is_floating_point and torch.finfo(dtype).eps < torch.finfo(than).eps


def needs_dither(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether it lies near half-precision numbers, as it does after a small update to a model that was stored in those.

    Other weights are spread evenly between their neighbours, so the nearest is unbiased and has half the variance.
    """
    if not (is_finer(weight.dtype, dtype) and weight.numel()):
        return False
    bits = weight.reshape(-1)[:: weight.numel() // _SAMPLES | 1].float().view(torch.int32)
    # In steps, an even spread is 0.25 from the nearest on average, with a deviation of 0.144.
    limit = 0.25 - max(0.01, 4 * 0.144 / len(bits) ** 0.5)
    places = (bits % 2**dropped / 2**dropped for half, dropped in _DROPPED_BITS.items() if is_finer(weight.dtype, half))
    return any(torch.minimum(place, 1 - place).mean() < limit for place in places)


class UnbiasedCopies(TorchFunctionMode):
    """Within it, a library's `copy_` from fp32 to half precision rounds without bias."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, inputs: Any = (), options: Any = None) -> Any:
        if function is Tensor.copy_ and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
            target, source = inputs
            if is_finer(source.dtype, target.dtype):
                return round_into(target, source)
        return function(*inputs, **options or {})


@functools.cache
def _dither(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Every value of the dropped bits equally often, shuffled."""
    order = torch.randperm(_PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu")
    dither = (order % 2 ** _DROPPED_BITS[dtype]).to(device)
    return dither if device.type == "cpu" else dither.repeat(_PERIODS_ON_A_GPU)
