"""The weights of a model that is stored in a finer precision than it runs in.

It is saved in that precision again, with the digits that loading had to drop. Otherwise that rounding would be a
larger change than many a run makes.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from training.models.rounding import needs_dither, round_into, rounded
from training.models.shards import editing


@dataclass(frozen=True)
class StoredWeights:
    dtype: torch.dtype
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by the model's names; mapped, and not in memory

    def __deepcopy__(self, memo: dict[int, object]) -> "StoredWeights":
        return self

    def restored(self, name: str, value: Tensor, loaded_as: torch.dtype) -> Tensor:
        """`value` is what has become of a weight since it was loaded. The result is on the host."""
        stored = self.tensors.get(name.replace(".base_layer.", "."))
        if stored is None or stored.shape != value.shape or stored.dtype == loaded_as:
            return rounded(value.cpu(), self.dtype)
        loaded = rounded(stored, loaded_as) if needs_dither(stored, loaded_as) else stored.to(loaded_as)
        return rounded(value.to("cpu", torch.float32, copy=True).sub_(loaded).add_(stored), self.dtype)

    def restore_the_rest(self, transformer: Any) -> None:
        """Of a copy whose parameters are `restored`: its buffers and its config."""
        for prefix, module in transformer.named_modules():
            saved = {
                key: self.restored(f"{prefix}.{key}", buffer, buffer.dtype)
                for key, buffer in module.named_buffers(recurse=False)
                if f"{prefix}.{key}" in self.tensors
            }
            module._buffers = module._buffers | saved  # the dict is the trained model's too
            if self.tensors and hasattr(module, "config"):
                module.config.dtype = self.dtype


def stored_weights(transformer: Any) -> StoredWeights:
    """Without tensors, unless its files are finer than it is."""
    return getattr(transformer, "stored_weights", None) or StoredWeights(transformer.dtype)


def keep_stored_weights(transformer: Any, as_stored: Any, missing: list[str]) -> None:
    """`as_stored` is the same model in the precision of its files. Also mends what Transformers' rounding has lost."""
    tensors = {
        name: tensor
        for name, tensor in as_stored.state_dict().items()
        if tensor.is_floating_point() and name not in missing
    }
    parameter: nn.Parameter
    for name, parameter in transformer.named_parameters():
        if name in tensors and needs_dither(tensors[name], parameter.dtype):
            with editing(parameter) as weight:
                round_into(weight, tensors[name])
    transformer.stored_weights = StoredWeights(as_stored.dtype, tensors)
