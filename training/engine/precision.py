"""What `--dtype` means on this hardware."""

import os
import re

import torch

from training.config.deepspeed_files import lookup, read_own_file
from training.config.run import RunSettings
from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed
from training.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BF16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16", "bf16", "sve_bf16")
_LIMITS_WITH_BF16 = re.compile("DEFAULT|ALL|BF16|FP16|AMX|AVX10", re.IGNORECASE)


def bf16_is_faster(device: torch.device) -> bool:
    """Without instructions for it, bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and not _instructions().isdisjoint(_BF16_INSTRUCTIONS)
        and torch.backends.mkldnn.is_available()  # it has the products
        and bool(_LIMITS_WITH_BF16.search(os.environ.get("ONEDNN_MAX_CPU_ISA") or "DEFAULT"))
    )


def _instructions() -> set[str]:
    return {name for name, value in torch.cpu.get_capabilities().items() if value is True}


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """For one process."""
    if name == "auto":
        return torch.bfloat16 if bf16_is_faster(device) else torch.float32
    if name == "bf16" and device.type == "cuda" and not bf16_is_faster(device):
        raise UserError("This GPU has no bf16. Use --dtype fp16 or fp32.")
    if name == "fp16" and not load_deepspeed().get_accelerator().is_fp16_supported():
        raise UserError(f"DeepSpeed finds no fp16 arithmetic on this {device.type}. Use --dtype fp32 or bf16.")
    return DTYPES[name]


def agree_on_dtype(settings: RunSettings, ranks: Ranks) -> torch.dtype:
    """For a new run, whose nodes' hardware may differ. All ranks call it together."""
    own_file = read_own_file(settings.deepspeed_config)[1] if settings.deepspeed_config else {}
    is_turned_off = any(lookup(own_file, f"{section}.enabled") is False for section in ("bf16", "bfloat16"))
    is_ruled_out = ranks.any(is_turned_off or not bf16_is_faster(ranks.device))
    return choose_dtype("fp32" if settings.dtype == "auto" and is_ruled_out else settings.dtype, ranks.device)
