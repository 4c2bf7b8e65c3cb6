"""Finds the source for what a user passes as `--data_path`."""

import glob
import logging
import os
import shlex
from pathlib import Path

from data_utils.common.user_code import has_run
from data_utils.errors import DataError, declare_url, did_you_mean, is_url, listed
from data_utils.readers.files import DATA_SUFFIXES, FoundFile, find_files
from data_utils.readers.streams import format_suffix
from data_utils.sources import synthetic  # noqa: F401 (importing a built-in loader registers it)
from data_utils.sources.base import Source, SourceOptions
from data_utils.sources.class_names import classes_in_file
from data_utils.sources.hub import HUB_NAME, HubSource
from data_utils.sources.loaders import LoaderSource, SourceLoader
from data_utils.sources.local import FileSource
from data_utils.sources.named import NAMED_DATASETS
from data_utils.sources.registry import (
    Definition,
    PromptRawDataset,
    is_defined,
    is_from_program,
    make_loader,
    make_undecorated_loader,
    registered_names,
    undecorated_classes,
)

logger = logging.getLogger(__name__)

Given = str | os.PathLike[str] | PromptRawDataset
LOCAL_JSON = "local/jsonfile"
LOCAL_JSON_FILES = {"train": "data/train.json", "eval": "data/eval.json"}


def find_source(given: Given, options: SourceOptions) -> Source:
    """Tries a registered name, a named data set, a path, a Hub name and a class's `dataset_name`, in that order.

    No rows are read yet.
    """
    if isinstance(given, PromptRawDataset):
        return given.as_source() if isinstance(given, SourceLoader) else LoaderSource(given)
    if not isinstance(given, str | os.PathLike):
        raise DataError(f"A source of data is a name, a path or a PromptRawDataset, not {type(given).__name__}.")
    name = os.fspath(given)
    if isinstance(given, str) and name in registered_names():
        return LoaderSource(make_loader(name, options), name)
    if is_url(name):
        declare_url(name)
        raise DataError(f"{name} is a URL, and data is read from files or the Hub. Download it, and give its path.")
    if isinstance(given, str) and (loader := _undecorated_loader(name, options)) is not None:
        return LoaderSource(loader, name)
    if name == LOCAL_JSON:
        if missing := [path for path in LOCAL_JSON_FILES.values() if not Path(path).is_file()]:
            raise DataError(f"{name} needs {missing[0]} in the working folder. --data_path also takes any file's path.")
        return FileSource(name, [FoundFile(Path(path), side) for side, path in LOCAL_JSON_FILES.items()], [], options)
    if _is_path(name):
        return FileSource(name, *find_files(name, options.outputs), options)
    path = Path(os.path.expanduser(name))
    if _is_hub_name(name):
        return HubSource(name, options, "Check the network." if name in NAMED_DATASETS else _known_names(name))
    beside = list(path.parent.glob("*")) if path.parent.is_dir() else []
    is_misspelt_suffix = path.suffix and any(each.stem == path.stem and _means_a_path(each.name) for each in beside)
    if _means_a_path(name) or "/" in name or is_misspelt_suffix:
        raise DataError(f"The data file {name} does not exist.{did_you_mean(name, map(str, beside))}")
    raise DataError(f"{name} is no file and no known data set. {_known_names(name)}")


def names_a_class(name: str) -> bool:
    """Whether `find_source` would make a loader, which may take any time."""
    is_undecorated = any(name in names for names in undecorated_classes().values())
    return name in registered_names() or (is_undecorated and not _is_file_or_hub_name(name))


def from_any_folder(name: str) -> str:
    """The name of the same source, whatever the working folder."""
    if name in registered_names() or not _is_path(name):
        return name
    path = Path(os.path.expanduser(name))
    return str(path.resolve() if path.exists() else Path(glob.escape(str(Path.cwd())), path))


def needs_program(name: str) -> bool:
    """Whether the name stands for a class that the running program has defined or imported."""
    return is_from_program(name) and (name in registered_names() or not _is_file_or_hub_name(name))


def _undecorated_loader(name: str, options: SourceOptions) -> PromptRawDataset | None:
    """The loader whose `dataset_name` this is, unless the name has another meaning."""
    places = [place for place, names in undecorated_classes().items() if name in names]
    if not places:
        return None
    classes = " and ".join(f"{place.name} in {place.origin}" for place in places)
    advice = f'Put @register_dataset("{name}") above the class that is meant.'
    if _is_file_or_hub_name(name):
        logger.warning("%s is read as a path or a Hub name, and not through %s. %s", name, classes, advice)
        return None
    if len(places) > 1:
        raise DataError(f"{name} is the dataset_name of {classes}. {advice}")
    return make_undecorated_loader(places[0], name, options)


def _is_file_or_hub_name(name: str) -> bool:
    return name == LOCAL_JSON or _is_path(name) or _is_hub_name(name)


def _is_hub_name(name: str) -> bool:
    # A mistyped path must not be looked up on the Hub, where anyone could own that name.
    return name in NAMED_DATASETS or bool(HUB_NAME.fullmatch(name) and not _means_a_path(name))


def _means_a_path(name: str) -> bool:
    path = Path(os.path.expanduser(name))
    return format_suffix(path) in DATA_SUFFIXES or (len(path.parts) > 1 and Path(path.parts[0]).exists())


def _is_path(name: str) -> bool:
    """Whether a name that is not registered stands for files on this machine."""
    return name not in NAMED_DATASETS and (os.path.lexists(os.path.expanduser(name)) or bool({*"*?["} & {*name}))


def _known_names(name: str) -> str:
    undecorated = undecorated_classes()
    own = sorted({each for names in undecorated.values() for each in names if not _is_file_or_hub_name(each)})
    known = list(dict.fromkeys([*registered_names(), *own, *NAMED_DATASETS, LOCAL_JSON]))
    return (
        f"The known names are {', '.join(known)}.{did_you_mean(name, known)} "
        f"Any other Hub data set is OWNER/NAME. {_advice_on_classes(name, undecorated)}"
    ).rstrip()


def _advice_on_classes(name: str, undecorated: dict[Definition, set[str]]) -> str:
    if any(name in names for names in undecorated.values()):
        return ""  # a Hub name, of which there has been a warning
    decorator = f'@register_dataset("{name}")'
    sentences = []
    if undecorated:
        seen = [
            f"{place.name} in {place.origin} ({listed(sorted(names)) or 'no dataset_name written out'})"
            for place, names in undecorated.items()
        ]
        sentences.append(f"These classes were seen: {', '.join(seen)}. Put {decorator} above the one that is meant.")
    if "/" not in name:  # else this is advice for a Hub set, which is prepared before anything has failed
        sentences += _hints_from_working_folder(name)
    return " ".join(sentences) or (
        f"For a class of your own, put {decorator} above a PromptRawDataset subclass, "
        "and pass its file as --dataset_module FILE.py, or import it in train.py and run that."
    )


def _hints_from_working_folder(name: str) -> list[str]:
    """The files are only read. Nobody has asked for them to be run."""
    hints = []
    for file in sorted(Path().glob("*.py")):
        for each in classes_in_file(file, name):
            if not has_run(file):
                flag = shlex.join(["--dataset_module", str(file)])
                hints.append(f"{file} has the class {each}, but is not run unasked: add {flag}.")
            elif not is_defined(Definition(str(file.resolve()), each)):
                hints.append(
                    f'Move the class {each} in {file} to the top level, above any `if __name__ == "__main__"`.'
                )
    return hints
