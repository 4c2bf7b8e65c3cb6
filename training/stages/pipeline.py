"""All three stages in a row. They meet only in the saved model folders."""

import copy
import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from data_utils.phases.splits import Phase
from training.checkpoint.identity import Batches, differences, identity_of, with_earlier_values
from training.checkpoint.shared_folder import check_shared
from training.config.commands import PPOConfig, TrainConfig, stage_configs
from training.config.data import is_example
from training.config.roles import Role
from training.config.run import RunSettings
from training.engine.ds_config import EngineConfig, engine_config
from training.engine.ranks import Ranks
from training.engine.rendezvous import all_ranks_or_none
from training.engine.runtime import DTYPE_NAMES, choose_dtype, start_ranks
from training.errors import ChangedRunError
from training.evaluation.example import judge_example
from training.folders.conflicts import input_paths
from training.folders.layout import IDENTITY, PATHS_OF_STAGES
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.models.lora import lora_targets
from training.rewards.mixture import RewardMixture
from training.stages import supervised
from training.stages.ppo import LENGTH_FLAGS, batch_products, text_length, train_ppo
from training.stages.reward import train_reward
from training.stages.sft import train_sft
from training.trainer.data.phase_data import open_all_phases, open_corpus
from training.trainer.disk_space import check_pipeline_space
from training.trainer.loop import StepPlan
from training.trainer.rl.pretraining import open_text
from training.trainer.stage_run import leave_report, on_main_saving

logger = logging.getLogger(__name__)

_TRAINERS: dict[Phase, Callable[[Any, int], dict[str, Any]]] = {
    Phase.SFT: train_sft,
    Phase.REWARD: train_reward,
    Phase.PPO: train_ppo,
}


@all_ranks_or_none()
def run_pipeline(config: TrainConfig) -> dict[str, Any]:
    """Run SFT, the reward stage and PPO, and return their summaries under "sft", "reward" and "ppo"."""
    if config.resume and not config.overwrite:
        config = with_earlier_values(config, RunFolder(config).settings() or {})
    sft, reward, ppo = stage_configs(config)
    roles = [(sft, Role.of(sft)), (ppo, Role.of(ppo, "actor_")), (ppo, Role.of(ppo, "critic_"))]
    engines = [engine_config(*each) for each in roles]
    folder, source, rows = _checked_ahead(config, [sft, reward, ppo], [role for _, role in roles], engines[1])
    ranks = start_ranks(config.tensor_parallel_size)
    earlier = ranks.on_main(folder.identity) if config.resume else None
    # The stages that have not begun keep the first start's global batches too.
    products = supervised.batch_products(sft) | batch_products(ppo)
    batches = Batches.of(products, ranks.replicas, earlier and earlier.get("batches"))
    supervised_batch, update, pool = batches.sizes.values()
    dtype = DTYPE_NAMES[choose_dtype(config.dtype, ranks.device)]
    for engine, global_batch in zip(engines, (supervised_batch, update, update), strict=True):
        if not earlier:  # else the stages name what has changed
            engine.check(dtype, global_batch)
    stages: dict[Phase, RunSettings] = {Phase.SFT: sft, Phase.REWARD: reward, Phase.PPO: ppo}
    plans = {phase.label: identity_of(each, dtype, {}, {}, batches) for phase, each in stages.items()}
    if earlier and "stages" in earlier and folder.is_aside and not config.overwrite:
        _refuse_changes(earlier["stages"], plans, stages, folder)

    # An old run stays whole, with all its stages, until the new one has finished aside.
    is_resumed = config.resume
    kept: list[str] = (earlier or {}).get("kept", []) if folder.is_aside else []
    if not config.resume:
        folder.is_aside = ranks.on_main(
            lambda: any(RunFolder(each).holds_work() for each in (config, sft, reward, ppo))
        )
    elif not folder.is_aside:
        finished, _ = ranks.on_main(folder.finished_run)
        if finished or config.overwrite:
            kept, folder.is_aside = _unchanged_stages(stages, batches.replicas, ranks)
            is_resumed = not folder.is_aside
            if finished and len(kept) == len(stages):
                return finished
    homes = [RunFolder(each) for phase, each in stages.items() if folder.is_aside and phase.label not in kept]
    for home in homes:
        ranks.on_main(home.refuse_foreign)

    def check_space() -> None:
        ahead = [
            (each, StepPlan.of(rows[phase], pool if phase is Phase.PPO else supervised_batch, each).steps)
            for phase, each in stages.items()
            if phase.label not in kept and not (is_resumed and (folder.path / phase.label / IDENTITY).exists())
        ]
        check_pipeline_space(folder, ahead, source, choose_dtype(config.dtype, ranks.device).itemsize, is_resumed)

    ranks.on_main(check_space)
    if folder.is_aside:
        logger.info("The old run stays in place until this one, in %s, has finished.", folder.path)
        stages = _aside(stages, folder.path, kept)

    summary: dict[str, Any] = {"stage": "train"}
    identity = {"batches": asdict(batches), **({"kept": kept, "stages": plans} if folder.is_aside else {})}
    with ExitStack() as stack:
        for home in homes if ranks.is_main else ():
            stack.enter_context(home.locked())
        stack.enter_context(folder.running(identity, is_resumed))
        check_shared(folder.path, ranks)
        for phase, stage_config in stages.items():
            logger.info("\nStage %d of %d", phase, len(stages))
            summary[phase.label] = _TRAINERS[phase](stage_config, batches.replicas)
            gc.collect()  # an engine is full of reference cycles, and holds a model's worth of memory
        if is_example(config.data_path) and ranks.is_main and not config.save_adapter_only:
            limit = summary[Phase.PPO.label]["data"].get("max_answer_length", config.max_answer_seq_len)
            summary["rule"] = judge_example(
                cast(PPOConfig, _changed(stages[Phase.PPO], max_answer_seq_len=limit)), ranks
            )
        on_main_saving(folder, ranks, lambda: folder.finish(summary))
        ranks.on_main(folder.take_place)
        if homes:
            logger.info("The new run has taken the old one's place in %s.", folder.home)
        ranks.on_main(lambda: leave_report(folder))
    return summary


