"""QLoRA's frozen base: the blocks' matrices in bitsandbytes' NF4.

They are integer buffers and not bitsandbytes' own parameters. So DeepSpeed does not cast, shard or checkpoint them, and
every copy of the model shares them. On a CPU its layer would also repack them for a kernel with no backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from data_utils.common.allocator import release_freed_memory
from training.models.libraries import load_bitsandbytes
from training.models.lora.experts import make_on_demand
from training.models.lora.targets import Factors, Matrix, matrices_in_blocks, matrices_of, read_by_owner

_BLOCK = 64  # numbers that share a scale
BYTES_PER_NUMBER = 0.5 + 4 / _BLOCK


class FourBit(nn.Module):
    """A matrix or a stack. Rounding would lose an earlier adapter, so that stays beside it as `up @ down`."""

    up: Tensor | None
    down: Tensor | None

    def __init__(self, packed: Tensor, state: Any, shape: torch.Size) -> None:
        """From what bitsandbytes makes."""
        super().__init__()
        self.shape = shape
        self._format = {"blocksize": state.blocksize, "quant_type": state.quant_type}
        scales = state.absmax
        if state.nested:
            scales = load_bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
        self.packed = nn.Buffer(packed.view(torch.uint8).view(-1, 1), persistent=False)
        self.scales = nn.Buffer(scales.float().view(torch.int32), persistent=False)
        self.register_buffer("up", None, persistent=False)
        self.register_buffer("down", None, persistent=False)

    @classmethod
    def of(cls, weight: Tensor) -> "FourBit":
        rows = weight.to("cuda" if torch.cuda.is_initialized() else "cpu").flatten(0, -2).contiguous()
        packed, state = load_bitsandbytes().functional.quantize_4bit(rows, blocksize=_BLOCK, quant_type="nf4")
        return cls(packed, state, weight.shape)

    def add(self, factors: Factors) -> None:
        if self.up is not None and self.down is not None:
            factors = Factors(self.up, self.down).plus(factors)
        self.up, self.down = factors

    def whole(self, dtype: torch.dtype) -> Tensor:
        weight = load_bitsandbytes().functional.dequantize_4bit(self.packed, self._state(dtype)).view(self.shape)
        if self.up is None or self.down is None:
            return weight
        return (weight.addmm_ if weight.ndim == 2 else weight.baddbmm_)(self.up.to(dtype), self.down.to(dtype))

    def linear(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        """Of a matrix. It is dequantised again in the backward pass."""
        output = load_bitsandbytes().matmul_4bit(hidden, self.packed, self._state(hidden.dtype), bias=bias)
        if self.up is None or self.down is None:
            return output
        return output + functional.linear(
            functional.linear(hidden, self.down.to(hidden.dtype)), self.up.to(hidden.dtype)
        )

    def _state(self, dtype: torch.dtype) -> Any:
        shape = torch.Size([self.shape[:-1].numel(), self.shape[-1]])
        state = load_bitsandbytes().functional.QuantState
        return state(self.scales.view(torch.float32), shape, dtype=dtype, **self._format)


class FourBitLinear(nn.Linear):
    """PEFT adapts it as any linear layer."""

    def __init__(self, weight: FourBit, bias: Any, was_transposed: bool, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.was_transposed = was_transposed
        self.weight_in_four_bits = weight
        self.register_buffer("weight", _stand_in(dtype), persistent=False)
        self.bias = bias

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight_in_four_bits.linear(hidden, self.bias)


def quantisable(transformer: Any) -> dict[str, Matrix]:
    """Not a router, where rounding would send tokens to other experts, nor a matrix that its owner reads itself."""
    matrices = matrices_in_blocks(transformer)
    left_whole = read_by_owner(transformer)
    parts = {"gate", "router", "shared_expert_gate", "kv_b_proj"}
    return {
        name: each for name, each in matrices.items() if name not in left_whole and parts.isdisjoint(name.split("."))
    }


def count_quantisable(transformer: Any) -> int:
    """The numbers in those matrices."""
    return sum(math.prod(matrix.shape) for matrix in quantisable(transformer).values())


def adopt_quantised(transformer: Any, outline: Any) -> None:
    """Of a checkpoint that bitsandbytes has saved in four bits. `outline` is the same model unquantised."""
    plain = matrices_of(outline)
    wanted = quantisable(outline)
    for name, layer in list(transformer.named_modules()):
        if isinstance(layer, load_bitsandbytes().nn.Linear4bit):
            state = layer.weight.quant_state
            weight = FourBit(layer.weight.data, state, torch.Size(state.shape))
            if name in wanted:
                adopted: Any = FourBitLinear(weight, layer.bias, plain[name].is_transposed, transformer.dtype)
            else:
                adopted = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
                adopted.weight = nn.Parameter(weight.whole(transformer.dtype))
                adopted.bias = layer.bias
            transformer.set_submodule(name, adopted)
    if quantizer := getattr(transformer, "hf_quantizer", None):
        quantizer.remove_quantization_config(transformer)


def quantise(transformer: Any, dtype: torch.dtype) -> None:
    """One matrix at a time, from the precision of its file. The other weights become `dtype`."""
    stored = transformer.dtype
    matrices = {name: matrix for name, matrix in quantisable(transformer).items() if not matrix.four_bit}
    for name in list(matrices):  # in order, which decides PEFT's names for the stacks
        _replace(transformer, name, matrices.pop(name))
        release_freed_memory()  # the small results would pin the heap around each matrix's large temporaries
    others = [
        tensor
        for tensor in (*transformer.parameters(), *transformer.buffers())
        if tensor.dtype == stored and (isinstance(tensor, nn.Parameter) or not tensor.numel() or stored.itemsize == 2)
    ]
    for tensor in others:  # with the last copy the mapped file is let go, before any of them grows
        tensor.data = tensor.data.clone()
    for tensor in others:
        tensor.data = tensor.data.to(dtype)
    transformer.config.dtype = dtype


def _replace(transformer: Any, name: str, matrix: Matrix) -> None:
    weight = matrix.weight.data
    if matrix.is_stack:
        delattr(matrix.module, matrix.attribute)
        matrix.module.register_buffer(matrix.attribute, _stand_in(weight.dtype), persistent=False)
        matrix.module.add_module(f"{matrix.attribute}_in_four_bits", FourBit.of(weight))
        make_on_demand(matrix)
    else:
        four_bit = FourBit.of(weight.T if matrix.is_transposed else weight)
        transformer.set_submodule(name, FourBitLinear(four_bit, matrix.module.bias, matrix.is_transposed, weight.dtype))


def _stand_in(dtype: torch.dtype) -> Tensor:
    """For code that asks a weight for its precision or device."""
    return torch.empty(0, dtype=dtype)
