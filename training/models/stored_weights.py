"""The weights of a model that are stored in a finer precision than it runs in.

They are saved in that precision again, with the digits that loading had to drop. Otherwise that rounding would be a
larger change than many a run makes.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from training.models.rounding import is_finer, needs_dither, rounded
from training.models.shards import editing, is_sharded


@dataclass(frozen=True)
class StoredWeights:
    dtype: torch.dtype
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by the model's names; most stay in their mapped files
    dithers: bool = True  # release 0.1.0 did not, and its runs go on from the start that they had

    def __deepcopy__(self, memo: dict[int, object]) -> "StoredWeights":
        return self

    def narrowed(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """As it is loaded."""
        return rounded(stored, dtype) if self.dithers and needs_dither(stored, dtype) else stored.to(dtype)

    def restored(self, name: str, value: Tensor, loaded_as: torch.dtype) -> Tensor:
        """`value` is what has become of a weight since it was loaded. The result is on the host."""
        stored = self.tensors.get(name.replace(".base_layer.", "."))
        if stored is None or not is_finer(stored.dtype, loaded_as):
            return rounded(value.cpu(), self.dtype if is_finer(self.dtype, loaded_as) else loaded_as)
        change = value.to("cpu", torch.float32, copy=True).sub_(self.narrowed(stored, loaded_as))
        return rounded(change.add_(stored), stored.dtype)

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


def keep_stored_weights(transformer: Any, as_stored: Any, missing: list[str], dithers: bool, was_merged: bool) -> None:
    """`as_stored` is the same model in the precision of its files. Also mends what Transformers' rounding has lost."""
    tensors = {name: tensor for name, tensor in as_stored.state_dict().items() if name not in missing}
    stored = transformer.stored_weights = StoredWeights(as_stored.dtype, tensors, dithers)
    for name, parameter in transformer.named_parameters():
        if name in tensors and (was_merged or needs_dither(tensors[name], parameter.dtype)):
            with editing(parameter) as weight:
                weight.copy_(stored.narrowed(tensors[name], parameter.dtype))


def narrow_the_rest(transformer: Any, dtype: torch.dtype) -> None:
    """The parameters that Transformers loads in fp32 whatever it is asked for, such as some families' routers."""
    stored = stored_weights(transformer)
    kept = {}
    for name, parameter in transformer.named_parameters():
        if is_finer(parameter.dtype, dtype) and not is_sharded(parameter):
            kept[name] = parameter.data
            parameter.data = stored.narrowed(parameter.data, dtype)
    transformer.stored_weights = replace(stored, tensors=stored.tensors | kept)


def forget_stored_weights(transformer: Any) -> None:
    """For a model that is not saved from here. Stacked experts and merged weights are in memory."""
    vars(transformer).pop("stored_weights", None)
