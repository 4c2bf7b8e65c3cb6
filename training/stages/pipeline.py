"""All three stages in a row. They meet only in the saved model folders.

An old run stays whole, with all its stages, until the new one has finished aside.
"""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.common.allocator import release_freed_memory
from data_utils.phases.splits import Phase
from training.checkpoint.identity import (
    Batches,
    Identity,
    differences,
    identity_of,
    with_earlier_values,
    with_former_defaults,
)
from training.checkpoint.shared_folder import check_shared
from training.config.commands import PPOConfig, RewardConfig, TrainConfig, stage_configs
from training.config.data import is_example
from training.config.run import RunSettings
from training.engine.precision import DTYPE_NAMES, agree_on_dtype
from training.engine.ranks import Ranks
from training.engine.rendezvous import all_ranks_or_none
from training.engine.runtime import start_ranks
from training.errors import ChangedRunError
from training.evaluation.example import judge_example
from training.folders.layout import IDENTITY, is_stage_path
from training.folders.run_folder import RunFolder
from training.stages import supervised
from training.stages.ppo import run_ppo
from training.stages.preflight import Preflight, planned_stages
from training.stages.reward import run_reward
from training.stages.reward_gate import RewardGate
from training.stages.sft import run_sft
from training.trainer.rl.setup import batch_products
from training.trainer.stage_run import on_main_saving, take_place

logger = logging.getLogger(__name__)

Stages = dict[Phase, RunSettings]
_TRAINERS: dict[Phase, Callable[[Any, int], dict[str, Any]]] = {
    Phase.SFT: run_sft,
    Phase.REWARD: run_reward,
    Phase.PPO: run_ppo,
}


@all_ranks_or_none()
def run_pipeline(config: TrainConfig) -> dict[str, Any]:
    """Run SFT, the reward stage and PPO, and return their summaries under "sft", "reward" and "ppo"."""
    config = with_former_defaults(config)
    if config.resume and not config.overwrite:
        config = with_earlier_values(config, RunFolder(config).settings() or {})
    if config.resume and config.dtype == "auto":
        config = config.changed(dtype=_first_precision(config))
    configs = planned_stages(config)
    stages: Stages = dict(zip(Phase, configs, strict=True))
    preflight = Preflight(config, configs)
    folder = preflight.folder
    ranks = start_ranks(config)
    dtype = agree_on_dtype(config, ranks)

    # The stages that have not begun keep the first start's global batches too.
    earlier = (ranks.on_main(folder.identity) if config.resume else None) or {}
    products = supervised.batch_products(configs.sft) | batch_products(configs.ppo)
    batches = Batches.of(products, ranks.replicas, earlier.get("batches"))
    if not earlier:  # else the stages name what has changed
        preflight.check_engines(DTYPE_NAMES[dtype], batches)
    planned = {phase.label: identity_of(each, DTYPE_NAMES[dtype], {}, {}, batches) for phase, each in stages.items()}
    if "stages" in earlier and folder.is_aside and not config.overwrite:
        _refuse_changes(earlier["stages"], planned, stages, folder)

    start = _find_start(config, stages, folder, ranks, earlier, batches.replicas)
    if start.finished:
        return start.finished
    to_run = [phase for phase in stages if phase.label not in start.kept]
    ranks.each(preflight.check_server)
    replaced = [RunFolder(stages[phase]) for phase in to_run if folder.is_aside]
    for old_stage in replaced:
        ranks.on_main(old_stage.refuse_foreign)
    ahead = [phase for phase in to_run if not (start.is_resumed and (folder.path / phase.label / IDENTITY).exists())]
    ranks.on_main(lambda: preflight.check_disk_space(ahead, batches, dtype.itemsize, start.is_resumed))
    identity: Identity = {"batches": asdict(batches), "lora_revision": preflight.lora_revision}
    if folder.is_aside:
        logger.info("The old run stays in place until this one, in %s, has finished.", folder.path)
        identity |= {"kept": start.kept, "stages": planned}
        stages = _moved_aside(stages, folder.path, start.kept)

    with ExitStack() as stack:
        for old_stage in replaced if ranks.is_main else ():
            stack.enter_context(old_stage.locked())
        stack.enter_context(folder.running(identity, start.is_resumed))
        check_shared(folder.path, ranks)
        gate = RewardGate(folder, ranks, dtype, next(iter(batches.sizes.values())), config.allow_weak_reward_model)
        summary = _run_stages(stages, batches.replicas, ranks, gate)
        on_main_saving(folder, ranks, lambda: folder.finish(summary))
        take_place(folder, ranks)
    if replaced:
        logger.info("The new run has taken the old one's place in %s.", folder.home)
    return summary


