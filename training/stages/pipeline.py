"""All three stages in a row. They meet only in the saved model folders."""

import gc
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from data_utils.phases import open_phase
from data_utils.splits import Phase
from training.checkpoint.identity import Batches
from training.checkpoint.shared_folder import check_shared
from training.config.commands import TrainConfig, stage_configs
from training.config.resolve import uses_example
from training.config.roles import Role
from training.engine.ds_config import EngineConfig, engine_config
from training.engine.rendezvous import all_ranks_or_none
from training.engine.runtime import DTYPE_NAMES, choose_dtype, start_ranks
from training.models.loading import ModelSource
from training.models.lora import lora_targets
from training.reporting.run_folder import RunFolder
from training.rewards.mixture import RewardMixture
from training.stages import supervised
from training.stages.example_verdict import judge_example
from training.stages.phase_data import PhaseData, open_corpus, phase_request
from training.stages.ppo.pretraining import open_text
from training.stages.ppo.run import LENGTH_FLAGS, batch_products, text_length, train_ppo
from training.stages.reward import train_reward
from training.stages.sft import train_sft
from training.stages.stage_run import leave_report

logger = logging.getLogger(__name__)


@all_ranks_or_none()
def run_pipeline(config: TrainConfig) -> dict[str, Any]:
    """Run SFT, the reward stage and PPO, and return their summaries under "sft", "reward" and "ppo"."""
    sft, reward, ppo = stage_configs(config)
    roles = [(sft, Role.of(sft)), (ppo, Role.of(ppo, "actor_")), (ppo, Role.of(ppo, "critic_"))]
    engines = [engine_config(*each) for each in roles]
    folder = _checked_ahead(config, [sft, reward, ppo], [role for _, role in roles], engines[1])
    ranks = start_ranks(config.tensor_parallel_size)
    earlier = ranks.on_main(folder.identity) if config.resume else None
    # The stages that have not begun keep the first start's global batches too.
    products = supervised.batch_products(sft) | batch_products(ppo)
    batches = Batches.of(products, ranks.replicas, earlier and earlier.get("batches"))
    supervised_batch, update, _ = batches.sizes.values()
    for engine, global_batch in zip(engines, (supervised_batch, update, update), strict=True):
        if not earlier:  # else the stages name what has changed
            engine.check(DTYPE_NAMES[choose_dtype(config.dtype, ranks.device)], global_batch)
    stages: list[tuple[Phase, Callable[[Any, int], dict[str, Any]], Any]] = [
        (Phase.SFT, train_sft, sft),
        (Phase.REWARD, train_reward, reward),
        (Phase.PPO, train_ppo, ppo),
    ]
    finished, _ = ranks.on_main(folder.finished_run) if config.resume and not config.overwrite else (None, None)
    if finished and all(ranks.on_main(RunFolder(each).finished_run)[0] for _, _, each in stages):
        for _, train, stage_config in stages:
            train(stage_config, batches.replicas)  # it refuses settings that have changed
        return finished

    summary: dict[str, Any] = {"stage": "train"}
    with folder.running({"batches": asdict(batches)}):
        check_shared(folder.path, ranks)
        if config.overwrite and not config.resume:
            for _, _, stage_config in stages:  # or a --resume would meet the old run's later stages
                RunFolder(stage_config).retire()
        for phase, train, stage_config in stages:
            logger.info("\nStage %d of %d", phase, len(stages))
            summary[phase.label] = train(stage_config, batches.replicas)
            gc.collect()  # an engine is full of reference cycles, and holds a model's worth of memory
        if uses_example(config) and ranks.is_main and not config.save_adapter_only:
            summary["rule"] = judge_example(ppo, ranks)
        folder.finish(summary)
        if ranks.is_main:
            leave_report(folder)
    ranks.wait_for_all()
    return summary


def _checked_ahead(config: TrainConfig, stages: list[Any], roles: list[Role], actor_engine: EngineConfig) -> RunFolder:
    """Whatever would stop a later stage stops the run now, before hours are spent on the earlier ones."""
    corpus = open_corpus(config, Phase.SFT)
    folder = RunFolder(config)
    for stage_config in stages:
        RunFolder(stage_config, inputs=[config.model_name_or_path])
    RewardMixture(config, has_model=True)
    source = ModelSource(config.model_name_or_path, "--model_name_or_path")
    source.check_scalar_head()
    for role in roles:
        if role.lora:
            lora_targets(source.outline(scalar=False), role.lora.module_name, f"--{role.prefix}lora_module_name")
    chat_format, data = source.chat_format(config.prompt_format), {}
    for phase in Phase:
        request = phase_request(config, phase, config.length_limit(phase))
        data[phase] = PhaseData(*open_phase(corpus, request, chat_format))
        data[phase].describe(config, with_sources=phase is Phase.SFT)
    open_text(stages[-1], chat_format, text_length(stages[-1], source.position_limit))
    source.check_length(max(data[Phase.SFT].longest, data[Phase.REWARD].longest), "--max_seq_len")
    source.check_length(longest := data[Phase.PPO].longest + config.max_answer_seq_len, LENGTH_FLAGS)
    actor_engine.settle_output_limit(longest)
    return folder
