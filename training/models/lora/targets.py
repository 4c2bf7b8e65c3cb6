"""The weights that LoRA can go on: those of the blocks' linear layers, and the stacks of a mixture of experts."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from training.errors import UserError
from training.models.blocks import blocks_of
from training.models.shards import whole_shape

_EVERYTHING = "all-linear"  # PEFT's word
# Checkpoints, and so people, name the parts of a matrix that Transformers holds as one.
_PARTS = {"gate_up_proj": ("gate_proj", "w1", "w3"), "down_proj": ("w2",), "qkv_proj": ("q_proj", "k_proj")}


class Factors(NamedTuple):
    """A change of `up @ down`. For a stack of experts, both have one more dimension in front."""

    up: Tensor  # [outputs, rank]
    down: Tensor  # [rank, inputs]

    def plus(self, other: "Factors") -> "Factors":
        """The sum of both changes, exactly. The ranks add up."""
        return Factors(torch.cat([self.up, other.up], dim=-1), torch.cat([self.down, other.down], dim=-2))


class Matrix(NamedTuple):
    module: Any
    attribute: str

    @property
    def is_stack(self) -> bool:
        return self.attribute != "weight"

    @property
    def is_layer(self) -> bool:
        """PEFT names a layer, and otherwise a parameter."""
        return isinstance(self.module, nn.Linear | Conv1D)

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def four_bit(self) -> Any:
        """What holds the matrix if it is quantised, and `weight` is then empty."""
        return getattr(self.module, f"{self.attribute}_in_four_bits", None)

    @property
    def is_transposed(self) -> bool:
        """Whether it is stored with the inputs first."""
        return isinstance(self.module, Conv1D) or getattr(self.module, "is_transposed", False)

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], after the experts if it has them."""
        stored = self.four_bit.shape if self.four_bit else whole_shape(self.weight)
        return (*stored[:-2], stored[-1], stored[-2]) if self.is_transposed else tuple(stored)

    def as_stored(self, factors: Factors) -> Factors:
        """The factors whose product has the stored layout."""
        return Factors(factors.down.mT, factors.up.mT) if self.is_transposed else factors


def matrices_of(transformer: Any) -> dict[str, Matrix]:
    """All linear layers, stacks and routers, by the names that PEFT takes."""
    found = {}
    for name, module in transformer.named_modules():
        if type(module) in (nn.Linear, Conv1D) or hasattr(module, "weight_in_four_bits"):
            found[name] = Matrix(module, "weight")
        elif "router" in type(module).__name__.lower() and _dimensions(module._parameters.get("weight")) == 2:
            found[name if isinstance(module, nn.Linear) else f"{name}.weight"] = Matrix(module, "weight")
        elif "expert" in type(module).__name__.lower():
            for attribute in (*module._parameters, *module._buffers):
                matrix = Matrix(module, attribute)
                if matrix.is_stack and (matrix.four_bit or _dimensions(matrix.weight) == 3):
                    found[f"{name}.{attribute}"] = matrix
    return found


def matrices_in_blocks(transformer: Any) -> dict[str, Matrix]:
    """Not embeddings, heads or a vision tower, nor a router that is more than a linear layer."""
    modules = (module for block in blocks_of(transformer) for module in block.modules())
    in_blocks = {module for module in modules if "router" not in type(module).__name__.lower()}
    return {name: matrix for name, matrix in matrices_of(transformer).items() if matrix.module in in_blocks}


def read_by_owner(transformer: Any) -> set[str]:
    """The linear layers that a state-space layer's kernels never call: they take the weight itself."""
    mixers = (name for name, module in transformer.named_modules() if hasattr(module, "A_log") and hasattr(module, "D"))
    return {f"{name}.{layer}" for name in mixers for layer in ("x_proj", "dt_proj", "out_proj")}


def lora_targets(transformer: Any, parts: Sequence[str], flag: str) -> dict[str, Matrix]:
    """The blocks' matrices that have one of `parts` in their name, or all of them."""
    matrices = matrices_in_blocks(transformer)
    for part in parts:
        if not any(_matches(name, part) for name in matrices):
            candidates = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in matrices)) or "none"
            raise UserError(
                f"{flag} {part} is in the name of no linear layer of the blocks. They are: {candidates}. "
                "Without the flag, LoRA goes on them all."
            )
    return {name: each for name, each in matrices.items() if not parts or any(_matches(name, part) for part in parts)}


def _matches(name: str, part: str) -> bool:
    owner, _, last = name.rpartition(".")
    spellings = [f"{owner}.{each}" for each in (last, *_PARTS.get(last, ()))]
    return part == _EVERYTHING or any(part in spelling for spelling in spellings)


def _dimensions(weight: Tensor | None) -> int:
    return 0 if weight is None else len(whole_shape(weight))
