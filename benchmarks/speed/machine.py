"""The hardware that a table is measured on."""

import platform
import re
from pathlib import Path

import psutil
import torch
from meter import ON_GPU

from training.engine.precision import bf16_is_faster

_BF16_FLAGS = ("amx_bf16", "avx512_bf16", "bf16")  # the last is Arm's


def _cpu(field: str) -> str:
    return next(iter(re.findall(rf"^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)), "")


def _bf16_instructions() -> list[str]:
    return [flag for flag in _BF16_FLAGS if flag in _cpu("flags|Features").split()]


def default_dtype() -> str:
    """What `--dtype auto` picks here."""
    return "bf16" if bf16_is_faster(torch.device("cuda" if ON_GPU else "cpu")) else "fp32"


def description() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    name = _cpu("model name") or platform.machine()
    family = f"family {_cpu('cpu family')}, " if _cpu("cpu family") else ""  # a virtual machine's name says little
    instructions = " and ".join(f"`{flag}`" for flag in _bf16_instructions()) or "no bf16 instructions"
    return f"{name} ({family}{instructions}), {torch.get_num_threads()} of {psutil.cpu_count(logical=False)} cores"
