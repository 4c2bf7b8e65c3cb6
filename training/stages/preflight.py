"""Whatever would stop a later stage of `train` stops it at the start, before hours are spent on the earlier ones."""

import logging
from collections.abc import Sequence

from data_utils.phases.splits import Phase
from training.checkpoint.identity import Batches, lora_revision
from training.config.commands import StageConfigs, TrainConfig, stage_configs
from training.folders.conflicts import input_paths
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.models.lora.targets import lora_targets
from training.rewards.mixture import RewardMixture
from training.rollout.vllm.serving import connect
from training.trainer.data.phase_data import open_all_phases, open_corpus
from training.trainer.data.sources import corpus_of, target_of
from training.trainer.disk_space import DiskNeeds, check_space
from training.trainer.loop import StepPlan
from training.trainer.rl.pretraining import open_text
from training.trainer.rl.setup import LENGTH_FLAGS
from training.trainer.trainee import Trainee

logger = logging.getLogger(__name__)


def planned_stages(config: TrainConfig) -> StageConfigs:
    """The stages' settings. A --d3_target without pairs is kept from the reward stage, which would refuse it."""
    stages = stage_configs(config)
    target = target_of(config, corpus_of(config), Phase.REWARD) if config.d3_target else None
    if target is None or target.serves():
        return stages
    logger.info("--d3_target has no pairs, so it steers SFT alone.")
    return stages._replace(reward=stages.reward.changed(d3_target=None))


class Preflight:
    """Constructing one makes the checks that need no ranks: of the folders, the reward, the model and the data."""

    def __init__(self, config: TrainConfig, stages: StageConfigs) -> None:
        self._stages = stages
        corpus = open_corpus(config, Phase.SFT)
        self.folder = RunFolder(config)
        inputs = input_paths(config)
        for stage in stages:
            RunFolder(stage, inputs)
        self.lora_revision = revision = lora_revision(config, self.folder)
        sft = Trainee(stages.sft, revision=revision)
        actor = Trainee(stages.ppo, "actor_", revision)
        critic = Trainee(stages.ppo, "critic_", revision)
        self._trainees = [sft, actor, critic]
        mixture = RewardMixture(config, has_model=True)

        self._source = source = ModelSource.of(config, "model_name_or_path")
        source.check_scalar_head()
        for role in (each.role for each in self._trainees):
            if role.lora:
                lora_targets(source.outline(scalar=False), role.lora.targets, f"--{role.prefix}lora_module_name")

        chat_format = source.chat_format(config)
        data, answer_limit = open_all_phases(config, corpus, chat_format, source.context)
        for phase in Phase:
            data[phase].describe(with_sources=phase is Phase.SFT)
        prompts = data[Phase.PPO].train
        mixture.check_columns(lambda: (prompts[at]["columns"] for at in range(len(prompts))))
        self._rows = {phase: len(each.train) for phase, each in data.items()}
        open_text(stages.ppo, chat_format, answer_limit, source.position_limit)
        source.check_length(max(data[Phase.SFT].longest, data[Phase.REWARD].longest), "--max_seq_len")
        self._longest_episode = longest_episode = data[Phase.PPO].longest + answer_limit
        source.check_length(longest_episode, LENGTH_FLAGS)
        actor.engine.settle_output_limit(longest_episode)

    def check_engines(self, dtype: str, batches: Batches) -> None:
        """Refuses a DeepSpeed config that does not fit the precision or the global batches."""
        supervised_batch, ppo_batch, _ = batches.sizes.values()
        for trainee in self._trainees:
            trainee.engine.check(dtype, ppo_batch if trainee.role.prefix else supervised_batch)

    def check_server(self) -> None:
        """Refuses a --vllm_server that does not suit PPO."""
        if self._stages.ppo.vllm_server:
            connect(self._stages.ppo, self._source, self._longest_episode)

    def check_disk_space(self, ahead: Sequence[Phase], batches: Batches, itemsize: int, is_resumed: bool) -> None:
        """Refuses a disk that cannot hold the stages that have yet to begin."""
        supervised_batch, _, pool = batches.sizes.values()
        kept = needed = 0
        for phase in ahead:
            stage = self._stages[phase - 1]
            steps = StepPlan.of(self._rows[phase], pool if phase is Phase.PPO else supervised_batch, stage).steps
            prefixes = ("actor_", "critic_")[: 1 + self._stages.ppo.has_critic] if phase is Phase.PPO else ("",)
            plans = [Trainee(stage, prefix, self.lora_revision).plan(self._source) for prefix in prefixes]
            needs = DiskNeeds(plans, stage, itemsize)
            needed = max(needed, kept + needs.peak(steps))
            kept += needs.kept(steps)
        check_space(self.folder, needed, self._stages.sft, is_resumed)
