"""What every side is measured with. It runs in the peers' environments too, so it imports nothing of ours."""

import ctypes
import gc
import json
import re
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def forget_peak() -> None:
    torch.cuda.reset_peak_memory_stats() if ON_GPU else Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() if ON_GPU else _resident_bytes("VmHWM")


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class Meter:
    """Reads the job that the command line names, and records its steps. The first one is the warm-up."""

    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        self.job: dict[str, Any] = json.loads((self.folder / "job.json").read_text())
        torch.backends.cuda.enable_cudnn_sdp(self.job.get("tuning", {}).pop("cudnn", True))
        self.steps: list[dict[str, Any]] = []
        self._started = 0.0

    def start(self) -> None:
        forget_peak()
        self._started = now()

    def stop(self, **figures: Any) -> None:
        self.steps.append({"seconds": now() - self._started, "peak": peak_bytes(), **figures})

    def finish_if_done(self) -> None:
        """A tuning that is clearly slower than an earlier one is not repeated."""
        is_beaten = len(self.steps) == 2 and self.steps[1]["seconds"] > self.job.get("give_up_above", float("inf"))
        if is_beaten or len(self.steps) == len(self.job["steps"]):
            self._finish()

    def _finish(self) -> NoReturn:
        above = max(step["peak"] for step in self.steps[1:]) - _state_bytes(DTYPES[self.job["dtype"]], self.job["peer"])
        result = {"steps": self.steps, "bytes_above_state": above}
        (self.folder / "result.json").write_text(json.dumps(result))
        sys.exit()  # no side need save its model


def _state_bytes(dtype: torch.dtype, side: str) -> int:
    """What stays between steps (libraries, weights, optimizer state), and the gradients."""
    gc.collect()
    optimizers = [each for each in gc.get_objects() if torch.optim.AdamW in type(each).__mro__]
    trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    size = dtype.itemsize if side == "d3-rlhf" else 4  # TRL's gradients are fp32 in any precision
    freed_gradients = sum(each.numel() * size for each in trained if each.grad is None)
    ctypes.CDLL(None).malloc_trim(0)
    return (torch.cuda.memory_allocated() if ON_GPU else _resident_bytes("VmRSS")) + freed_gradients
