"""The experts' load over a run. A line has a number for every expert of every layer, so there are few lines."""

import math
from typing import Any

import torch
from torch import Tensor

from training.engine.trained_model import TrainedModel
from training.folders.layout import EXPERT_LOAD
from training.folders.run_folder import RunFolder

_LINES = 10


class ExpertLog:
    """For each mixture of experts among `models`, it sums the load over a tenth of the steps at a time."""

    def __init__(self, models: dict[str, TrainedModel[Any]], folder: RunFolder) -> None:
        self._routers = {name: model.routers for name, model in models.items() if model.routers}
        self._folder = folder
        self._loads: dict[str, Tensor] = {}
        self._steps = 0

    def reached(self, step: int, total: int) -> None:
        """Call it after each step."""
        self._collect()
        self._steps += 1
        if step == total or step % math.ceil(total / _LINES) == 0:
            for name, load in self._loads.items():
                line = {"model": name, "first_step": step - self._steps + 1, "last_step": step}
                self._folder.add_line(EXPERT_LOAD, line | {"layers": self._routers[name].layers, "load": load.tolist()})
            self._loads = {}
            self._steps = 0

    def state(self) -> dict[str, Any]:
        """What is not written yet, for JSON."""
        self._collect()  # PPO saves within a step too
        return {"steps": self._steps, "loads": {name: load.tolist() for name, load in self._loads.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self._loads = {name: torch.tensor(load) for name, load in state["loads"].items()}

    def _collect(self) -> None:
        for name, routers in self._routers.items():
            if (load := routers.take_load()) is not None:
                self._loads[name] = self._loads.get(name, 0) + load.long().cpu()
