"""Whatever would stop a later stage of `train` stops it at the start, before hours are spent on the earlier ones."""

from collections.abc import Collection

from data_utils.phases.splits import Phase
from training.checkpoint.identity import Batches
from training.config.commands import StageConfigs, TrainConfig
from training.config.roles import Role
from training.engine.ds_config import engine_config
from training.folders.conflicts import input_paths
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.models.lora import lora_targets
from training.rewards.mixture import RewardMixture
from training.stages.ppo import LENGTH_FLAGS
from training.trainer.data.phase_data import open_all_phases, open_corpus
from training.trainer.disk_space import check_pipeline_space
from training.trainer.loop import StepPlan
from training.trainer.rl.pretraining import open_text


class Preflight:
    """Constructing one makes the checks that need no ranks: of the folders, the reward, the model and the data."""

    def __init__(self, config: TrainConfig, stages: StageConfigs) -> None:
        self._stages = stages
        roles = [Role.of(stages.sft), Role.of(stages.ppo, "actor_"), Role.of(stages.ppo, "critic_")]
        self._supervised_engine = engine_config(stages.sft, roles[0])
        self._actor_engine = engine_config(stages.ppo, roles[1])
        self._critic_engine = engine_config(stages.ppo, roles[2])
        corpus = open_corpus(config, Phase.SFT)
        self.folder = RunFolder(config)
        inputs = input_paths(config)
        for stage in stages:
            RunFolder(stage, inputs)
        RewardMixture(config, has_model=True)

        self._source = source = ModelSource(config.model_name_or_path, "--model_name_or_path")
        source.check_scalar_head()
        for role in roles:
            if role.lora:
                lora_targets(source.outline(scalar=False), role.lora.module_name, f"--{role.prefix}lora_module_name")

        chat_format = source.chat_format(config.prompt_format)
        data, answer_limit = open_all_phases(config, corpus, chat_format, source.context)
        for phase in Phase:
            data[phase].describe(with_sources=phase is Phase.SFT)
        self._rows = {phase: len(each.train) for phase, each in data.items()}
        open_text(stages.ppo, chat_format, answer_limit, source.position_limit)
        source.check_length(max(data[Phase.SFT].longest, data[Phase.REWARD].longest), "--max_seq_len")
        longest_episode = data[Phase.PPO].longest + answer_limit
        source.check_length(longest_episode, LENGTH_FLAGS)
        self._actor_engine.settle_output_limit(longest_episode)

    def check_engines(self, dtype: str, batches: Batches) -> None:
        """Refuses a DeepSpeed config that does not fit the precision or the global batches."""
        supervised_batch, ppo_batch, _ = batches.sizes.values()
        self._supervised_engine.check(dtype, supervised_batch)
        self._actor_engine.check(dtype, ppo_batch)
        self._critic_engine.check(dtype, ppo_batch)

    def check_disk_space(self, ahead: Collection[Phase], batches: Batches, itemsize: int, is_resumed: bool) -> None:
        """Refuses a disk that cannot hold the stages that have yet to begin."""
        supervised_batch, _, pool = batches.sizes.values()
        steps = [
            (stage, StepPlan.of(self._rows[phase], pool if phase is Phase.PPO else supervised_batch, stage).steps)
            for phase, stage in zip(Phase, self._stages, strict=True)
            if phase in ahead
        ]
        check_pipeline_space(self.folder, steps, self._source, itemsize, is_resumed)
