"""What the finished run that made a model says about it, and which data settings a later command inherits."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from training.config.data import DataSettings, DedupSettings, SourceSettings, SplitSettings, is_example
from training.config.fields import Values
from training.config.files import full_path, read_settings
from training.errors import UserError
from training.folders.adapters import adapter_folder, holds_model
from training.folders.files import damaged, json_object
from training.folders.layout import ADAPTER, ADAPTER_CONFIG, IDENTITY, PPO_MODELS, RUN_CONFIG, SUMMARY
from training.folders.swap import finish_swaps

logger = logging.getLogger(__name__)

_DEDUP_KEYS = [declared.name for declared in fields(DedupSettings)]
_SOURCE_KEYS = [*(declared.name for declared in fields(SourceSettings)), *_DEDUP_KEYS]


class SavedRun(NamedTuple):
    """A finished run's folder, with its config.yaml."""

    folder: Path
    settings: Values

    def model(self, setting: str) -> str | None:
        """One of `MODEL_SETTINGS`."""
        name = self.settings.get(setting)
        return name and self.relocated(name)

    def relocated(self, name: str) -> str:
        """A model that lay beside the run's folder has been moved or copied with it."""
        then = Path(self.settings.get("output_dir", ".")).parent
        if Path(name).is_absolute() and Path(name).is_relative_to(then):
            now = self.folder.parent / Path(name).relative_to(then)
            return str(now) if holds_model(now) else name
        return name

    def data(self) -> dict[str, Any]:
        """The figures of its rows, as `prepare` gives them."""
        return self._read(SUMMARY, "data")

    def fingerprints(self) -> dict[str, str]:
        """By flag, of the data and the models as they were when it ran."""
        return self._read(IDENTITY, "contents")

    def _read(self, name: str, key: str) -> dict[str, Any]:
        """It asks for no version: another tool's model may come with files of these names."""
        try:
            return dict(json.loads((self.folder / name).read_bytes()).get(key, {}))
        except (FileNotFoundError, PermissionError):  # one that quotes private data is its owner's alone
            return {}
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            raise damaged(self.folder / name, "Restore it from a copy.") from None


def saved_run(model_name: str) -> SavedRun | None:
    """The finished run that the model in this folder came from, if there is one."""
    folder = Path(os.path.expanduser(model_name))
    finish_swaps(folder)
    if folder.name == ADAPTER:
        folder = folder.parent
    if folder.name in PPO_MODELS:
        folder = folder.parent
    if not ((folder / RUN_CONFIG).is_file() and (folder / SUMMARY).is_file()):
        return None
    return SavedRun(Path(full_path(folder)), read_settings(folder / RUN_CONFIG))


def base_of(adapter: str, named: str) -> str:
    """Where the model now is that an adapter's config has `named`."""
    name = run.relocated(named) if (run := saved_run(adapter)) else named
    beside = Path(adapter, name)
    return str(beside) if holds_model(beside) and not Path(name).exists() else name


def with_bases(name: str) -> list[str]:
    """The model and, if it is an adapter, all the folders that are read with it."""
    names = [name]
    while (adapter := adapter_folder(Path(os.path.expanduser(names[-1])))) and full_path(adapter) not in names[1::2]:
        named = json_object(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
        names += [full_path(adapter), base_of(str(adapter), named) if isinstance(named, str) else name]
    return names


def earlier_data(model_names: Sequence[str]) -> dict[str, Values]:
    """The data settings of the runs that made those models, by the models' names."""
    keys = [*(declared.name for declared in fields(SplitSettings)), "data_output_path"]
    return {
        name: {key: run.settings[key] for key in (*keys, *_SOURCE_KEYS) if key in run.settings}
        for name in model_names
        if (run := saved_run(name)) and run.settings.keys() >= set(keys)
    }


def inherited_data(config: DataSettings, given: Values, earlier: dict[str, Values], share: int) -> Values:
    """The first `earlier` run's data settings, so that this command takes its own share of the same data.

    `share` is the place in --data_split, from 0, of the rows that are wanted.
    """
    if not earlier:
        return {}
    name, saved = next(iter(earlier.items()))
    left_out = [] if saved["data_split"] else ["data_split"]
    if "data_path" in given:
        # Another path may be the same file, moved. But the example is not, and a share of 0 is of no use.
        has_no_share = saved["data_split"] and float(saved["data_split"].split(",")[share]) == 0
        if is_example(config.data_path) != is_example(saved["data_path"]) or has_no_share:
            return {}
        # How one source is read says nothing about another. The stage sees by the rows whether its split holds.
        if not _same_sources(config.data_path, saved["data_path"]):
            left_out = [*_SOURCE_KEYS, "data_split"]
    saved = {key: value for key, value in saved.items() if key not in left_out}
    for module in () if "dataset_module" in given else saved.get("dataset_module") or ():
        if not is_trusted(str(module)):
            raise UserError(
                f"{name} was trained with --dataset_module {module}, which is not run unasked. "
                "If you trust that file, pass the same flag; or give other data with --data_path."
            )
    taken = [f"--{key}" for key in ("data_path", "data_split", "data_seed") if key in saved and key not in given]
    if taken:
        logger.info("Following on from %s, with its %s.", name, ", ".join(taken))
    return saved


def _same_sources(given: list[str], saved: list[str]) -> bool:
    return len(given) == len(saved) and all(
        theirs in (ours, full_path(ours)) for ours, theirs in zip(given, saved, strict=True)
    )


def warn_of_other_splits(config: DataSettings, earlier: dict[str, Values]) -> None:
    """Warns of each setting that moves prompts between the phases and differs from an earlier run's."""
    for name, saved in earlier.items():
        if is_example(config.data_path) != is_example(saved["data_path"]):
            continue
        keys = ["data_split"] if saved["data_split"] and config.data_split else []
        for key in (*keys, "data_seed", *_DEDUP_KEYS):
            if key in saved and getattr(config, key) != saved[key]:
                message = "%s was trained with --%s %s. On the same data, the phases may share prompts."
                logger.warning(message, name, key, saved[key])


def trust_code(name: str) -> None:
    """Notes that this user has asked for a file, or a function in one, to be run.

    A model's folder may come from anyone, so a file that only its config.yaml names is not.
    """
    with suppress(OSError):  # then the next stage asks for the flag
        marker = _trust_marker(name)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def is_trusted(name: str) -> bool:
    """Whether `trust_code` has been told of it."""
    return _trust_marker(name).exists()


def _trust_marker(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "d3-rlhf/dataset_modules.v1" / hashlib.sha256(os.fsencode(full_path(name))).hexdigest()
