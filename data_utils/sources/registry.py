"""Users' own loaders: registered in a file of theirs, or by an installed package."""

import inspect
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from data_utils.common.user_code import raised
from data_utils.errors import DataError
from data_utils.raw_datasets import PromptRawDataset
from data_utils.sources.base import SourceOptions
from data_utils.sources.synthetic import EXAMPLE_NAME, SyntheticTickets

ENTRY_POINT_GROUP = "d3rlhf.datasets"
Loader = TypeVar("Loader", bound=type[PromptRawDataset])

_registered: dict[str, type[PromptRawDataset]] = {EXAMPLE_NAME: SyntheticTickets}


def register_dataset(name: str) -> Callable[[Loader], Loader]:
    """A class decorator. `name` then stands for that `PromptRawDataset` subclass in `--data_path`."""
    if not isinstance(name, str) or not name.strip():
        raise DataError('register_dataset needs a name, as in @register_dataset("custom").')

    def register(loader: Loader) -> Loader:
        if not (isinstance(loader, type) and issubclass(loader, PromptRawDataset)):
            raise DataError(f"The data set {name} must be a subclass of PromptRawDataset.")
        earlier = _registered.get(name, loader)
        # The same class again is a notebook's cell run twice, or a file that was both imported and named.
        if earlier.__qualname__ != loader.__qualname__ or _origin(earlier) != _origin(loader):
            raise DataError(f"The name {name} is taken by {earlier.__name__} in {_origin(earlier)}. Choose another.")
        _registered[name] = loader
        return loader

    return register


def registered_names() -> list[str]:
    return list(dict.fromkeys([*_registered, *sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)]))


def make_loader(name: str, options: SourceOptions) -> PromptRawDataset:
    """The class gets those of DeepSpeed-Chat's four arguments that it takes."""
    loader = _registered.get(name) or _from_entry_point(name)
    offered = {
        "output_path": options.output_path,
        "seed": options.seed,
        "local_rank": options.local_rank,
        "dataset_name": name,
    }
    parameters = list(inspect.signature(loader).parameters.values())
    try:
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return loader(*offered.values())  # type: ignore[arg-type]
        # By name where the name is known, else by position if there are three or four.
        # A parameter of the user's own keeps its default.
        by_position = dict(zip((each.name for each in parameters), offered.values(), strict=False))
        required = {each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD}
        arguments = {name: value for name, value in by_position.items() if name in required and len(parameters) >= 3}
        arguments |= {each.name: offered[each.name] for each in parameters if each.name in offered}
        return loader(**arguments)  # type: ignore[arg-type]
    except Exception as error:
        raise DataError(f"The data set {name} failed to start with {raised(error)}.") from None


def _from_entry_point(name: str) -> type[PromptRawDataset]:
    entry = metadata.entry_points(group=ENTRY_POINT_GROUP)[name]
    try:
        loaded = entry.load()
    except Exception as error:
        raise DataError(f"The data set {name} ({entry.value}) failed to load with {raised(error)}.") from None
    # An entry may name the class, or a module that registers it.
    return _registered.get(name) or register_dataset(name)(loaded)


def _origin(loader: type) -> str:
    file = getattr(sys.modules.get(loader.__module__), "__file__", None)
    return str(Path(file).resolve()) if file else loader.__module__
