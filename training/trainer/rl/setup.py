"""A PPO run up to the loading of its models: its prompts, length limits, batches and memory."""

import logging
import math
from dataclasses import replace

from data_utils.phases.splits import Phase
from training.checkpoint.identity import lora_revision, resumed_identity, with_earlier_values, with_former_defaults
from training.config.commands import PPOConfig
from training.folders.run_folder import RunFolder
from training.rewards.arguments import Trainer
from training.rollout.vllm.rollout import connected
from training.trainer.data.history import History
from training.trainer.data.phase_data import open_corpus, prompts_and_answer_limit
from training.trainer.loop import StepPlan
from training.trainer.memory.budget import length_that_fits
from training.trainer.memory.estimate import RunPlan
from training.trainer.memory.plans import largest_pass
from training.trainer.rl.models import LoadedModels, PPOModels
from training.trainer.rl.pretraining import open_text
from training.trainer.stage_run import StageRun

logger = logging.getLogger(__name__)

LENGTH_FLAGS = "--max_prompt_seq_len or --max_answer_seq_len"
_DEFAULT_EVAL_ROWS = 64
_UPDATE = "--per_device_training_batch_size x --gradient_accumulation_steps"
_POOL = "--per_device_generation_batch_size x --generation_batches"


def batch_products(config: PPOConfig) -> dict[str, int]:
    """One replica's prompts in an update and in a pool, by the flags that give them."""
    return {
        _UPDATE: config.per_device_training_batch_size * config.gradient_accumulation_steps,
        _POOL: config.per_device_generation_batch_size * config.generation_batches,
    }


class PPOSetup:
    """Constructing one makes every check that needs no weights, then joins the other ranks."""

    def __init__(self, config: PPOConfig, batch_replicas: int | None) -> None:
        corpus = open_corpus(config, Phase.PPO)  # not kept, as a user's loader may hold all its rows
        names = config.actor_model_name_or_path, config.critic_model_name_or_path, config.reward_model_name_or_path
        starts = [name for name in names if name]
        config = with_former_defaults(config)
        folder = RunFolder(config)
        resumed = resumed_identity(config, folder)
        config = with_earlier_values(config, resumed.get("settings", {}))
        self.models = models = PPOModels(config, lora_revision(config, folder))
        config = models.config
        history = History(starts, config, corpus)
        prompts_within = history.rows_for(Phase.PPO.label, Phase.PPO, models.actor_format, resumed)

        def one_group(length: int) -> RunPlan:
            return replace(models.memory, pass_tokens=config.group_size * length, cache_length=length)

        context = min(source.context for source, _ in models.sources)
        data, answer = prompts_and_answer_limit(config, context, history.answer_tokens, prompts_within)
        is_derived = not (resumed or (config.max_prompt_seq_len and config.max_answer_seq_len))
        if is_derived and (fitting := length_that_fits(config, data.longest + answer, one_group)):
            data, answer = prompts_and_answer_limit(config, fitting, history.answer_tokens, prompts_within)
            # So that --resume keeps them on any machine.
            config = replace(config, max_prompt_seq_len=data.train.report.max_length, max_answer_seq_len=answer)
        models.mixture.check_columns(lambda: (data.train[at]["columns"] for at in range(len(data.train))))
        data.describe(command=config.command)
        logger.info("  a sampled answer may have %s tokens (--max_answer_seq_len)", f"{answer:,}")
        self.data = data
        self.config = replace(config, max_answer_seq_len=answer)
        seen = history.seen_after(data)
        self._longest = data.longest + answer
        for source, _ in models.sources:
            source.check_length(self._longest, LENGTH_FLAGS)
        models.actor_trainee.engine.settle_output_limit(self._longest)
        self.eval_rows = data.eval_rows(config, _DEFAULT_EVAL_ROWS)
        self.text = open_text(config, models.actor_format, answer, models.actor.position_limit)
        contents = data.fingerprints | models.fingerprints
        contents |= {"--unsupervised_dataset_name": self.text.fingerprint} if self.text else {}
        products = batch_products(config)
        self.run = StageRun(config.command, config, folder, models.sources, contents, products, batch_replicas, seen)
        self.update_size = self.run.batches.sizes[_UPDATE]  # in prompts, over all ranks
        self.plan = StepPlan.of(len(data.train), self.run.batches.sizes[_POOL], config)
        steps_per_epoch = math.ceil(self.plan.rows / self.plan.batch_size)
        models.mixture.trainer = Trainer(lambda: self.run.steps_done, self.plan.steps, 1 / steps_per_epoch)
        self.pool_answers = self.plan.batch_size * config.group_size

    def load(self) -> LoadedModels:
        """The models, placed for the largest pass and the decoder's cache."""
        config = self.config
        run = self.run
        pool = self.plan.batch_size
        served = None
        if config.vllm_server:
            served = connected(config, self.models.actor, self._longest, run.folder.path, run.ranks)
        if config.dynamic_sampling == "none":  # otherwise nobody knows yet how many prompts a step will take
            self.data.describe_use(self.plan.steps * pool)
        if self.update_size > pool:
            logger.warning(
                f"A pool holds {pool} prompts, so an update takes that many and not {self.update_size}. "
                "Raise --generation_batches."
            )
        size = config.per_device_training_batch_size
        block = len(self.text[0]) if self.text else 0
        text_tokens = int(min(size * block, run.tokens_per_pass + block))
        row_tokens = self.data.train.row_tokens() + config.group_size * config.answer_limit
        episode_tokens = largest_pass(
            row_tokens, self.plan, size, run.ranks.replicas, run.tokens_per_pass, run.ranks.pipeline_size
        )
        memory = replace(self.models.memory, pass_tokens=max(text_tokens, episode_tokens), cache_length=self._longest)
        longest = max(self._longest + 1, block)  # a cut-off answer is scored with a stop token after it
        placement = run.placement(memory, longest, "--per_device_training_batch_size")
        updates = config.ppo_epochs * sum(math.ceil(len(rows) / self.update_size) for rows in self.plan)
        return self.models.load(config, placement, updates, run.stopwatch, served)
