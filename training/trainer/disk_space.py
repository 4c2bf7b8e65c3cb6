"""What a run will write, from shapes alone, against what its disk has free."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from training.checkpoint.store import CheckpointStore
from training.config.commands import PPOConfig, RewardConfig
from training.config.roles import Role
from training.config.run import RunSettings
from training.engine.ds_config import engine_config
from training.engine.ranks import Ranks
from training.errors import UserError
from training.folders import layout
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.trainer.memory.estimate import ModelPlan
from training.trainer.memory.plans import model_plan

logger = logging.getLogger(__name__)

_FP32 = 4
_BYTES_PER_TOKEN = 70  # of a tokenizer's files
_LOG_BYTES = 2**16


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
        needed = self.needs.peak(self.config, steps)
        if self.is_resumed:
            needed -= min(_bytes_below(self.store.root), needed - self.needs.results)
            needed -= _bytes_below(self.folder.path / layout.BEST)
        _check_space(self.folder, needed, self.config, self.is_resumed)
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


def check_pipeline_space(
    folder: RunFolder,
    stages: Sequence[tuple[RunSettings, int]],
    source: ModelSource,
    element_bytes: int,
    is_resumed: bool,
) -> None:
    """`stages` are those that have yet to begin, each with its number of steps. All descend from `source`."""
    kept = needed = 0
    for config, steps in stages:
        needs = DiskNeeds.of(_plans(config, source), config, element_bytes)
        needed = max(needed, kept + needs.peak(config, steps))
        kept += needs.kept(config, steps)
    if stages:
        _check_space(folder, needed, stages[0][0], is_resumed)


def _plans(config: RunSettings, source: ModelSource) -> list[ModelPlan]:
    prefixes = ("actor_", "critic_")[: 1 + config.has_critic] if isinstance(config, PPOConfig) else ("",)
    plans = []
    for prefix in prefixes:
        role = Role.of(config, prefix)
        is_scalar = prefix == "critic_" or isinstance(config, RewardConfig)
        plans.append(model_plan(source.outline(is_scalar), is_scalar, role, engine_config(config, role)))
    return plans


def _check_space(folder: RunFolder, needed: int, config: RunSettings, is_resumed: bool) -> None:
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
