"""The loader interface, `PromptRawDataset`, and the loaders that have a name: ours, a user's or a package's."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from data_utils.common.user_code import raised
from data_utils.errors import DataError
from data_utils.readers.files import EVAL_SPLITS
from data_utils.sources.base import SourceOptions

ENTRY_POINT_GROUP = "d3rlhf.datasets"


class PromptRawDataset:
    """A source of prompts with chosen and rejected answers.

    A subclass sets `raw_datasets` to a mapping with a "train" split (and perhaps a "validation" or "test" one),
    and overrides the getters whose columns differ. A getter returns None for what a row lacks.
    """

    raw_datasets: Any = None

    def __init__(self, output_path: str = "", seed: int = 0, local_rank: int = -1, dataset_name: str = "") -> None:
        self.output_path = output_path
        self.seed = seed
        self.local_rank = local_rank
        self.dataset_name = dataset_name or type(self).__name__
        self.dataset_name_clean = re.sub(r"\W", "_", self.dataset_name)

    def get_train_data(self) -> Iterable[Any]:
        """The rows. They are read more than once, and must be the same each time."""
        if not hasattr(self.raw_datasets, "keys") or "train" not in self.raw_datasets:
            raise DataError(f'{type(self).__name__} has no rows: set raw_datasets["train"] or define get_train_data.')
        return self.raw_datasets["train"]

    def get_eval_data(self) -> Iterable[Any] | None:
        """The source's own held-out rows. With None, a share of the training prompts is held out."""
        splits = self.raw_datasets if hasattr(self.raw_datasets, "keys") else {}
        return next((splits[name] for name in EVAL_SPLITS if name in splits), None)

    def get_prompt(self, sample: Any) -> Any:
        """Text, with or without `Human:` and `Assistant:` markers, or a list of messages."""
        return sample.get("prompt")

    def get_chosen(self, sample: Any) -> str | None:
        """The only answer, or the better one."""
        return sample.get("chosen")

    def get_rejected(self, sample: Any) -> str | None:
        """The worse answer."""
        return sample.get("rejected")

    def get_prompt_and_chosen(self, sample: Any) -> str | None:
        """Training reads a subclass's own version only where `get_chosen` gives None."""
        return _joined(self.get_prompt(sample), self.get_chosen(sample))

    def get_prompt_and_rejected(self, sample: Any) -> str | None:
        """Training reads a subclass's own version only where `get_rejected` gives None."""
        return _joined(self.get_prompt(sample), self.get_rejected(sample))


def _joined(prompt: Any, answer: str | None) -> str | None:
    return prompt + answer if isinstance(prompt, str) and answer is not None else None


Loader = TypeVar("Loader", bound=type[PromptRawDataset])

_registered: dict[str, type[PromptRawDataset]] = {}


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
    """With those that installed packages offer, none of which is imported for this."""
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
