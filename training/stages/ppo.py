"""Stage 3: PPO, GRPO or RLOO."""

import itertools
import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from data_utils.phases.corpus import Corpus
from data_utils.phases.splits import Phase
from data_utils.phases.text_blocks import TextBlocks
from training.checkpoint.identity import resumed_identity, with_earlier_values
from training.config.commands import PPOConfig
from training.engine.ema import MovingAverage
from training.engine.placement import Placement
from training.engine.rendezvous import all_ranks_or_none
from training.folders.run_folder import RunFolder
from training.models.passes import tokens_per_pass
from training.trainer.data.history import History
from training.trainer.data.lengths import length_that_fits
from training.trainer.data.phase_data import PhaseData, load_phase, open_corpus, phase_request, prompts_and_answer_limit
from training.trainer.loop import StepPlan
from training.trainer.memory.plans import largest_pass
from training.trainer.rl.changed_reward import check_finished, follow_mended_reward
from training.trainer.rl.health import HealthMonitor
from training.trainer.rl.held_out import HeldOut, default_interval
from training.trainer.rl.learner import PPOLearner
from training.trainer.rl.models import PPOModels
from training.trainer.rl.pretraining import open_text
from training.trainer.stage_run import StageRun

logger = logging.getLogger(__name__)

LENGTH_FLAGS = "--max_prompt_seq_len or --max_answer_seq_len"
_DEFAULT_EVAL_ROWS = 64
_DEFAULT_EMA_DECAY = 0.992
_UPDATE = "--per_device_training_batch_size x --gradient_accumulation_steps"
_POOL = "--per_device_generation_batch_size x --generation_batches"


class _Prompts(NamedTuple):
    config: PPOConfig  # with any limits that memory has set, for --resume to keep
    data: PhaseData
    answer_limit: int


def batch_products(config: PPOConfig) -> dict[str, int]:
    """One replica's prompts in an update and in a pool, by the flags that give them."""
    return {
        _UPDATE: config.per_device_training_batch_size * config.gradient_accumulation_steps,
        _POOL: config.per_device_generation_batch_size * config.generation_batches,
    }


@all_ranks_or_none()
def run_ppo(config: PPOConfig, batch_replicas: int | None = None) -> dict[str, Any]:
    """Train, save the models to `config.output_dir`, and return the summary. `batch_replicas` is the pipeline's."""
    corpus = open_corpus(config, Phase.PPO)
    names = config.actor_model_name_or_path, config.critic_model_name_or_path, config.reward_model_name_or_path
    starts = [name for name in names if name]
    folder = RunFolder(config, inputs=starts)
    resumed = resumed_identity(config, folder)
    given = with_earlier_values(config, resumed.get("settings", {}))
    models = PPOModels(given)
    history = History(starts, given, corpus)
    given, data, answer_limit = _prompts(given, corpus, models, history, resumed)
    seen = data.seen_after(history.seen, corpus)
    del corpus, history  # a user's loader may hold all its rows
    config = replace(given, max_answer_seq_len=answer_limit)
    longest = data.longest + answer_limit
    for source, _ in models.sources:
        source.check_length(longest, LENGTH_FLAGS)
    models.actor_engine.settle_output_limit(longest)
    eval_rows = data.eval_rows(config, _DEFAULT_EVAL_ROWS)
    text = open_text(config, models.actor_format, answer_limit, models.actor.position_limit)
    contents = data.fingerprints | models.fingerprints
    contents |= {"--unsupervised_dataset_name": text.fingerprint} if text else {}

    run = StageRun(
        Phase.PPO.label, given, folder, models.sources, contents, batch_products(config), batch_replicas, seen
    )
    if run.finished:
        check_finished(run, eval_rows, models.mixture, models.actor.tokenizer, answer_limit)
        return run.finished
    pool = run.batches.sizes[_POOL]
    update = run.batches.sizes[_UPDATE]
    plan = StepPlan.of(len(data.train), pool, config)
    data.describe_use(plan.steps * pool)
    if update > pool:
        advice = "Raise --generation_batches."
        logger.warning("A pool holds %d prompts, so an update takes that many and not %d. %s", pool, update, advice)
    updates = config.ppo_epochs * sum(math.ceil(len(rows) / update) for rows in plan)
    maker, critic = models.load(config, _placement(config, run, models, data, plan, text), updates, run.stopwatch)
    decay = _DEFAULT_EMA_DECAY if config.ema_decay is None else config.ema_decay
    average = MovingAverage(maker.actor, decay) if config.enable_ema else None
    answers = pool * config.group_size
    interval = config.eval_interval
    interval = default_interval(plan.steps, answers, len(eval_rows)) if interval is None else interval
    save_actor = partial(run.save, maker.actor, models.actor, models.actor_format)
    with run.running({"actor": maker.actor, **({"critic": critic} if critic else {})}):
        held_out = HeldOut(eval_rows, maker, run, save_actor if 0 < interval < plan.steps else None)
        monitor = HealthMonitor(answers, plan.steps, config.target_kl)
        learner = PPOLearner(config, run, maker, critic, update, monitor, held_out, text, average)
        run.checkpoints.include("ppo", learner)
        if average:
            run.checkpoints.include("ema", average)
        follow_mended_reward(learner, plan, data.train)
        summary = run.run_steps(
            plan.steps,
            itertools.islice(plan, run.steps_done, None),
            lambda step, rows: learner.step(step, [data.train[row] for row in rows]),
            held_out.evaluate if eval_rows else None,
            data.counts() | {"max_answer_length": answer_limit},
            interval,
        )
        summary = held_out.summary(summary)
        save_actor("actor")
        held_out.save_answers("actor")
        if critic and models.critic:
            run.save(critic, models.critic, models.critic_format, "critic")
        if average:
            average.overwrite_model()
            save_actor("actor_ema")
        run.finish(summary)
    return summary


