"""What a model's files say of it without being loaded."""

import json
import math
import re
import statistics
from collections import Counter
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

_OF_A_BLOCK = re.compile(r"\.\d+\.(.*\.)?weight$")  # and not the scales of a quantised one
_UNQUANTISED = (torch.float32, torch.bfloat16, torch.float16)
_ROWS_READ = 16
_CHAT_HEAD = "v_head.weight"
_CHAT_BODY = r"^rwtranr?sformer\."  # misspelt in early releases


def weight_files(location: str, allow_pickle: bool) -> list[Path]:
    """Those that Transformers would read. A model of the Hub is fetched."""
    for name in ("model.safetensors", "pytorch_model.bin")[: 1 + allow_pickle]:
        if single := find_file(location, name):
            return [Path(single)]
        if index := find_file(location, f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return [Path(path) for path in (find_file(location, shard) for shard in shards) if path]
    return []


def config_files(location: str) -> list[Path]:
    return [Path(path) for name in ("config.json", "generation_config.json") if (path := find_file(location, name))]


def find_file(location: str, name: str) -> str | None:
    """The path of a model's file, in its folder or fetched from the Hub; None if it has no such file."""
    return cached_file(location, name, _raise_exceptions_for_missing_entries=False)


def tensor_names(path: Path) -> list[str]:
    """Of one file of weights."""
    if path.suffix != ".safetensors":
        return list(torch.load(path, map_location="meta", weights_only=True))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def stored_dtype(files: list[Path]) -> torch.dtype | None:
    """That of most of the first file's numbers. A config may name another."""
    sizes = Counter[torch.dtype]()
    for tensor in load_state_dict(files[0], map_location="meta").values() if files else ():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return max(sizes, key=sizes.__getitem__, default=None)


def weight_rms(files: list[Path], width: int) -> float:
    """The median root mean square of the first rows of the blocks' matrices; 0 if the files have none in floats."""
    found = []
    for path in files:
        for name, tensor in load_state_dict(path).items():  # mapped, so only those rows are read
            if tensor.ndim == 2 and width in tensor.shape and tensor.dtype in _UNQUANTISED and _OF_A_BLOCK.search(name):
                found.append(float(tensor[:_ROWS_READ].float().square().mean().sqrt()))
    return statistics.median(list(filter(math.isfinite, found)) or [0.0])


def is_chat_reward_model(files: list[Path]) -> bool:
    """Whether DeepSpeed-Chat saved these as a reward model. Its config.json is that of the language model."""
    if len(files) != 1:
        return False
    names = tensor_names(files[0])
    return _CHAT_HEAD in names and any(re.match(_CHAT_BODY, name) for name in names)


def chat_key_mapping(base_model_prefix: str) -> dict[str, str]:
    """From DeepSpeed-Chat's names of a reward model's weights to those of a sequence classifier."""
    return {_CHAT_BODY: f"{base_model_prefix}.", r"^v_head\.": "score."}
