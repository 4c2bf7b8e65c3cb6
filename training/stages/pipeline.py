"""All three stages in a row. They meet only in the saved model folders."""

import gc
import logging
from collections.abc import Callable
from typing import Any

from data_utils.phases import open_phase
from data_utils.splits import Phase
from training.config.commands import TrainConfig, stage_configs
from training.config.resolve import uses_example
from training.engine.ds_config import read_zero_config
from training.engine.runtime import start_ranks
from training.models.loading import ModelSource
from training.reporting.run_folder import RunFolder
from training.stages.example_verdict import judge_example
from training.stages.phase_data import PhaseData, open_corpus, phase_request
from training.stages.ppo.run import LENGTH_FLAGS, run_ppo
from training.stages.reward import run_reward
from training.stages.sft import run_sft

logger = logging.getLogger(__name__)


def run_pipeline(config: TrainConfig) -> dict[str, Any]:
    """Run SFT, the reward stage and PPO, and return their summaries under "sft", "reward" and "ppo"."""
    sft, reward, ppo = stage_configs(config)
    # Whatever would stop a later stage should stop the run now, before hours are spent on the earlier ones.
    corpus = open_corpus(config, Phase.SFT)
    folder = RunFolder(config)
    for stage_config in (sft, reward, ppo):
        RunFolder(stage_config, inputs=[config.model_name_or_path])
    for zero_stage in (config.zero_stage, ppo.actor_zero_stage, ppo.critic_zero_stage):
        read_zero_config(zero_stage, config.ds_config_dir)
    source = ModelSource(config.model_name_or_path, "--model_name_or_path")
    source.check_scalar_head()
    chat_format, data = source.chat_format(config.prompt_format), {}
    for phase in Phase:
        request = phase_request(config, phase, config.length_limit(phase))
        data[phase] = PhaseData(*open_phase(corpus, request, chat_format))
        data[phase].describe(config, with_sources=phase is Phase.SFT)
    del corpus  # a user's loader may hold all its rows
    source.check_length(max(data[Phase.SFT].longest, data[Phase.REWARD].longest), "--max_seq_len")
    source.check_length(data[Phase.PPO].longest + config.max_answer_seq_len, LENGTH_FLAGS)
    ranks = start_ranks()

    stages: list[tuple[Phase, Callable[[Any], dict[str, Any]], Any]] = [
        (Phase.SFT, run_sft, sft),
        (Phase.REWARD, run_reward, reward),
        (Phase.PPO, run_ppo, ppo),
    ]
    summary: dict[str, Any] = {"stage": "train"}
    with folder.running():
        for phase, run, stage_config in stages:
            logger.info("\nStage %d of %d", phase, len(stages))
            summary[phase.label] = run(stage_config)
            gc.collect()  # an engine is full of reference cycles, and holds a model's worth of memory
        if uses_example(config) and ranks.is_main:
            summary["rule"] = judge_example(ppo, ranks)
        folder.finish(summary)
    ranks.wait_for_all()
    return summary
