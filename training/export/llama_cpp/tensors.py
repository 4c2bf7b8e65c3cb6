"""A model's weights under llama.cpp's names and in its types, one at a time, so that there is no second copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, get_tensor_name_map

from training.export.llama_cpp.errors import InexpressibleError
from training.export.llama_cpp.families import Family
from training.export.llama_cpp.layouts import Tensors

_TYPES = {
    torch.float32: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    torch.float16: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}
_SUFFIXES = (".weight", ".bias", ".scale")
# llama.cpp has only fp32 kernels for these, as for all vectors and biases.
_ALWAYS_FP32 = (".bias", "ffn_gate_inp.weight", "ssm_conv1d.weight", "position_embd.weight")


class Weights:
    """The text's part of a model: of a multimodal one, the towers are left out."""

    def __init__(self, transformer: Any, family: Family, rope_factors: torch.Tensor | None) -> None:
        self._config = transformer.config.get_text_config()
        self._family = family
        self._prefix = transformer.base_model_prefix
        self._names = get_tensor_name_map(family.architecture, self._config.num_hidden_layers)
        self._decoder: dict[str, torch.Tensor] = transformer.get_decoder().state_dict()
        embeddings = transformer.get_input_embeddings().weight
        head = transformer.get_output_embeddings().weight
        self._dtype = embeddings.dtype
        self._others = {} if family.ties_head and torch.equal(head, embeddings) else {"output.weight": head.detach()}
        if rope_factors is not None:
            self._others["rope_freqs.weight"] = rope_factors

    def declare(self, writer: GGUFWriter) -> None:
        """The file's header lists every tensor."""
        writer.add_file_type(_TYPES[self._dtype][1])
        for name, tensor in self._converted({name: tensor.to("meta") for name, tensor in self._decoder.items()}):
            kind = _TYPES[tensor.dtype][0]
            writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(f"f{tensor.itemsize}"), tensor.nbytes, kind)

    def write(self, writer: GGUFWriter) -> None:
        for _, tensor in self._converted(self._decoder):
            bits = tensor.contiguous().view(torch.int16) if tensor.itemsize == 2 else tensor.contiguous()
            writer.write_tensor_data(bits.numpy())  # NumPy has no bf16

    def _converted(self, decoder: Mapping[str, torch.Tensor]) -> Tensors:
        for original, weight in decoder.items():
            for part, tensor in self._family.layout(self._config, original, weight):
                name = self._name(part)
                yield name, tensor.to(torch.float32 if tensor.ndim < 2 or name.endswith(_ALWAYS_FP32) else self._dtype)
        yield from self._others.items()

    def _name(self, name: str) -> str:
        found = self._names.get_name(f"{self._prefix}.{name}", _SUFFIXES)
        if found is None:
            raise InexpressibleError(f"llama.cpp has no place for its tensor {name}")
        return found if found.endswith((*_SUFFIXES, ".ssm_a")) else f"{found}.weight"
