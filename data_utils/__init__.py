"""Text in, token batches out. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from data_utils.collators import DataCollatorReward as DataCollatorReward
    from data_utils.collators import DataCollatorRLHF as DataCollatorRLHF
    from data_utils.mini_dataset import MiniDataset as MiniDataset
    from data_utils.prompt_dataset import create_prompt_dataset as create_prompt_dataset
    from data_utils.raw_datasets import PromptRawDataset as PromptRawDataset
    from data_utils.raw_datasets import get_raw_dataset as get_raw_dataset
    from data_utils.raw_datasets import register_dataset as register_dataset

_MODULES = {
    "DataCollatorRLHF": "collators",
    "DataCollatorReward": "collators",
    "MiniDataset": "mini_dataset",
    "PromptRawDataset": "raw_datasets",
    "create_prompt_dataset": "prompt_dataset",
    "get_raw_dataset": "raw_datasets",
    "register_dataset": "raw_datasets",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # On first use only, so that deduplication and its workers do not import torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"data_utils.{_MODULES[name]}"), name)
