"""The loader interface, `PromptRawDataset`, and the loaders that have a name: ours, a user's or a package's."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from data_utils.common.user_code import raised
from data_utils.errors import DataError
from data_utils.readers.files import EVAL_SPLITS
from data_utils.sources.base import SourceOptions
from data_utils.sources.class_names import declared_names

ENTRY_POINT_GROUP = "d3rlhf.datasets"
_ADDED_IN_A_CLONE = "data_utils.raw_datasets"  # where DeepSpeed-Chat's users put their classes


class Definition(NamedTuple):
    """Where a class was written. A notebook's cell run twice, or a file both imported and named, repeats one."""

    origin: str  # a file's full path, or else a module's name
    name: str


class PromptRawDataset:
    """A source of prompts with chosen and rejected answers.

    A subclass sets `raw_datasets` to a mapping with a "train" split (and perhaps a "validation" or "test" one),
    and overrides the getters whose columns differ. A getter returns None for what a row lacks.
    """

    raw_datasets: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not _is_built_in(cls):
            _defined[_definition(cls)] = cls

    def __init__(self, output_path: str = "", seed: int = 0, local_rank: int = -1, dataset_name: str = "") -> None:
        self.output_path = output_path
        self.seed = seed
        self.local_rank = local_rank
        self.dataset_name = dataset_name or getattr(self, "dataset_name", "") or type(self).__name__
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
_defined: dict[Definition, type[PromptRawDataset]] = {}  # the users' subclasses, with or without a decorator


def register_dataset(name: str) -> Callable[[Loader], Loader]:
    """A class decorator. `name` then stands for that `PromptRawDataset` subclass in `--data_path`."""
    if not isinstance(name, str) or not name.strip():
        raise DataError('register_dataset needs a name, as in @register_dataset("custom").')

    def register(loader: Loader) -> Loader:
        if not (isinstance(loader, type) and issubclass(loader, PromptRawDataset)):
            raise DataError(f"The data set {name} must be a subclass of PromptRawDataset.")
        earlier = _registered.get(name, loader)
        if _definition(earlier) != _definition(loader):
            raise DataError(f"The name {name} is taken by {earlier.__name__} in {_origin(earlier)}. Choose another.")
        _registered[name] = loader
        return loader

    return register


def registered_names() -> list[str]:
    """With those that installed packages offer, none of which is imported for this."""
    _load_added_classes()
    return list(dict.fromkeys([*_registered, *sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)]))


def undecorated_classes() -> dict[Definition, set[str]]:
    """The users' subclasses that are not registered, each with the `dataset_name`s that its source shows."""
    _load_added_classes()
    registered = set(map(_definition, _registered.values()))
    return {place: declared_names(loader) for place, loader in _defined.items() if place not in registered}


def is_defined(definition: Definition) -> bool:
    """Whether this process has run that `class` statement."""
    return definition in _defined


def is_from_program(name: str) -> bool:
    """Whether the running program has brought a class of that name, which another command would not have."""
    places = [place for place, names in undecorated_classes().items() if name in names]
    loaders = [_registered[name]] if name in _registered else [_defined[place] for place in places]
    return any(not _is_built_in(loader) and loader.__module__ != _ADDED_IN_A_CLONE for loader in loaders)


def make_loader(name: str, options: SourceOptions) -> PromptRawDataset:
    """The loader for one of `registered_names`."""
    return _construct(_registered.get(name) or _from_entry_point(name), name, options)


def make_undecorated_loader(definition: Definition, name: str, options: SourceOptions) -> PromptRawDataset:
    """The loader for one of `undecorated_classes`, if it turns out to have that name."""
    loader = _construct(_defined[definition], name, options)
    actual = getattr(loader, "dataset_name", None)
    if name not in (actual, getattr(type(loader), "dataset_name", None)):
        raise DataError(
            f"{definition.name} in {definition.origin} has set its dataset_name to {actual}, not {name}. "
            f'Put @register_dataset("{name}") above the class that is meant.'
        )
    return loader


def _construct(loader: type[PromptRawDataset], name: str, options: SourceOptions) -> PromptRawDataset:
    """The class gets those of DeepSpeed-Chat's four arguments that it takes."""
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


def _load_added_classes() -> None:
    # By name, as a plug-in is: that module imports this one, and only its classes are wanted here.
    try:
        import_module(_ADDED_IN_A_CLONE)
    except Exception as error:
        raise DataError(f"data_utils/raw_datasets.py failed with {raised(error)}.") from None


def _is_built_in(loader: type) -> bool:
    return loader.__module__.startswith(f"{__package__}.")


def _definition(loader: type) -> Definition:
    return Definition(_origin(loader), loader.__qualname__)


def _origin(loader: type) -> str:
    file = getattr(sys.modules.get(loader.__module__), "__file__", None)
    return str(Path(file).resolve()) if file else loader.__module__
