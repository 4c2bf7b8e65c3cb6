"""A test file that imports an extra or a tool of the tests' own is skipped where that is not installed."""

import pytest

OPTIONAL = {"bitsandbytes", "dask", "distributed", "faiss", "gguf", "mlflow", "sentence_transformers", "tensorboard"}
OPTIONAL |= {"wandb", "hatchling", "markdown_it", "playwright", "trl"}


class SkippingModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__
            if isinstance(missing, ModuleNotFoundError) and str(missing.name).partition(".")[0] in OPTIONAL:
                pytest.skip(f"needs {missing.name}")
            raise
