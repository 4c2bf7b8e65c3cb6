"""The decoder's CPU kernels, from decoding.cpp. They check nothing, so every size and stride is settled here.

They compile in about a second, so each process does that for its own CPU, and no cache can go stale.
"""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

logger = logging.getLogger(__name__)

WIDTH_STEP = 32
# Not -ffast-math, which would hide NaN and change how the whole process rounds.
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC")
_X86_FLAGS = ("-mprefer-vector-width=512",)


def has_kernels(like: Tensor) -> bool:
    """Whether the functions below take tensors of its device and precision."""
    return like.is_cpu and like.dtype in (torch.float32, torch.bfloat16) and _compiles(like.dtype)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`hidden` is [rows, width]."""
    hidden = hidden.contiguous()
    output = torch.empty_like(hidden)
    _call(_library(hidden.dtype).rms_norm, hidden, weight.to(hidden.dtype), output, *hidden.shape, float(epsilon))
    return output


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of [rows, heads, dim], which it uses up. The angles are [rows, dim], with equal halves."""
    states = _with_dense_rows(states)
    angles = (each.to(states.dtype).contiguous().view(len(states), states.shape[2]) for each in (cos, sin))
    _call(_library(states.dtype).rotate, states, *angles, states.stride(0), *states.shape)
    return states


def gated(both: Tensor) -> Tensor:
    """SwiGLU: [rows, 2 * width], with the gate first, -> [rows, width]."""
    output = both.new_empty(both.shape[0], both.shape[1] // 2)
    _call(_library(both.dtype).gate, both.contiguous(), output, *output.shape)
    return output


def quantised(matrix: Tensor, largest: int, offset: int) -> tuple[Tensor, Tensor]:
    """Bytes of whole numbers within `largest`, plus `offset`, and each row's scale, [rows, 1]."""
    levels = matrix.new_empty(matrix.shape, dtype=torch.uint8)
    scales = matrix.new_empty(len(matrix), 1, dtype=torch.float32)
    _call(_library(matrix.dtype).quantise, matrix.contiguous(), levels, scales, *matrix.shape, largest, offset)
    return levels, scales


def attend(new: Sequence[Tensor], cached: tuple[Tensor, Tensor], seen: Tensor, scale: float) -> Tensor:
    """Attention of one token for each of a cache's first slots, which also stores that token's key and value.

    `new` has the queries, keys and values, [slots, heads, dim], and `cached` is [slots or more, heads, capacity, dim].
    `seen` is [2, slots]: the first position that each token sees, and its own, which must be within the capacity.
    """
    keys, values = cached
    query, key, value = (_with_dense_rows(states.to(keys.dtype)) for states in new)
    output = query.new_empty(*query.shape[:2], value.shape[2])
    sizes = (query.stride(0), key.stride(0), value.stride(0), len(query), *keys.shape[1:3])
    _call(_attention(query, value).attend, query, key, value, keys, values, *seen, output, *sizes, float(scale))
    return output


def attend_prompts(new: Sequence[Tensor], bounds: Tensor, firsts: Tensor, scale: float) -> Tensor:
    """Causal attention of prompts that lie end to end between their `bounds`, [prompts + 1].

    `new` is as in `attend`, with a row for each token. `firsts` has the first position in its prompt that each sees.
    """
    query, key, value = (_with_dense_rows(states.to(new[2].dtype)) for states in new)
    output = query.new_empty(*query.shape[:2], value.shape[2])
    sizes = (query.stride(0), key.stride(0), value.stride(0), len(bounds) - 1, key.shape[1])
    _call(_attention(query, value).attend_prompts, query, key, value, bounds, firsts, output, *sizes, float(scale))
    return output


def logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """[rows, width] times the transpose of [vocabulary, width], in fp32. The width is a multiple of `WIDTH_STEP`."""
    padded = functional.pad(hidden.to(weight.dtype), (0, 0, 0, -len(hidden) % 4)).contiguous()
    output = padded.new_empty(len(padded), len(weight), dtype=torch.float32)
    _call(_library(weight.dtype).logits, padded, weight.contiguous(), output, *padded.shape, len(weight))
    return output[: len(hidden)]


def _attention(query: Tensor, value: Tensor) -> ctypes.CDLL:
    group = query.shape[1] // value.shape[1]
    return _library(value.dtype, GROUP=group, KEY_DIM=query.shape[2], VALUE_DIM=value.shape[2])


def _with_dense_rows(states: Tensor) -> Tensor:
    return states if states.stride()[1:] == (states.shape[2], 1) else states.contiguous()


def _call(function: "ctypes._NamedFuncPointer", *arguments: Tensor | int | float) -> None:
    if function.argtypes is None:
        kinds = {int: ctypes.c_longlong, float: ctypes.c_double}
        function.argtypes = [kinds.get(type(each), ctypes.c_void_p) for each in arguments]
    function(*[each if type(each) in (int, float) else each.data_ptr() for each in arguments])  # type: ignore[union-attr]


@cache
def _compiles(dtype: torch.dtype) -> bool:
    try:
        _library(dtype)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.debug("The compiler said: %s", getattr(error, "stderr", error))
        logger.warning("Decoding is slower, as its CPU kernels do not build. They need a C++ compiler with OpenMP.")
        return False
    return True


@cache
def _library(dtype: torch.dtype, **sizes: int) -> ctypes.CDLL:
    """It finds the OpenMP library that PyTorch has loaded, and so runs on the same threads."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = [*_FLAGS, *(_X86_FLAGS if platform.machine() == "x86_64" else ())]
    flags += [f"-D{name}={value:d}" for name, value in (sizes | {"BF16": dtype == torch.bfloat16}).items()]
    with tempfile.TemporaryDirectory() as folder:
        target = f"{folder}/decoding.so"
        source = Path(__file__).with_name("decoding.cpp")
        subprocess.run([*compiler, *flags, source, "-o", target], check=True, capture_output=True, text=True)
        return ctypes.CDLL(target)
