"""A moving average of a model's trained weights. Each replica holds a slice of it, cut as ZeRO-3 cuts the weights."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from training.engine.migration import stored_name
from training.engine.runtime import load_deepspeed
from training.engine.trained_model import TrainedModel
from training.models.shards import is_sharded, whole_shape


class MovingAverage:
    def __init__(self, trained: TrainedModel[Any], decay: float) -> None:
        self._ranks = trained.ranks
        self._master = trained.master
        self._decay = decay
        self._parameters: dict[str, Any] = {
            name: parameter for name, parameter in trained.model.named_parameters() if parameter.requires_grad
        }
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        device = "cpu" if trained.config.offloads("optimizer") else self._ranks.device
        # In fp32: bf16 would round away the small share that each update adds.
        self._slices = {
            name: self._own_slice(parameter).to(device, torch.float32, copy=True)
            for name, parameter in self._parameters.items()
        }

    def update(self) -> None:
        for name, average in self._slices.items():
            average.lerp_(self._own_slice(self._parameters[name]).to(average), 1 - self._decay)

    def of(self, parameter: Any) -> Tensor:
        """Its average, unsharded. All ranks call it together."""
        shape = whole_shape(parameter)
        whole = torch.cat(self._ranks.gather_over_replicas(self._slices[self._names[parameter]]))
        return whole[: math.prod(shape)].view(shape)

    def save_state(self, folder: Path) -> dict[str, Any]:
        save_file(self._slices, self._file(folder, self._ranks.replica))
        return {"replicas": self._ranks.replicas}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        files = [safe_open(self._file(folder, replica), "pt") for replica in range(state["replicas"])]
        stored = set(files[0].keys())
        for name, average in self._slices.items():
            whole = torch.cat([file.get_tensor(stored_name(name, stored)) for file in files])
            parameter = self._parameters[name]
            average.copy_(self._cut(whole[: math.prod(whole_shape(parameter))]))

    def _file(self, folder: Path, replica: int) -> Path:
        return folder / f"replica-{replica}-part-{self._ranks.part}.safetensors"

    def _own_slice(self, parameter: Any) -> Tensor:
        """Of the master weights. An average of dithered ones would be biased when it is dithered in turn."""
        if is_sharded(parameter):
            return load_deepspeed().utils.safe_get_local_fp32_param(parameter)
        master = self._master(parameter)
        return self._cut((parameter.data if master is None else master).flatten())

    def _cut(self, flat: Tensor) -> Tensor:
        size = math.ceil(len(flat) / self._ranks.replicas)
        own = flat[self._ranks.replica * size :][:size]
        return own if len(own) == size else torch.nn.functional.pad(own, (0, size - len(own)))
