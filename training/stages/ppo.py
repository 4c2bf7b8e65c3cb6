"""Stage 3: PPO, GRPO or RLOO."""

import itertools
from contextlib import closing
from functools import partial
from typing import Any

from training.config.commands import PPOConfig
from training.engine.ema import MovingAverage
from training.engine.rendezvous import all_ranks_or_none
from training.trainer.rl.changed_reward import check_finished, follow_mended_reward
from training.trainer.rl.held_out import HeldOut, default_interval
from training.trainer.rl.learner import PPOLearner
from training.trainer.rl.setup import PPOSetup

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
    interval = config.eval_interval
    interval = default_interval(steps, setup.pool_answers, len(setup.eval_rows)) if interval is None else interval
    save_actor = partial(run.save, maker.actor, models.actor, models.actor_format)
    with run.running({"actor": maker.actor, **({"critic": critic} if critic else {})}):
        held_out = HeldOut(setup.eval_rows, maker, run, save_actor if 0 < interval < steps else None)
        learner = PPOLearner(setup, maker, critic, held_out, average)
        run.checkpoints.include("ppo", learner)
        if average:
            run.checkpoints.include("ema", average)
        follow_mended_reward(learner)
        upcoming = itertools.islice(setup.plan, run.steps_done, None)
        evaluate = held_out.evaluate if setup.eval_rows else None
        data = setup.data.counts() | {"max_answer_length": setup.config.answer_limit}
        with closing(maker):
            summary = held_out.summary(run.run_steps(steps, upcoming, learner.step, evaluate, data, interval))
        save_actor("actor")
        held_out.save_answers("actor")
        if critic and models.critic:
            run.save(critic, models.critic, models.critic_format, "critic")
        if average:
            save_actor("actor_ema", average.of)
        run.finish(summary)
    return summary
