"""Text in, token batches out. Only the names in `__all__` are public."""

from data_utils.collators import DataCollatorReward, DataCollatorRLHF
from data_utils.mini_dataset import MiniDataset
from data_utils.prompt_dataset import create_prompt_dataset
from data_utils.raw_datasets import PromptRawDataset
from data_utils.sources.lookup import get_raw_dataset
from data_utils.sources.registry import register_dataset

__all__ = [
    "DataCollatorRLHF",
    "DataCollatorReward",
    "MiniDataset",
    "PromptRawDataset",
    "create_prompt_dataset",
    "get_raw_dataset",
    "register_dataset",
]
