"""The hardware that a table is measured on."""

import platform
import re
from pathlib import Path

import psutil
import torch
from meter import ON_GPU

_BF16_FLAGS = ("amx_bf16", "avx512_bf16", "bf16")  # the last is Arm's


def _cpu(field: str) -> str:
    return next(iter(re.findall(rf"^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)), "")


def _bf16_instructions() -> list[str]:
    return [flag for flag in _BF16_FLAGS if flag in _cpu("flags|Features").split()]


def has_bf16() -> bool:
    """Natively. Emulated, a step takes twenty times as long as in fp32."""
    return torch.cuda.is_bf16_supported(including_emulation=False) if ON_GPU else bool(_bf16_instructions())


def description() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    name = _cpu("model name") or platform.machine()
    family = f"family {_cpu('cpu family')}, " if _cpu("cpu family") else ""  # a virtual machine's name says little
    instructions = " and ".join(f"`{flag}`" for flag in _bf16_instructions()) or "no bf16 instructions"
    return f"{name} ({family}{instructions}), {torch.get_num_threads()} of {psutil.cpu_count(logical=False)} cores"
