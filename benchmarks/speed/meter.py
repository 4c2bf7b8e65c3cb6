"""What every side is measured with. It runs in the peers' environments too, so it imports nothing of ours."""

import ctypes
import gc
import json
import re
import signal
import sys
import time
from collections.abc import Callable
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
    """Records the steps of a job, whose first is the warm-up, and ends the process after the last."""

    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.folder = folder
        self.job = job
        self.steps: list[dict[str, Any]] = []
        self._last = job.get("trial_steps", len(job["steps"]))
        self._started = 0.0

    def start(self) -> None:
        forget_peak()
        if len(self.steps) + 1 == self._last:  # the signal ends a trial that has already lost
            signal.setitimer(signal.ITIMER_REAL, self.job.get("give_up_after", 0))
        self._started = now()

    def stop(self, **figures: Any) -> None:
        self.steps.append({"seconds": now() - self._started, "peak": peak_bytes(), **figures})
        signal.setitimer(signal.ITIMER_REAL, 0)

    def finish_if_done(self) -> None:
        if len(self.steps) == self._last:
            self._finish()

    def _finish(self) -> NoReturn:
        peak = max(step["peak"] for step in self.steps[1:] or self.steps)
        result = {"steps": self.steps, "peak": peak, "above_state": peak - _state_bytes()}
        result["threads"] = torch.get_num_threads()
        (self.folder / "result.json").write_text(json.dumps(result))
        sys.exit()  # no side need save its model


def time_generation(meter: Meter, generate: Callable[[list[list[int]], int, bool], list[list[int]]], stop: int) -> None:
    """`generate(prompts, new_tokens, greedy)`. The warm-up is greedy, so that the sides' answers can be compared."""
    job = meter.job
    for index, step in enumerate(job["steps"]):
        torch.manual_seed(index)
        meter.start()
        outputs = generate([row["prompt"] for row in step], job["new_tokens" if index else "greedy_tokens"], not index)
        meter.stop(answers=[row[: row.index(stop) + 1] if stop in row else row for row in outputs])
        meter.finish_if_done()


def _state_bytes() -> int:
    """What stays between steps (libraries, weights, optimizer state), and the gradients, kept or not."""
    gc.collect()
    objects = gc.get_objects()
    optimizers = [each for each in objects if torch.optim.AdamW in type(each).__mro__]
    trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    parameters = trained | {each for each in objects if torch.nn.Parameter in type(each).__mro__}
    kept = {each.grad.data_ptr(): each.grad.nbytes for each in parameters if each.grad is not None}
    freed = max(0, sum(each.nbytes for each in trained) - sum(kept.values()))
    ctypes.CDLL(None).malloc_trim(0)
    return (torch.cuda.memory_allocated() if ON_GPU else _resident_bytes("VmRSS")) + freed
