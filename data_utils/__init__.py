"""Text in, token batches out. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from data_utils.collators import DataCollatorReward, DataCollatorRLHF
    from data_utils.mini_dataset import MiniDataset
    from data_utils.prompt_dataset import create_prompt_dataset
    from data_utils.raw_datasets import PromptRawDataset, get_raw_dataset, register_dataset

__all__ = [
    "DataCollatorRLHF",
    "DataCollatorReward",
    "MiniDataset",
    "PromptRawDataset",
    "create_prompt_dataset",
    "get_raw_dataset",
    "register_dataset",
]

_MODULES = {
    "DataCollatorRLHF": "collators",
    "DataCollatorReward": "collators",
    "MiniDataset": "mini_dataset",
    "PromptRawDataset": "raw_datasets",
    "create_prompt_dataset": "prompt_dataset",
    "get_raw_dataset": "raw_datasets",
    "register_dataset": "raw_datasets",
}


def __getattr__(name: str) -> Any:
    # On first use only, so that deduplication and its workers do not import torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"data_utils.{_MODULES[name]}"), name)
