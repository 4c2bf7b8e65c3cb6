"""Data sets as DeepSpeed-Chat's loaders: the class to derive from, its registration, and the loader for a name.

In a clone, a subclass that is added to this file is found by every command: by the name in its `@register_dataset`, or
by its `dataset_name`.
"""

import os

from data_utils.sources.base import SourceOptions
from data_utils.sources.loaders import LoaderSource, SourceLoader
from data_utils.sources.lookup import find_source
from data_utils.sources.registry import PromptRawDataset, register_dataset

__all__ = ["PromptRawDataset", "get_raw_dataset", "register_dataset"]


def get_raw_dataset(
    dataset_name: str | os.PathLike[str], output_path: str = "", seed: int = 0, local_rank: int = -1
) -> PromptRawDataset:
    """The loader for a registered name, a file, a folder, a glob or a Hub name."""
    options = SourceOptions(output_path, seed, local_rank)
    source = find_source(dataset_name, options)
    return source.loader if isinstance(source, LoaderSource) else SourceLoader(source, options)
