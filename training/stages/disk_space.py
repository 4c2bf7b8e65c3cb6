"""What a run will write, from shapes alone, against what its disk has free."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from training.config.commands import PPOConfig
from training.config.groups import RunSettings
from training.errors import UserError
from training.folders import layout
from training.memory.estimate import ModelPlan
from training.reporting.run_folder import RunFolder

_FP32 = 4
_BYTES_PER_TOKEN = 70  # of a tokenizer's files
_LOG_BYTES = 2**18


@dataclass(frozen=True)
class DiskNeeds:
    """In bytes."""

    results: int  # the models and the records that the run ends with
    checkpoint: int

    @classmethod
    def of(cls, models: Sequence[ModelPlan], config: RunSettings, element_bytes: int) -> "DiskNeeds":
        """An actor comes first among `models`."""
        saved = [_saved_bytes(model, config, element_bytes, models[0].outline.vocabulary) for model in models]
        results = sum(saved) + _LOG_BYTES
        checkpoint = sum(_checkpoint_bytes(model, element_bytes) for model in models)
        if isinstance(config, PPOConfig):
            keeps_best = config.eval_interval != 0 and config.eval_fraction > 0
            results += saved[0] * (keeps_best + config.enable_ema)
            checkpoint += models[0].trained * _FP32 * config.enable_ema
        return cls(results, checkpoint)

    def kept(self, config: RunSettings, steps: int) -> int:
        """What is on the disk when a run of so many steps has finished."""
        return self.results + min(_asked_for(config, steps), config.save_total_limit) * self.checkpoint

    def peak(self, config: RunSettings, steps: int) -> int:
        """The oldest checkpoint goes only once a new one is whole."""
        return max(
            self.kept(config, steps), min(_asked_for(config, steps), config.save_total_limit + 1) * self.checkpoint
        )


def check_space(folder: RunFolder, needed: int, config: RunSettings, is_resumed: bool) -> None:
    """Refuse a run whose models, and the checkpoints that --save_steps asks for, will not fit."""
    # What a killed run has half written is about to go, and so is a replacement that is not resumed.
    leftovers = [folder.path / name for name in layout.SCRATCH]
    if not is_resumed:
        leftovers = [folder.home / name for name in (*layout.SCRATCH, layout.NEW_RUN)]
    free = free_bytes(folder.home) + sum(map(bytes_below, leftovers))
    if needed > free:
        what = "models and checkpoints" if config.save_steps else "models"
        beside = " beside the old run, which stays until the new one has finished" if folder.is_aside else ""
        raise UserError(
            f"The run needs about {size(needed)} of disk space for its {what}{beside}, but {folder.home} has "
            f"{size(free)} free. Make room, or choose another --output_dir."
        )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


def bytes_below(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def _asked_for(config: RunSettings, steps: int) -> int:
    return steps // config.save_steps if config.save_steps else 0


def _saved_bytes(model: ModelPlan, config: RunSettings, element_bytes: int, vocabulary: int) -> int:
    tokenizer = vocabulary * _BYTES_PER_TOKEN
    merged = model.outline.parameters * element_bytes + tokenizer
    if not model.lora_alone:
        return merged
    return model.trained * element_bytes + tokenizer + (0 if config.save_adapter_only else merged)


def _checkpoint_bytes(model: ModelPlan, element_bytes: int) -> int:
    """Adam's two moments and an fp32 copy, and the weights themselves unless that copy is all there is of them."""
    has_one_copy = model.zero_stage == 3 or (model.zero_stage == 0 and element_bytes == _FP32)
    return model.trained * (3 * _FP32 + (0 if has_one_copy else element_bytes))
