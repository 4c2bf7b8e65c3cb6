"""The meta device in a GPU's place: it has every shape and no numbers, so what a GPU would be asked can be counted."""

from typing import NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from training.models.attention import IMPLEMENTATION
from training.models.reach import Reach, set_reach
from training.models.wrappers import LanguageModel, ScalarModel

META = torch.device("meta")
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def pose_as_cuda(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


def llama(layers=16, scalar=False):
    """Llama-3.2-1B in bf16, on the packed path."""
    config = transformers.LlamaConfig(**LLAMA_1B | {"num_hidden_layers": layers}, num_labels=1)
    auto = transformers.AutoModelForSequenceClassification if scalar else transformers.AutoModelForCausalLM
    with META:
        model = (ScalarModel if scalar else LanguageModel)(auto.from_config(config, dtype=torch.bfloat16)).eval()
    model.packed = model.has_usual_head = model.masks_left_padding = True
    model.set_attention(IMPLEMENTATION)
    for layer in model.body.layers:
        set_reach(layer.self_attn, Reach())
    return model


class Call(NamedTuple):
    name: str
    shapes: list[torch.Size]  # of the tensors that it is given
    moved: int  # the bytes that it reads and writes, if it touches each tensor once


class Counting(TorchDispatchMode):
    """Both uploads and reads make the host wait. What the host reads is zeros."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.uploads = 0
        self.reads = 0

    def named(self, *parts):
        return [call for call in self.calls if any(part in call.name for part in parts)]

    @property
    def moved(self):
        return sum(call.moved for call in self.calls)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        name = operation.__name__.partition(".")[0]
        given = _tensors([arguments, {key: value for key, value in options.items() if key != "out"}])
        if any(each.is_meta for each in given):
            if name == "_local_scalar_dense":
                self.reads += 1
                return torch.zeros((), dtype=given[0].dtype).item()
            if name == "_to_copy" and options.get("device", META) != META:
                self.reads += 1
                return torch.zeros(given[0].shape, dtype=options.get("dtype", given[0].dtype))
        result = operation(*arguments, **options)
        written = _tensors(result)
        if any(each.is_meta for each in written):
            # A host's tensor may also go up unasked, as an index. `lift_fresh` ends `torch.tensor(..., device=...)`.
            self.uploads += sum(not each.is_meta and each.dim() > 0 for each in given) + (name == "lift_fresh")
            if not operation.is_view and "empty" not in name:
                touched = written * 2 if name in _SPARSE else given + written
                moved = 0 if name in _SCATTERING else sum(each.nbytes for each in touched)
                self.calls.append(Call(name, [each.shape for each in given], moved))
        return result


_SPARSE = ("gather", "index", "embedding")  # these read no more than they write
_SCATTERING = ("scatter_add_", "index_put_")  # and these touch a few places of a large tensor


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]
