"""Compiles our C++ kernels. A file takes about a second, so each process does that for its own CPU, with no cache."""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Not -ffast-math, which would hide NaN and change how the whole process rounds.
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC")
_X86_FLAGS = ("-mprefer-vector-width=512",)


def has_kernels(like: Tensor) -> bool:
    """Whether they take tensors of its device and precision."""
    return like.is_cpu and like.dtype in (torch.float32, torch.bfloat16) and _compiles(like.dtype)


def call(function: "ctypes._NamedFuncPointer", *arguments: Tensor | int | float) -> None:
    if function.argtypes is None:
        kinds = {int: ctypes.c_longlong, float: ctypes.c_double}
        function.argtypes = [kinds.get(type(each), ctypes.c_void_p) for each in arguments]
    function(*[each if type(each) in (int, float) else each.data_ptr() for each in arguments])  # type: ignore[union-attr]


@cache
def _compiles(dtype: torch.dtype) -> bool:
    try:
        library("rows", dtype)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.debug("The compiler said: %s", getattr(error, "stderr", error))
        logger.warning("This is slower, as our CPU kernels do not build. They need a C++ compiler with OpenMP.")
        return False
    return True


@cache
def library(name: str, dtype: torch.dtype, **sizes: int) -> ctypes.CDLL:
    """It finds the OpenMP library that PyTorch has loaded, and so runs on the same threads."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = [*_FLAGS, *(_X86_FLAGS if platform.machine() == "x86_64" else ())]
    flags += [f"-D{macro}={value:d}" for macro, value in (sizes | {"BF16": dtype == torch.bfloat16}).items()]
    with tempfile.TemporaryDirectory() as folder:
        target = f"{folder}/kernels.so"
        source = Path(__file__).with_name(f"{name}.cpp")
        subprocess.run([*compiler, *flags, source, "-o", target], check=True, capture_output=True, text=True)
        return ctypes.CDLL(target)
