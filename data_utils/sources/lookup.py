"""Finds the source for what a user passes as `--data_path`."""

import glob
import os
from pathlib import Path

from data_utils.errors import DataError, declare_url, did_you_mean, is_url
from data_utils.readers.files import DATA_SUFFIXES, FoundFile, find_files
from data_utils.readers.streams import format_suffix
from data_utils.sources import synthetic  # noqa: F401 (importing a built-in loader registers it)
from data_utils.sources.base import Source, SourceOptions
from data_utils.sources.hub import HUB_NAME, HubSource
from data_utils.sources.loaders import LoaderSource, SourceLoader
from data_utils.sources.local import FileSource
from data_utils.sources.named import NAMED_DATASETS
from data_utils.sources.registry import PromptRawDataset, make_loader, registered_names

Given = str | os.PathLike[str] | PromptRawDataset
LOCAL_JSON = "local/jsonfile"
LOCAL_JSON_FILES = {"train": "data/train.json", "eval": "data/eval.json"}


def find_source(given: Given, options: SourceOptions) -> Source:
    """Tries a registered name, a named data set, a path and a Hub name, in that order. No rows are read yet."""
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
    if name == LOCAL_JSON:
        if missing := [path for path in LOCAL_JSON_FILES.values() if not Path(path).is_file()]:
            raise DataError(f"{name} needs {missing[0]} in the working folder. --data_path also takes any file's path.")
        return FileSource(name, [FoundFile(Path(path), side) for side, path in LOCAL_JSON_FILES.items()], [], options)
    if _is_path(name):
        return FileSource(name, *find_files(name, options.outputs), options)
    path = Path(os.path.expanduser(name))
    # A mistyped path must not be looked up on the Hub, where anyone could own that name.
    meant_a_path = format_suffix(path) in DATA_SUFFIXES or (len(path.parts) > 1 and Path(path.parts[0]).exists())
    if name in NAMED_DATASETS or (HUB_NAME.fullmatch(name) and not meant_a_path):
        return HubSource(name, options, "Check the network." if name in NAMED_DATASETS else _known_names(name))
    if meant_a_path or "/" in name:
        beside = [str(each) for each in path.parent.glob("*")] if path.parent.is_dir() else []
        raise DataError(f"The data file {name} does not exist.{did_you_mean(name, beside)}")
    raise DataError(f"{name} is no file and no known data set. {_known_names(name)}")


def from_any_folder(name: str) -> str:
    """The name of the same source, whatever the working folder."""
    if name in registered_names() or not _is_path(name):
        return name
    path = Path(os.path.expanduser(name))
    return str(path.resolve() if path.exists() else Path(glob.escape(str(Path.cwd())), path))


def _is_path(name: str) -> bool:
    """Whether a name that is not registered stands for files on this machine."""
    return name not in NAMED_DATASETS and (os.path.lexists(os.path.expanduser(name)) or bool({*"*?["} & {*name}))


def _known_names(name: str) -> str:
    known = [*registered_names(), *NAMED_DATASETS, LOCAL_JSON]
    return (
        f"The known names are {', '.join(known)}.{did_you_mean(name, known)} "
        "A class of your own needs --dataset_module FILE.py, and any other Hub data set is OWNER/NAME."
    )
