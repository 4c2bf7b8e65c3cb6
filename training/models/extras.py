"""What a checkpoint holds beside the model that is trained, and is saved with it again."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from training.models.overriding import overriding
from training.models.weight_files import find_file, tensor_names

logger = logging.getLogger(__name__)

_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    _PROCESSOR_TEMPLATE,
)
_COMPUTED = re.compile(r"\.(inv_freq|position_ids)$")  # buffers that early checkpoints stored
_LANGUAGE_HEAD = re.compile(r"lm_head|embed_out")  # a classifier has no use for it
_PLAIN_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Extras:
    """Read when the model is, so that saving needs nothing of the folder that it came from."""

    processor_files: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that its class does not load; mapped, and not in memory
    chat_template: object = None  # the tokenizer's

    def __deepcopy__(self, memo: dict[int, object]) -> "Extras":
        return self

    def write_processor(self, folder: Path, chat_template: object) -> None:
        """A processor prefers its own template, so that goes if the model was trained with a new one."""
        for name, content in self.processor_files.items():
            if name != _PROCESSOR_TEMPLATE or chat_template == self.chat_template:
                (folder / name).write_bytes(content)

    @contextmanager
    def among_saved_weights(self) -> Iterator[None]:
        """Around `save_pretrained`. They join after its renaming, as they have the checkpoint's names already."""
        rename = modeling_utils.revert_weight_conversion
        with overriding(modeling_utils, "revert_weight_conversion", lambda *model: self.tensors | rename(*model)):
            yield


def processor_template(location: str) -> str | None:
    """Some multimodal checkpoints keep their chat template with the processor alone."""
    path = find_file(location, _PROCESSOR_TEMPLATE)
    return json.loads(Path(path).read_bytes())["chat_template"] if path else None


def keep_extras(transformer: Any, location: str, files: list[Path], chat_template: object) -> None:
    """Note on a model just loaded from `files` all that is needed to save it as whole as it was, in the same layout."""
    names = {path: tensor_names(path) for path in files}
    unloaded = _match_names(transformer, [name for in_file in names.values() for name in in_file])
    tensors: dict[str, Tensor] = {}
    for path in files:
        if wanted := unloaded.intersection(names[path]):
            in_file = modeling_utils.load_state_dict(path)
            tensors |= {name: in_file[name] for name in wanted}
    paths = {name: find_file(location, name) for name in _PROCESSOR_FILES if transformer.config.sub_configs}
    processor_files = {name: Path(path).read_bytes() for name, path in paths.items() if path}
    transformer.checkpoint_extras = Extras(processor_files, tensors, chat_template)


def settled_extras(transformer: Any) -> Extras:
    """Those that can be saved with the model as it is now. Says what becomes of the tensors."""
    extras = getattr(transformer, "checkpoint_extras", Extras())
    if not transformer.can_generate():
        if left := [name for name in extras.tensors if not _LANGUAGE_HEAD.search(name)]:
            logger.info("  a classifier is saved without %s", _described(left))
    elif any(tensor.dtype not in _PLAIN_DTYPES for tensor in extras.tensors.values()):
        logger.warning("The model is saved without %s, which are not in a plain format.", _described(extras.tensors))
    else:
        if extras.tensors:
            logger.info("  saved unchanged: %s", _described(extras.tensors))
        return extras
    return replace(extras, tensors={})


def _described(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return f"the checkpoint's tensors that its class does not load ({len(ordered)}, such as {ordered[0]})"


def _match_names(transformer: Any, names: list[str]) -> set[str]:
    """Returns the names that belong to none of its modules. Transformers' report hides those that it expects."""
    conversions = get_model_conversion_mapping(transformer)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    weights = transformer.state_dict()
    prefix = transformer.base_model_prefix
    modules = {name for name, _ in transformer.named_modules(remove_duplicate=False) if name}
    loaded = set()
    for name in names:
        own, _ = rename_source_key(name, renamings, converters, prefix, weights)
        if own in weights or modules & {_owner(own), f"{prefix}.{_owner(own)}"}:
            loaded.add(_owner(name))
    # Saving undoes these. Under ZeRO-3 or from a state dict, Transformers would not know which the files needed.
    transformer._weight_conversions = [each for each in conversions if each.was_used()]
    return {name for name in names if _owner(name) not in loaded and not _COMPUTED.search(name)}


def _owner(name: str) -> str:
    """The module's name. Beside its weights may lie their scales, or the attention mask of an early checkpoint."""
    return re.sub(r"\.(weight\..*|[^.]*)$", "", name)
