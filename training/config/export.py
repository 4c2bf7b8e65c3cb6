"""The settings of `export`."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from training.config.evaluation import DEFAULT_ACTOR
from training.config.fields import Settings, setting
from training.errors import UserError


@dataclass(kw_only=True)
class ExportConfig(Settings):
    """Write a model for a server, with its chat template, stop tokens and a model card."""

    model_name_or_path: str = setting(DEFAULT_ACTOR, "a model, an adapter, a run's folder or a Hub name")
    format: Literal["merged", "gguf"] = setting("merged", "a folder for Transformers and vLLM, or a file for llama.cpp")
    output: str | None = setting(None, "the folder, or the .gguf file, to write")
    overwrite: bool = setting(False, "replace an earlier export at --output")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto is the precision that it is saved in")
    allow_pickle: bool = setting(False, "load a model that has only pytorch_model.bin weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise UserError("Say where it goes: d3rlhf export MODEL --format merged|gguf --output PATH.")
        names_gguf = self.output.lower().endswith(".gguf")
        if self.format == "merged" and names_gguf:
            raise UserError(f"--output {self.output} would be a folder. Add --format gguf, or choose another name.")
        if self.format == "gguf" and not names_gguf:
            raise UserError(f"--output {self.output} must end in .gguf, which is what it will hold.")
        if self.format == "gguf" and find_spec("gguf") is None:
            raise UserError("--format gguf needs the gguf package: pip install gguf")
