"""What a run will write, from shapes alone, against what its disk has free."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from training.checkpoint.store import CheckpointStore
from training.config.commands import PPOConfig
from training.config.run import RunSettings
from training.engine.ranks import Ranks
from training.errors import UserError
from training.folders import layout
from training.folders.run_folder import RunFolder
from training.trainer.memory.estimate import ModelPlan

logger = logging.getLogger(__name__)

_FP32 = 4
_BYTES_PER_TOKEN = 70  # of a tokenizer's files
_LOG_BYTES = 2**16


class DiskNeeds:
    """In bytes. `results` are the models and the records that the run ends with. An actor is first among `models`."""

    def __init__(self, models: Sequence[ModelPlan], config: RunSettings, element_bytes: int) -> None:
        self._config = config
        saved = [_saved_bytes(model, config, element_bytes, models[0].outline.vocabulary) for model in models]
        self.results = sum(saved) + _LOG_BYTES
        self.checkpoint = sum(_checkpoint_bytes(model, element_bytes) for model in models)
        if isinstance(config, PPOConfig):
            # The best actor or the last one. Any third is a link.
            keeps_another = (config.eval_interval != 0 or config.has_reward_model) and config.eval_fraction > 0
            self.results += saved[0] * (keeps_another + config.enable_ema)
            if config.vllm_server:  # it may run in a finer precision, and a tied head is written twice
                self.results += models[0].outline.parameters * _FP32
            self.checkpoint += models[0].trained * _FP32 * config.enable_ema

    def kept(self, steps: int) -> int:
        """What is on the disk when a run of so many steps has finished."""
        return self.results + self._checkpoints(steps, self._config.save_total_limit)

    def peak(self, steps: int) -> int:
        """The oldest checkpoint goes only once a new one is whole."""
        return max(self.kept(steps), self._checkpoints(steps, self._config.save_total_limit + 1))

    def _checkpoints(self, steps: int, most: int) -> int:
        interval = self._config.save_steps
        return min(steps // interval, most) * self.checkpoint if interval else 0


@dataclass(frozen=True)
class DiskBudget:
    """One stage's. All ranks call its methods together."""

    needs: DiskNeeds
    config: RunSettings
    folder: RunFolder
    store: CheckpointStore
    ranks: Ranks
    is_resumed: bool

    def check(self, steps: int) -> None:
        """Refuses a run that will not fit. The checkpoints of --save_steps count once `steps` is known."""
        self.ranks.on_main(lambda: self._check(steps))

    def _check(self, steps: int) -> None:
        needed = self.needs.peak(steps)
        if self.is_resumed:
            needed -= min(_bytes_below(self.store.root), needed - self.needs.results)
            needed -= _bytes_below(self.folder.path / layout.BEST)
        check_space(self.folder, needed, self.config, self.is_resumed)
        is_first_start = steps and not self.is_resumed
        if is_first_start and _free_bytes(self.folder.path) < self.needs.results + self.needs.checkpoint:
            logger.warning("%s Until it has, a kill loses the training.", self._no_room())

    def room_for_checkpoints(self) -> int:
        """How many may be kept that nobody asked for. They must leave room for the models."""
        free = self.ranks.on_main(lambda: _free_bytes(self.store.root))
        if free >= self.needs.checkpoint + self.needs.results:
            return self.config.save_total_limit
        if self.store.remove_temporary(spare_newest=True):
            return self.room_for_checkpoints()
        if free >= self.needs.checkpoint and self.store.count_temporary():
            return 1  # it takes the place of the last one
        raise UserError(self._no_room())

    def _no_room(self) -> str:
        return f"{self.folder.home} has no room for a checkpoint of about {_size(self.needs.checkpoint)}."


def check_space(folder: RunFolder, needed: int, config: RunSettings, is_resumed: bool) -> None:
    """Refuse a run whose models, and the checkpoints that --save_steps asks for, will not fit."""
    # What a killed run has half written is about to go, and so is a replacement that is not resumed.
    leftovers = [folder.path / name for name in layout.SCRATCH]
    if not is_resumed:
        leftovers = [folder.home / name for name in (*layout.SCRATCH, layout.NEW_RUN)]
    free = _free_bytes(folder.home) + sum(map(_bytes_below, leftovers))
    if needed > free:
        what = "models and checkpoints" if config.save_steps else "models"
        beside = " beside the old run, which stays until the new one has finished" if folder.is_aside else ""
        raise UserError(
            f"The run needs about {_size(needed)} of disk space for its {what}{beside}, but {folder.home} has "
            f"{_size(free)} free. Make room, or choose another --output_dir."
        )


def _free_bytes(folder: Path) -> float:
    usage = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
    return usage.free if usage.total else math.inf  # some network and FUSE mounts report no size


def _bytes_below(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def _saved_bytes(model: ModelPlan, config: RunSettings, element_bytes: int, vocabulary: int) -> int:
    tokenizer = vocabulary * _BYTES_PER_TOKEN
    merged = model.outline.parameters * max(element_bytes, model.stored_bytes) + tokenizer
    if not model.lora_alone:
        return merged
    return model.trained * _FP32 + tokenizer + (0 if config.save_adapter_only else merged)


def _checkpoint_bytes(model: ModelPlan, element_bytes: int) -> int:
    """Adam's two moments and an fp32 copy, and the weights themselves unless that copy is all there is of them."""
    has_one_copy = model.zero_stage == 3 or (model.zero_stage == 0 and element_bytes == _FP32)
    return model.trained * (3 * _FP32 + (0 if has_one_copy else element_bytes))
