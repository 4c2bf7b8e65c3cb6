"""Reads the checkpoints of multimodal models that release 0.1.0 wrote.

It gave the towers to the optimizer too, or for some families loaded the text part alone, under shorter names.
"""

from collections.abc import Container
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from training.errors import UserError
from training.models.blocks import is_multimodal, tower_parameters
from training.models.lora.layers import is_lora
from training.models.wrappers import WrappedModel


def stored_name(name: str, stored: Container[str]) -> str:
    """What a checkpoint with the names `stored` calls a weight."""
    short = name.replace(".language_model.", ".", 1)
    return short if name not in stored and short in stored else name


class Migration:
    """From the checkpoint in `folder` to `model`. False if there is nothing to do."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._model = model
        self._renamed: dict[str, str] = {}
        self._towers: set[str] = set()
        if not (isinstance(model, WrappedModel) and is_multimodal(model.config)):  # that release had no pipelines
            return
        state = torch.load(min(folder.glob("*model_states.pt")), map_location="cpu", mmap=True)
        stored = state["module"]
        self.has_updates = state["global_steps"] > state["skipped_steps"]
        names = {stored_name(name, stored): name for name in model.state_dict()}
        if strays := [name for name in stored if is_lora(name) and name not in names]:
            raise UserError(
                f"{folder} has LoRA weights that are not on the text part, such as {strays[0]}. "
                "Start again with --overwrite in place of --resume."
            )
        self._renamed = {old: new for old, new in names.items() if old != new}
        towers = set(tower_parameters(model.transformer))
        self._towers = {name for name, each in model.named_parameters() if each in towers and name in stored}

    def __bool__(self) -> bool:
        return bool(self._renamed or self._towers)

    def of_universal(self, folder: Path) -> None:
        """ZeRO's state, once it has a folder for each weight. Those of the towers are never asked for."""
        for old, new in self._renamed.items():
            if (path := folder / "zero" / old).exists():
                path.rename(path.with_name(new))

    def of_file(self, state: Any) -> Any:
        """What was read from one of DeepSpeed's files."""
        if not (self and isinstance(state, dict) and "module" in state):
            return state
        kept = {name: tensor for name, tensor in state["module"].items() if name not in self._towers}
        state["module"] = {self._renamed.get(name, name): tensor for name, tensor in kept.items()}
        if self._towers and state.get("optimizer"):
            self._drop_towers(state["optimizer"])
        return state

    def _drop_towers(self, optimizer: dict[str, Any]) -> None:
        """Without ZeRO, Adam knows a weight by its place in a group. In half precision so do the fp32 copies."""
        groups: dict[tuple[bool, bool], list[bool]] = {}
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad or name in self._towers:
                groups.setdefault((is_lora(name), parameter.dim() > 1), []).append(parameter.requires_grad)
        adam = optimizer.get("optimizer_state_dict", optimizer)
        for index, kind in enumerate(sorted(groups, reverse=True)):
            group = adam["param_groups"][index]
            group["params"] = list(compress(group["params"], groups[kind]))
            if copies := optimizer.get("fp32_groups"):
                copies[index] = list(compress(copies[index], groups[kind]))
        places = {place for group in adam["param_groups"] for place in group["params"]}
        adam["state"] = {place: moments for place, moments in adam["state"].items() if place in places}