def _first_precision(config: TrainConfig) -> str:
    """That of the run's first start, which the stages that have not begun keep too."""
    planned = (RunFolder(config).identity() or {}).get("stages", {})
    first = planned.get(Phase.SFT.label) or RunFolder(stage_configs(config).sft).identity()
    return first["settings"]["dtype"] if first else config.dtype


def _run_stages(stages: Stages, replicas: int, ranks: Ranks, gate: RewardGate) -> dict[str, Any]:
    summary: dict[str, Any] = {"stage": "train"}
    ppo = stages[Phase.PPO]
    assert isinstance(ppo, PPOConfig)
    ppo_has_begun = ppo.resume and ranks.on_main(lambda: RunFolder(ppo).identity() is not None)
    for phase, config in stages.items():
        logger.info("\nStage %d of %d", phase, len(stages))
        summary[phase.label] = _TRAINERS[phase](config, replicas)
        _free_memory()
        if isinstance(config, RewardConfig) and ppo.has_reward_model and not ppo_has_begun:
            gate.check(config, summary[phase.label])
            _free_memory()
    if is_example(ppo.data_path) and ranks.is_main:
        answer_limit = summary["ppo"]["data"].get("max_answer_length", ppo.max_answer_seq_len)
        summary["rule"] = judge_example(ppo.changed(max_answer_seq_len=answer_limit), ranks)
    return summary


def _free_memory() -> None:
    gc.collect()  # an engine is full of reference cycles, and holds a model's worth of memory
    release_freed_memory()  # or the next stage's estimate would count it


class _Start(NamedTuple):
    kept: list[str]  # the old run's first stages, which stay as they are
    is_resumed: bool
    finished: dict[str, Any] | None = None  # the summary of a run that has nothing left to do


def _find_start(
    config: TrainConfig, stages: Stages, folder: RunFolder, ranks: Ranks, earlier: Identity, replicas: int
) -> _Start:
    """Also settles whether `folder` works aside."""
    if not config.resume:
        configs = (config, *stages.values())
        folder.is_aside = ranks.on_main(lambda: any(RunFolder(each).holds_work() for each in configs))
        return _Start([], is_resumed=False)
    if folder.is_aside:
        return _Start(earlier.get("kept", []), is_resumed=True)
    finished = ranks.on_main(folder.finished_summary)
    if not (finished or config.overwrite):
        return _Start([], is_resumed=True)
    kept: list[str] = []
    for phase, stage in stages.items():
        if not ranks.on_main(RunFolder(stage).finished_summary):
            return _Start(kept, is_resumed=True)
        try:
            _TRAINERS[phase](stage.changed(overwrite=False), replicas)  # a finished stage only compares its settings
        except ChangedRunError:
            if not config.overwrite:
                raise
            folder.is_aside = True
            return _Start(kept, is_resumed=False)
        kept.append(phase.label)
    return _Start(kept, is_resumed=True, finished=finished)


def _refuse_changes(before: dict[str, Identity], now: dict[str, Identity], stages: Stages, folder: RunFolder) -> None:
    """--overwrite was given for the first settings alone, those of the stages that have not begun included."""
    for phase, config in stages.items():
        if changes := differences(before[phase.label], now[phase.label], config):
            raise ChangedRunError(
                f"The run in {folder.path} cannot be resumed: in its stage {phase.label}, {'; '.join(changes)}. "
                f"Put that back, or add --overwrite to replace the run in {folder.home} with these settings."
            )


def _moved_aside(stages: Stages, folder: Path, kept: list[str]) -> Stages:
    """The stages that are not `kept` work in `folder`, and find each other's models there."""
    moved = {each.output_dir: str(folder / phase.label) for phase, each in stages.items() if phase.label not in kept}

    def relocated(config: RunSettings) -> RunSettings:
        paths = {name: value for name, value in vars(config).items() if is_stage_path(name)}
        return config.changed(**{name: moved.get(value, value) for name, value in paths.items()})

    return {
        phase: config.changed(overwrite=False) if phase.label in kept else relocated(config)
        for phase, config in stages.items()
    }