def _refuse_changes(
    before: dict[str, Any], now: dict[str, Any], stages: dict[Phase, RunSettings], folder: RunFolder
) -> None:
    """--overwrite was given for the first settings alone, those of the stages that have not begun included."""
    for phase, config in stages.items():
        if changes := differences(before[phase.label], now[phase.label], config):
            raise ChangedRunError(
                f"The run in {folder.path} cannot be resumed: in its stage {phase.label}, {'; '.join(changes)}. "
                f"Put that back, or add --overwrite to replace the run in {folder.home} with these settings."
            )


def _unchanged_stages(stages: dict[Phase, RunSettings], replicas: int, ranks: Ranks) -> tuple[list[str], bool]:
    """The first stages, as far as they have finished with these settings, and whether the next had others."""
    kept: list[str] = []
    for phase, config in stages.items():
        if not ranks.on_main(RunFolder(config).finished_run)[0]:
            break
        try:
            _TRAINERS[phase](_changed(config, overwrite=False), replicas)  # it only compares
        except ChangedRunError:
            if not config.overwrite:
                raise
            return kept, True
        kept.append(phase.label)
    return kept, False


def _aside(stages: dict[Phase, RunSettings], folder: Path, kept: list[str]) -> dict[Phase, RunSettings]:
    """The stages that are not `kept` work in `folder`, and find each other's models there."""
    moved = {each.output_dir: str(folder / phase.label) for phase, each in stages.items() if phase.label not in kept}

    def relocated(config: RunSettings) -> RunSettings:
        paths = {name: value for name, value in vars(config).items() if name.endswith(PATHS_OF_STAGES)}
        return _changed(config, **{name: moved.get(value, value) for name, value in paths.items()})

    return {
        phase: _changed(config, overwrite=False) if phase.label in kept else relocated(config)
        for phase, config in stages.items()
    }


def _changed(config: RunSettings, **values: object) -> RunSettings:
    changed = copy.copy(config)
    vars(changed).update(values)
    return changed


def _checked_ahead(
    config: TrainConfig, stages: list[Any], roles: list[Role], actor_engine: EngineConfig
) -> tuple[RunFolder, ModelSource, dict[Phase, int]]:
    """Whatever would stop a later stage stops the run now, before hours are spent on the earlier ones.

    Returns the folder, the starting model and each phase's number of training rows.
    """
    corpus = open_corpus(config, Phase.SFT)
    folder = RunFolder(config)
    inputs = input_paths(config)
    for stage_config in stages:
        RunFolder(stage_config, inputs)
    RewardMixture(config, has_model=True)
    source = ModelSource(config.model_name_or_path, "--model_name_or_path")
    source.check_scalar_head()
    for role in roles:
        if role.lora:
            lora_targets(source.outline(scalar=False), role.lora.module_name, f"--{role.prefix}lora_module_name")
    chat_format = source.chat_format(config.prompt_format)
    data, answer_limit = open_all_phases(config, corpus, chat_format, source.context)
    for phase in Phase:
        data[phase].describe(with_sources=phase is Phase.SFT)
    open_text(stages[-1], chat_format, text_length(stages[-1], answer_limit, source.position_limit))
    source.check_length(max(data[Phase.SFT].longest, data[Phase.REWARD].longest), "--max_seq_len")
    source.check_length(longest := data[Phase.PPO].longest + answer_limit, LENGTH_FLAGS)
    actor_engine.settle_output_limit(longest)
    return folder, source, {phase: len(each.train) for phase, each in data.items()}
