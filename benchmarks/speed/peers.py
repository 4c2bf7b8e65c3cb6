"""The peers of each row: where they are installed, and what is tried to make them fast."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from jobs import ROWS_PER_STEP, SUPERVISED
from meter import ON_GPU

Axis = dict[str, dict[str, Any]]  # choices by name. The likeliest winner is first, as it cuts the others' trials short
BF16_WEIGHTS = "bf16 weights"
# What `set_up_training` does for our side, a peer's user can do with these.
_OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Peer(NamedTuple):
    name: str
    program: str
    home: str  # the virtual environment that `make bench` builds for it
    axes: list[Axis]

    @property
    def python(self) -> str:
        """Ours, where it has no environment of its own: it may be installed beside us."""
        own = Path(self.home, "bin/python").absolute()
        return str(own) if own.exists() else sys.executable

    @property
    def variables(self) -> dict[str, str]:
        """vLLM's documentation asks for Intel's OpenMP."""
        found = Path(self.home, "lib/libiomp5.so").absolute()
        return _OUR_ALLOCATOR | ({"LD_PRELOAD": str(found)} if found.exists() else {})


def peers_of(work: str, dtype: str, scale: int) -> list[Peer]:
    """`dtype` is ours, and fp32 only where the hardware has no bf16."""
    precisions = _precisions(work, dtype)
    if work != "generation":
        home = ".venv-trl-ppo" if work == "ppo" else ".venv-trl"
        return [Peer("TRL", "side_trl.py", home, [precisions, _batches(work, scale)])]
    sizes = [64 * scale] if ON_GPU else [32, 16, 64]
    groups = {f"length groups of {size}": {"batch_size": size} for size in sizes}
    # DeepSpeed's adaptive prefill cannot sample.
    slots = {f"aligned, {size} slots": {"batch_size": size, "align_decode_fronts": True} for size in sizes}
    graphs = {"graphs": {"use_graph_capture": True}} if ON_GPU else {}
    return [
        Peer("generate", "side_generate.py", ".venv-trl", [precisions, groups]),
        Peer("DeepSpeed", "side_generate.py", ".venv-trl", [precisions, graphs | slots]),
        Peer(
            "vLLM", "side_vllm.py", ".venv-vllm", [{dtype: {"weights": dtype}}, {"compiled": {"enforce_eager": False}}]
        ),
    ]


def _precisions(work: str, dtype: str) -> Axis:
    fp32 = {"fp32": {"weights": "fp32"}}
    if dtype == "fp32":
        return fp32
    if work == "generation":
        half = {"bf16": {"weights": "bf16"}}
    else:
        half = {BF16_WEIGHTS: {"weights": "bf16"}, "bf16 autocast": {"weights": "fp32", "bf16": True}}
    # Sampling multiplies few rows at a time, and there a CPU may be faster in fp32.
    return half if ON_GPU or work in SUPERVISED else half | fp32


def _batches(work: str, scale: int) -> Axis:
    def of(size: int, **more: Any) -> dict[str, Any]:
        return {"per_device_train_batch_size": size, **more}

    if ON_GPU:
        quarter = ROWS_PER_STEP[work] * scale // 4
        return {"one batch": {}} | ({f"length groups of {quarter}": of(quarter)} if work in SUPERVISED else {})
    if work == "ppo":
        return {"batch 2": of(2), "batch 1": of(1), "batch 2, rollouts of 4": of(2, local_rollout_forward_batch_size=4)}
    if work == "grpo":
        return {"batch 2": of(2), "batch 4": of(4), "a prompt at a time": of(4, steps_per_generation=1)}
    choices = {"batch 1": of(1), "length groups of 2": of(2)}
    if work == "sft":
        choices |= {"length groups of 4": of(4), "packed in twos": of(2, padding_free=True)}
    return choices