def _prompts(
    config: PPOConfig, corpus: Corpus, models: PPOModels, history: History, resumed: dict[str, Any]
) -> _Prompts:
    split = history.split_for(Phase.PPO.label, Phase.PPO)

    def prompts_within(limit: int) -> PhaseData:
        request = phase_request(config, Phase.PPO, split, limit)
        return load_phase(corpus, request, models.actor_format, history.seen.hashes, resumed)

    def one_group(length: int) -> dict[str, Any]:
        tokens = config.group_size * length
        held = {"has_average": config.enable_ema, "scorer": models.scorer_plan()}
        slots = config.per_device_generation_batch_size * config.group_size
        return {"pass_tokens": tokens, "cache_slots": slots, "cache_length": length, **held}

    context = min(source.context for source, _ in models.sources)
    taught = history.answer_tokens
    data, answer = prompts_and_answer_limit(config, context, taught, prompts_within)
    is_derived = not (resumed or (config.max_prompt_seq_len and config.max_answer_seq_len))
    if is_derived and (fitting := length_that_fits(config, data.longest + answer, models.plans, one_group)):
        data, answer = prompts_and_answer_limit(config, fitting, taught, prompts_within)
        config = replace(config, max_prompt_seq_len=data.train.report.max_length, max_answer_seq_len=answer)
    data.describe()
    logger.info("  a sampled answer may have %s tokens (--max_answer_seq_len)", f"{answer:,}")
    return _Prompts(config, data, answer)


def _placement(
    config: PPOConfig, run: StageRun, models: PPOModels, data: PhaseData, plan: StepPlan, text: TextBlocks | None
) -> Placement:
    """Where the weights go, given the largest pass and the decoder's cache."""
    size = config.per_device_training_batch_size
    longest = data.longest + config.answer_limit
    block = len(text[0]) if text else 0
    limit = max(
        tokens_per_pass(source.config, run.ranks.device, engine.communicates_each_pass)
        for source, engine in models.sources
    )
    row_tokens = data.train.row_tokens() + config.group_size * config.answer_limit
    text_tokens = int(min(size * block, limit + block))
    return run.placement(
        models.plans(),
        max(longest + 1, block),  # a cut-off answer is scored with a stop token after it
        "--per_device_training_batch_size",
        pass_tokens=max(text_tokens, largest_pass(row_tokens, plan, size, run.ranks.replicas, limit)),
        has_average=config.enable_ema,
        cache_slots=config.per_device_generation_batch_size * config.group_size,
        cache_length=longest,
        scorer=models.scorer_plan(),
    )
