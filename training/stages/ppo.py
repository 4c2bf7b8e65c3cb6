"""Stage 3: PPO, GRPO or RLOO."""

import itertools
import logging
from contextlib import closing
from functools import partial
from typing import Any

from training.config.commands import PPOConfig
from training.engine.ema import MovingAverage
from training.engine.rendezvous import all_ranks_or_none
from training.evaluation.verdict import WEAK, audit_of, doubt
from training.trainer.rl.changed_reward import check_finished, follow_mended_reward
from training.trainer.rl.held_out import ActorSavers, HeldOut, default_interval
from training.trainer.rl.learner import PPOLearner
from training.trainer.rl.selection import PART, GuardedHeldOut
from training.trainer.rl.setup import PPOSetup

logger = logging.getLogger(__name__)

_DEFAULT_EMA_DECAY = 0.992


@all_ranks_or_none()
def run_ppo(config: PPOConfig, batch_replicas: int | None = None) -> dict[str, Any]:
    """Train, save the models to `config.output_dir`, and return the summary. `batch_replicas` is the pipeline's."""
    setup = PPOSetup(config, batch_replicas)
    run = setup.run
    if run.finished:
        check_finished(setup)
        return run.finished
    models = setup.models
    steps = setup.plan.steps
    maker, critic = setup.load()
    decay = _DEFAULT_EMA_DECAY if config.ema_decay is None else config.ema_decay
    average = MovingAverage(maker.actor, decay) if config.enable_ema else None
    actor = (maker.actor, models.actor, models.actor_format)
    actors = ActorSavers(partial(run.save, *actor), partial(run.save_start, *actor))
    with run.running({"actor": maker.actor, **({"critic": critic} if critic else {})}):
        if batch_replicas is None and not run.checkpoints.resumed:  # `train` has made its own check
            _warn_of_weak_reward(setup)
        is_guarded = _is_guarded(setup)
        interval = config.eval_interval
        if interval is None:
            interval = default_interval(steps, setup.pool_answers, len(setup.eval_rows), is_guarded)
        kind = GuardedHeldOut if is_guarded else HeldOut
        held_out = kind(setup.eval_rows, maker, run, actors, steps, keeps_best=0 < interval < steps)
        learner = PPOLearner(setup, maker, critic, held_out, average)
        run.checkpoints.include("ppo", learner)
        if isinstance(held_out, GuardedHeldOut):
            run.checkpoints.include(PART, held_out)
        if average:
            run.checkpoints.include("ema", average)
        follow_mended_reward(learner)
        upcoming = itertools.islice(setup.plan, run.steps_done, None)
        evaluate = held_out.evaluate if setup.eval_rows else None
        data = setup.data.counts() | {"max_answer_length": setup.config.answer_limit}
        with closing(maker):
            of_loop = run.run_steps(steps, upcoming, learner.step, evaluate, data, interval, held_out.should_stop)
        summary = held_out.summary(of_loop) | held_out.hand_back()
        if critic and models.critic:
            run.save(critic, models.critic, models.critic_format, "critic")
        if average:
            run.save(*actor, "actor_ema", average.of)
        run.finish(summary)
    return summary


def _warn_of_weak_reward(setup: PPOSetup) -> None:
    config = setup.config
    name = config.reward_model_name_or_path or config.critic_model_name_or_path
    audit = setup.run.ranks.on_main(lambda: audit_of(name)) if name and config.has_reward_model else {}
    if audit and (message := doubt(audit)):
        setup.run.warn(WEAK, f"{message} A rise in its score may mean nothing.")


def _is_guarded(setup: PPOSetup) -> bool:
    """Whether the actor is chosen by selection.py."""
    if not (setup.config.has_reward_model and setup.eval_rows):
        return False
    resumed = setup.run.checkpoints.resumed
    if resumed and PART not in resumed.state:
        logger.info("  this checkpoint has no answers of step 0 to check against, so actor/ will be the last step's")
        return False
    return True
