"""All three stages, with the flags of `d3rlhf train`: python train.py --data_path custom --data_split 6,2,2

`deepspeed train.py` runs them on every accelerator.
"""

import sys

try:
    from training.cli import launch
except ImportError as error:
    sys.exit(f"error: {sys.executable} cannot import d3-rlhf ({error}). Activate its environment.")

# Define or import your PromptRawDataset subclasses here. --data_path takes a class's @register_dataset("custom")
# name, or its dataset_name. Later commands import this file to find them again, so keep the `if` below.

if __name__ == "__main__":
    sys.exit(launch("train", __file__))
