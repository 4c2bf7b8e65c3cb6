"""Finds the loader for what a user passes as `--data_path`."""

import os
from pathlib import Path

from data_utils.errors import DataError
from data_utils.json_lines import JsonLinesDataset
from data_utils.raw_datasets import PromptRawDataset
from data_utils.synthetic import EXAMPLE_NAME, SyntheticTickets


def get_raw_dataset(
    dataset_name: str | os.PathLike[str], output_path: str = "", seed: int = 0, local_rank: int = -1
) -> PromptRawDataset:
    """The loader for a JSON Lines file, or for "example", the built-in synthetic set."""
    name = os.fspath(dataset_name)
    if name == EXAMPLE_NAME:
        return SyntheticTickets(output_path, seed, local_rank, name)
    path = Path(os.path.expanduser(name))
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise DataError(
            f"The data file {name} {problem}. Give --data_path a JSON Lines file of prompt/chosen/rejected, "
            f'or "{EXAMPLE_NAME}" for the built-in set.'
        )
    return JsonLinesDataset(output_path, seed, local_rank, name)
