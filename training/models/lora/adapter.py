"""The folder or Hub repository of an adapter, ours or anyone's that PEFT has saved."""

import copy
import json
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig

from training.folders.adapters import adapter_folder
from training.folders.layout import ADAPTER_CONFIG, ADAPTER_SETTINGS, VOCABULARIES
from training.folders.saved_runs import base_of
from training.models.libraries import load_peft
from training.models.lora.peft_files import BASE_NOTE, WEIGHTS, read_update
from training.models.lora.update import Update
from training.models.rounding import rounded
from training.models.weight_files import find_file

_HEAD = re.compile(r"^base_model\.model\.(score|classifier|classifier\.out_proj)\.weight$")
_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|embed_in|word_embeddings)(\.base_layer)?\.weight$")


class Adapter:
    """Its methods raise whatever a damaged file leads to."""

    def __init__(self, location: str, allow_pickle: bool) -> None:
        self.location = location
        try:
            with warnings.catch_warnings(action="ignore"):  # of keys that another version of PEFT has written
                self._config = load_peft().PeftConfig.from_pretrained(location)
        except (ValueError, KeyError, TypeError) as error:
            problem = f"PEFT does not know the value {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"its {ADAPTER_CONFIG} is not valid ({problem})") from None
        if self._config.is_prompt_learning:
            raise ValueError("it is a learnt prompt, which cannot be merged into weights")
        found = find_file(location, WEIGHTS) or (allow_pickle and find_file(location, "adapter_model.bin"))
        if not found:
            raise OSError(f"it has no {WEIGHTS}")
        self.weights = Path(found)
        self.base_fingerprint = None
        if self.weights.name == WEIGHTS:
            with safe_open(found, "pt") as file:
                fingerprint, _, name = (file.metadata() or {}).get(BASE_NOTE, "").partition(" ")
            if name == self._config.base_model_name_or_path:  # another base that someone has named is their choice
                self.base_fingerprint = fingerprint or None
        self._shapes = {name: tensor.shape for name, tensor in self._tensors().items()}

    @classmethod
    def at(cls, location: str, allow_pickle: bool) -> "Adapter | None":
        """None for a whole model."""
        if Path(location).is_dir():
            folder = adapter_folder(Path(location))
            return cls(str(folder), allow_pickle) if folder else None
        found = None
        with suppress(OSError):  # the model may be in the Hub's cache, with no connection
            found = find_file(location, ADAPTER_CONFIG)
        return cls(location, allow_pickle) if found else None

    @property
    def base(self) -> str:
        """The name of the model that it goes on."""
        name = self._config.base_model_name_or_path
        if not name:
            raise ValueError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path")
        return base_of(self.location, name)

    @property
    def config_file(self) -> Path:
        return Path(find_file(self.location, ADAPTER_CONFIG) or "")

    @property
    def has_tokenizer(self) -> bool:
        return any(find_file(self.location, name) for name in ("tokenizer.json", *VOCABULARIES))

    @property
    def generation_config(self) -> GenerationConfig | None:
        is_there = find_file(self.location, "generation_config.json")
        return GenerationConfig.from_pretrained(self.location) if is_there else None

    @property
    def stored(self) -> dict[str, Any]:
        """Our own settings; nothing for an adapter from elsewhere."""
        path = find_file(self.location, ADAPTER_SETTINGS)
        return dict(json.loads(Path(path).read_bytes())) if path else {}

    @property
    def score_count(self) -> int:
        """Of the head that it brings, if any."""
        return self._rows(_HEAD)

    @property
    def embedded(self) -> int:
        """The tokens of the embeddings that it brings, if any."""
        return self._rows(_EMBEDDINGS)

    def has(self, weight: str) -> bool:
        """Whether it brings this one whole, as it does a score head."""
        return f"base_model.model.{weight}" in self._shapes

    def update(self, outline: Any) -> Update | None:
        """What it does to a model of this layout; None if only PEFT can say."""
        return read_update(self._config, self._tensors(), outline)

    def merged_by_peft(self, transformer: Any) -> Any:
        """For any other method that can be merged, such as DoRA, and for whole layers that came with it."""
        if self.embedded not in (0, transformer.get_input_embeddings().num_embeddings):
            transformer.resize_token_embeddings(self.embedded, mean_resizing=False)
        dtype = transformer.dtype
        dtypes = {parameter: parameter.dtype for parameter in transformer.parameters()}
        for parameter in dtypes:  # PEFT would round to the nearest
            parameter.data = parameter.data.float()
        with warnings.catch_warnings(action="ignore"):  # of tied weights, which are seen to here
            adapted = load_peft().PeftModel(transformer, copy.deepcopy(self._config))
            report = load_peft().set_peft_model_state_dict(adapted, self._tensors())
            head = transformer.get_output_embeddings()
            lost = [name for name in report.unexpected_keys if head is not None or ".lm_head." not in name]
            if lost:
                raise ValueError(f"its base has no place for {lost[0]}")
            if lacking := [name for name in report.missing_keys if ".default" in name]:
                raise ValueError(f"it lacks weights such as {lacking[0]}")
            if hasattr(head, "base_layer"):  # or what is merged into a tied head would change the embeddings too
                head.base_layer.weight = nn.Parameter(head.base_layer.weight.detach().clone())
            merged = adapted.merge_and_unload().requires_grad_()
        for parameter in merged.parameters():
            parameter.data = rounded(parameter.data, dtypes.get(parameter, dtype))
        vars(merged).pop("peft_config", None)
        if head is not None and merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
            merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
        return merged

    def _rows(self, pattern: re.Pattern[str]) -> int:
        return next((shape[0] for name, shape in self._shapes.items() if pattern.search(name)), 0)

    def _tensors(self) -> dict[str, Tensor]:
        if self.weights.name == WEIGHTS:
            return load_file(self.weights)
        return torch.load(self.weights, map_location="cpu", weights_only=True)
