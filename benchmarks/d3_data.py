"""The data and the model that the D3 benchmarks share."""

import argparse
from typing import Any

SMALL_MODEL = "EleutherAI/pythia-14m"
BATCH = {"per_device_train_batch_size": 4, "max_seq_len": 128, "dtype": "fp32"}
_SOURCES = {
    "dolly": "Databricks dolly-15k",
    "gsm8k": "the train file of GSM8K",
    "mbpp": "MBPP",
    "pairs": "the helpful pairs of hh-rlhf",
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    for name, description in _SOURCES.items():
        parser.add_argument(f"--{name}", required=True, help=description)


def blend(arguments: argparse.Namespace) -> dict[str, Any]:
    """SFT on the four sources in equal parts."""
    return BATCH | {
        "data_path": [getattr(arguments, name) for name in _SOURCES],
        "data_weights": [1] * len(_SOURCES),
        "data_columns": ["prompt=text", "chosen=code"],
        "data_split": "1,0,0",
    }
