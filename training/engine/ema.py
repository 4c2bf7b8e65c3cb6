"""A moving average of a model's trained weights. Each replica holds a slice of it, cut as ZeRO-3 cuts the weights."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from training.engine.migration import stored_name
from training.engine.trained_model import TrainedModel
from training.models.shards import is_sharded


class MovingAverage:
    def __init__(self, trained: TrainedModel[Any], decay: float) -> None:
        self._trained = trained
        self._ranks = trained.ranks
        self._decay = decay
        self._parameters: dict[str, Any] = {
            name: parameter for name, parameter in trained.model.named_parameters() if parameter.requires_grad
        }
        device = "cpu" if trained.config.offloads("optimizer") else self._ranks.device
        # In fp32: bf16 would round away the small share that each update adds.
        self._slices = {
            name: self._own_slice(parameter).to(device, torch.float32, copy=True)
            for name, parameter in self._parameters.items()
        }

    def update(self) -> None:
        for name, average in self._slices.items():
            average.lerp_(self._own_slice(self._parameters[name]).to(average), 1 - self._decay)

    def overwrite_model(self) -> None:
        """Make the average the model's weights, for saving. All ranks call it together."""
        self._exchange()
        self._trained.restore_weights = self._exchange

    def _exchange(self) -> None:
        """The slices take the model's weights in turn, so a second call puts those back."""
        ranks = self._ranks
        self._trained.engine.empty_partition_cache()  # ZeRO-3 keeps small weights gathered
        for name, average in self._slices.items():
            parameter = self._parameters[name]
            weights = self._own_slice(parameter).clone()
            if is_sharded(parameter):
                parameter.ds_tensor.data.copy_(average)
            else:
                whole = torch.cat(ranks.gather_over_replicas(average))
                parameter.data.copy_(whole[: parameter.numel()].view_as(parameter))
            average.copy_(weights)

    def save_state(self, folder: Path) -> dict[str, Any]:
        save_file(self._slices, self._file(folder, self._ranks.replica))
        return {"replicas": self._ranks.replicas}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        files = [safe_open(self._file(folder, replica), "pt") for replica in range(state["replicas"])]
        stored = set(files[0].keys())
        for name, average in self._slices.items():
            whole = torch.cat([file.get_tensor(stored_name(name, stored)) for file in files])
            parameter = self._parameters[name]
            average.copy_(self._cut(whole[: parameter.ds_numel if is_sharded(parameter) else parameter.numel()]))

    def _file(self, folder: Path, replica: int) -> Path:
        return folder / f"replica-{replica}-part-{self._ranks.rank % self._ranks.tensor_size}.safetensors"

    def _own_slice(self, parameter: Any) -> Tensor:
        return parameter.ds_tensor.data if is_sharded(parameter) else self._cut(parameter.data.flatten())

    def _cut(self, flat: Tensor) -> Tensor:
        size = math.ceil(len(flat) / self._ranks.replicas)
        own = flat[self._ranks.replica * size :][:size]
        return own if len(own) == size else torch.nn.functional.pad(own, (0, size - len(own)))
