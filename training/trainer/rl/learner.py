"""One step of PPO, GRPO or RLOO: fill the pool with episodes, then learn from it for some epochs."""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_utils import MiniDataset
from training.algorithms.importance import mismatch_metrics
from training.algorithms.kl import KLController
from training.engine.ema import MovingAverage
from training.engine.trained_model import TrainedModel
from training.models.wrappers import ScalarModel
from training.objectives.language import SFTObjective
from training.objectives.policy import LogProbReader, PolicyObjective, ValueObjective, set_advantages
from training.rewards.mixture import LENGTH, MISSING_EOS, MODEL, mean_of
from training.rewards.scorer import ScoredAnswer, as_tensor, read_answers, write_answers
from training.rollout.episodes import (
    Episode,
    EpisodeBatch,
    Group,
    PerToken,
    as_episodes,
    as_tensors,
    group_tokens,
    in_groups,
)
from training.rollout.experience import ExperienceMaker
from training.trainer.loop import Metrics
from training.trainer.rl.health import AnswerStats, HealthMonitor, answer_metrics
from training.trainer.rl.held_out import HeldOut
from training.trainer.rl.pool import PoolFiller, equal_share
from training.trainer.rl.pretraining import text_rows
from training.trainer.rl.setup import PPOSetup
from training.trainer.step import (
    ROUTER_METRICS,
    Objective,
    accumulate,
    accumulate_alone,
    own_passes,
    rehearse,
    step_together,
)

logger = logging.getLogger(__name__)

_POOL_FILE = "pool.safetensors"
_ANSWERS_FILE = "answers.json"
_FIRST_POOL_FILE = "first_pool.json"
_FIRST_EVALUATION_FILE = "first_evaluation.json"


@dataclass
class PPOLearner:
    setup: PPOSetup
    maker: ExperienceMaker
    critic: TrainedModel[ScalarModel] | None
    held_out: HeldOut
    average: MovingAverage | None

    def __post_init__(self) -> None:
        self.config = self.setup.config
        self.run = self.setup.run
        self.monitor = HealthMonitor(
            self.setup.pool_answers,
            self.setup.plan.steps,
            self.config.target_kl,
            self.config.mask_truncated_completions,
        )
        self._kl = KLController(self.config.kl_coef, self.config.target_kl, self.config.kl_horizon)
        # The first pool's mean score. It is taken off every score, so that their level does not matter.
        self._reward_baseline: float | None = None
        self.first_pool: list[ScoredAnswer] = []
        self.filler = PoolFiller(self.maker, self.setup.data.train)
        self._plan_ahead = enumerate(self.setup.plan, start=1)
        self._rounds: dict[str, list[list[int]]] = {}  # those of the first pool and of the latest, by their steps
        self._value_shift = 0.0
        self._text_blocks_taken = 0
        # The step in progress.
        self.episodes: list[Episode] = []
        self.answers: list[ScoredAnswer] = []  # all that it has sampled
        self._places: Sequence[int] = ()  # of the episodes among those
        self._sampled: Metrics = {}
        self._logged: Metrics = {}  # by the reward functions
        self._updates: list[Metrics] = []
        self._learning_rate = 0.0
        self._repeats_epoch = False

    def step(self, step: int, indexes: list[int]) -> Metrics:
        """Take step number `step` on the prompts at `indexes`, or the rest of it if the run has resumed inside it."""
        config = self.config
        if not self.episodes:
            self.episodes, rounds, self.answers, self._places, self._sampled = self.filler.fill(step, indexes)
            self._logged = self.maker.scorer.take_logged()
            self._rounds = {"1": self._rounds.get("1", []), str(step): rounds}
            self._learning_rate = self.maker.actor.learning_rate
            self._repeats_epoch = self.maker.passes_must_match
            if config.print_answers and step % config.print_answers_interval == 0:
                self._print_answers(step)
            if self.maker.server:
                self._sampled |= self.maker.server.figures
            if config.async_rollouts:
                self._sample_ahead(step + 1)
        groups = in_groups(self.episodes, config.group_size)
        batches = self._mini_batches(groups, step)
        # Old numbers come from the passes that the updates will make, where any others would round differently.
        parts = batches[: len(batches) // config.ppo_epochs] if self.maker.passes_must_match else [groups]
        self._set_log_probs(parts, is_on_policy=len(batches) == 1)
        baseline = self._start_baseline(parts) if self._reward_baseline is None else self._reward_baseline
        critic_means = None
        if self.critic and not len(self.episodes[0].values):
            # If the pool is one update, the pass that gives the values can give the critic's gradient too.
            learns = len(batches) == 1 and not config.critic_dropout
            if learns:
                self.run.checkpoints.reached(step - 1, 0)  # here, as a checkpoint holds no gradient
            critic_means = self._set_values(self.critic, parts, baseline, learns=learns)
        set_advantages(groups, config, baseline, self._kl.coefficient)
        for batch in batches[len(self._updates) :]:
            if critic_means is None:
                self.run.checkpoints.reached(step - 1, len(self._updates))
            self._updates.append(self._update(batch, baseline, critic_means))
        return self._finish_step(step, groups, baseline)

    def save_state(self, folder: Path) -> dict[str, Any]:
        if self.maker.server and self.config.async_rollouts:
            self.maker.server.save_state(folder)
        if self.episodes and self.run.ranks.is_main:
            tensors = as_tensors(dict(enumerate(self.episodes)))
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / _POOL_FILE)
        if self.maker.scorer.mixture.functions and self.run.ranks.is_main:
            write_answers(folder / _ANSWERS_FILE, self.answers)
            write_answers(folder / _FIRST_POOL_FILE, self.first_pool)
            write_answers(folder / _FIRST_EVALUATION_FILE, self.held_out.first_answers)
        return {
            "kl_coef": self._kl.coefficient,
            "centre": self._reward_baseline,
            "value_shift": self._value_shift,
            "text_blocks": self._text_blocks_taken,
            "pool": len(self.episodes),
            "rounds": self._rounds,
            "places": list(self._places),
            "sampled": self._sampled,
            "logged": self._logged,
            "filler": self.filler.save_state(folder) if self.config.dynamic_sampling != "none" else None,
            "updates": self._updates,
            "learning_rate": self._learning_rate,
            "repeats_epoch": self._repeats_epoch,
            "watch": self.monitor.state(),
        }

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self._kl.coefficient = state["kl_coef"]
        self._reward_baseline = state["centre"]
        self._shift_values(state["value_shift"])
        self._text_blocks_taken = state["text_blocks"]
        self.episodes = as_episodes(load_file(folder / _POOL_FILE), state["pool"]) if state["pool"] else []
        self.answers = read_answers(folder / _ANSWERS_FILE) or self.maker.scored_answers(self.episodes)
        self._places = state.get("places", range(state["pool"]))
        self._rounds = state.get("rounds", {})
        self._sampled = state.get("sampled", {})
        self._logged = state.get("logged", {})
        if state.get("filler"):
            self.filler.load_state(folder, state["filler"])
        if self.maker.server and self.config.async_rollouts:
            self.maker.server.load_state(folder)
        self._updates = state["updates"]
        self._learning_rate = state["learning_rate"]
        self._repeats_epoch = state.get("repeats_epoch", False)  # release 0.1.0 shuffled every epoch
        self.monitor.restore(state["watch"])
        self.first_pool = read_answers(folder / _FIRST_POOL_FILE)
        self.held_out.first_answers = read_answers(folder / _FIRST_EVALUATION_FILE)

    def rescored(self, answers: Sequence[ScoredAnswer], step: int) -> list[ScoredAnswer]:
        """Those of the first step or of the one under way. By rounds, as a function may compare what it is given."""
        if not answers:
            return []
        found: list[ScoredAnswer] = []
        for rows in self._rounds.get(str(step)) or [self._planned(step)]:
            own = answers[len(found) : len(found) + len(rows) * self.config.group_size]
            found += self.maker.scorer.rescore(own, [self.setup.data.train[row] for row in rows], step - 1)
        return found

    def take_scores(self, first_pool: list[ScoredAnswer], answers: list[ScoredAnswer]) -> None:
        """Adopt those that a mended reward gives the first pool and the one under way."""
        self.first_pool = first_pool
        self._reward_baseline = (mean_of(answer.score for answer in first_pool) or 0.0) if first_pool else None
        self.answers = answers
        for episode, place in zip(self.episodes, self._places, strict=True):
            episode.score = as_tensor([answers[place].score])[0]
            episode.parts = as_tensor(answers[place].parts)
        self.monitor.forget_rewards()
        self.filler.forget_rewards()
        kept = {name: value for name, value in self._sampled.items() if "reward" not in name and name != "unscored"}
        self._sampled = kept | (self.maker.scorer.means(answers) if answers else {})

    def _sample_ahead(self, step: int) -> None:
        """The first round of `step`, which is empty after the last."""
        planned = next((rows for number, rows in self._plan_ahead if number == step), [])
        rows = self.filler.first_round(planned) if planned else []
        self.maker.sample_ahead([self.setup.data.train[row] for row in rows], step)

    def _planned(self, step: int) -> list[int]:
        return next(itertools.islice(self.setup.plan, step - 1, None))

    def _start_baseline(self, parts: Sequence[Sequence[Group]]) -> float:
        """Take it from the first pool, and move the critic to the same level before it learns."""
        self.first_pool = self.answers
        self._reward_baseline = baseline = mean_of(answer.score for answer in self.first_pool) or 0.0
        if self.critic:
            self._set_values(self.critic, parts, baseline, learns=False)
            # A reward model, which the critic may start as, is read on the last token.
            is_reward = self.maker.scorer.mixture.weights == {MODEL: 1} and not self.config.reward_model_name_or_path
            last_values = (float(episode.values[episode.action_mask][-1]) for episode in self.episodes)
            self._shift_values(baseline if is_reward else fmean(last_values))
        return baseline

    def _shift_values(self, shift: float) -> None:
        self._value_shift = shift
        if self.critic:
            self.critic.model.offset.add_(shift)
        for episode in self.episodes:
            episode.values = episode.values - shift

    def _set_log_probs(self, parts: Sequence[Sequence[Group]], is_on_policy: bool) -> None:
        """Where they are lacking: the reference's, and the actor's unless its one training pass gives them in time."""
        config = self.config
        actor = self.maker.actor
        readings: dict[PerToken, Callable[[], AbstractContextManager[Any]]] = {}
        if self.maker.reference:
            readings["reference_log_probs"] = self.maker.reference
        if not is_on_policy or config.has_kl_in_rewards or config.actor_dropout:
            readings["log_probs"] = actor.weights.reading
        for name, reading in readings.items():
            if not self._is_known(name):
                self._read(name, actor, reading(), LogProbReader(name, config.temperature), parts)

    def _is_known(self, name: PerToken) -> bool:
        return all(len(getattr(episode, name)) for episode in self.episodes)

    def _set_values(
        self, critic: TrainedModel[ScalarModel], parts: Sequence[Sequence[Group]], baseline: float, learns: bool
    ) -> Metrics | None:
        """Give every rank's episodes their values. With `learns`, also keep the gradient and return the means."""
        objective = ValueObjective(self.config, baseline, self._kl.coefficient)
        if not learns:
            self._read("values", critic, critic.weights.reading(), objective, parts)
            return None
        (rows,) = parts
        size = self.config.per_device_training_batch_size
        means = accumulate(critic, objective, rows, size)
        self._share("values", own_passes(critic, objective, rows, size))
        return means

    def _read(
        self,
        name: PerToken,
        trained: TrainedModel[Any],
        reading: AbstractContextManager[Any],
        objective: Objective[Group],
        parts: Sequence[Sequence[Group]],
    ) -> None:
        """Have `objective` set a field of every episode, in the passes in which `trained` would learn from `parts`."""
        size = self.config.per_device_training_batch_size
        passes = [batch for rows in parts for batch in own_passes(trained, objective, rows, size)]
        with self.run.stopwatch.timing("scoring"), reading as model:
            for batch in passes:
                rehearse(trained, model, objective, batch)
        self._share(name, passes)

    def _share(self, name: PerToken, passes: Sequence[Sequence[Group]]) -> None:
        """Each episode takes that field from the rank that had it in one of its `passes`."""
        own = {id(episode) for batch in passes for group in batch for episode in group}
        found = {str(at): getattr(episode, name) for at, episode in enumerate(self.episodes) if id(episode) in own}
        merged = self.run.ranks.merge(found)
        for at, tensor in merged.items():
            setattr(self.episodes[int(at)], name, tensor)

    def _mini_batches(self, groups: Sequence[Group], step: int) -> list[list[Group]]:
        """The rows of each update, through all the epochs. Where passes must match, the first epoch's come again."""
        pool = MiniDataset(1, self.setup.update_size)  # the rollout gives all its generation batches at once
        epochs = [0] * self.config.ppo_epochs if self._repeats_epoch else range(self.config.ppo_epochs)
        seeds = [(self.config.seed, step, epoch) for epoch in epochs]
        return [batch for seed in seeds for batch in pool.reshuffle([groups], seed)]

    def _update(self, rows: Sequence[Group], baseline: float, critic_means: Metrics | None) -> Metrics:
        """One optimizer step of the actor and the critic. With `critic_means`, the critic has its gradient already."""
        config = self.config
        actor = self.maker.actor
        size = config.per_device_training_batch_size
        means = self._accumulate_policy(rows)
        if self.setup.text:
            text = text_rows(self.setup.text, config.seed, self._text_blocks_taken, len(rows))
            self._text_blocks_taken += len(rows)
            means["unsupervised_loss"] = accumulate_alone(actor, SFTObjective(), text, size, config.unsup_coef)["loss"]
        loss = means["loss"] + means.get("unsupervised_loss", 0)
        if self.critic:
            if critic_means is None:
                objective = ValueObjective(config, baseline, self._kl.coefficient)
                critic_means = accumulate(self.critic, objective, rows, size)
            means["value_loss"] = critic_means["loss"]
            means |= {f"critic_{name}": critic_means[name] for name in ROUTER_METRICS if name in critic_means}
            applied = step_together(actor, loss, self.critic, means["value_loss"])
        else:
            applied = actor.step(loss)
        if applied and self.average:
            self.average.update()
        return means | {"skipped": int(not applied)}

    def _accumulate_policy(self, rows: Sequence[Group]) -> Metrics:
        """Groups without a gradient take no pass where nothing else needs it, and stay in the divisor."""
        actor = self.maker.actor
        size = self.config.per_device_training_batch_size
        policy = PolicyObjective(self.config, self._kl.coefficient, actor.ranks.device)
        lacks_log_probs = not self._is_known("log_probs")
        repeats_passes = self.maker.passes_must_match and not lacks_log_probs
        if self.maker.reference or actor.routers or repeats_passes:
            means = accumulate(actor, policy, rows, size)
        else:
            whole = policy.divisor(rows)
            rows = policy.with_gradient(rows)
            share = policy.divisor(rows) / whole
            means = accumulate_alone(actor, policy, rows, size, share)
            means["loss"] *= share
        if lacks_log_probs:
            self._share("log_probs", own_passes(actor, policy, rows, size))
        return policy.per_action(means, rows)

    def _finish_step(self, step: int, groups: Sequence[Group], baseline: float) -> Metrics:
        """Adapt the KL weight, give any warnings, empty the pool and return the step's metrics."""
        stats = [AnswerStats.of(episode, self.maker.has_stopped(episode)) for episode in self.episodes]
        metrics = {
            **self._logged,
            **{name: fmean(update[name] for update in self._updates) for name in self._updates[0]},
            **self.maker.scorer.means(self.maker.scored_answers(self.episodes)),
            **answer_metrics(stats),
            **({} if self.critic else equal_share(groups)),
            **self._sampled,
            **_mismatch(EpisodeBatch([group for group in groups if len(group[0].log_probs)])),
            "reward_spread": self._spread([episode.score for episode in self.episodes]),
            "kl_coef": self._kl.coefficient,
            "learning_rate": self._learning_rate,
            "answers": len(self.episodes),
            "updates": len(self._updates),
            "skipped": sum(update["skipped"] for update in self._updates),
            "tokens": sum(map(group_tokens, groups)),
        }
        self._kl.update(metrics.get("kl", 0.0), len(self.episodes))
        # A lone answer can be compared only with those of earlier steps.
        constant = self._is_reward_constant() if len(self.episodes) > 1 else metrics.get("reward") == baseline
        limit = self.config.cliprange_reward or float("inf")
        for at, episode in enumerate(self.episodes):
            clipped = abs(float(episode.score) - baseline) > limit
            stats[at] = stats[at]._replace(clipped=clipped, entropy=metrics["entropy"], constant=constant)
        for kind, message in self.monitor.see(stats).items():
            self.run.warn(kind, message, step)
        self.episodes = []
        self.answers = []
        self._places = ()
        self._updates = []
        return metrics

    def _is_reward_constant(self) -> bool:
        """The penalties aside, which would hide that all else is dead."""
        names = self.maker.scorer.mixture.weights
        parts = [at for at, name in enumerate(names) if name not in (LENGTH, MISSING_EOS)]
        return not any(self._spread([episode.parts[at] for episode in self.episodes]) for at in parts)

    def _spread(self, rewards: list[Tensor]) -> float:
        """The standard deviation among the answers that are compared with each other."""
        size = len(rewards) if self.critic else self.config.group_size
        groups = (group[~group.isnan()] for group in torch.stack(rewards).double().split(size))
        return fmean(float(group.std(correction=0)) if len(group) else 0.0 for group in groups)

    def _print_answers(self, step: int) -> None:
        decode = self.maker.scorer.chat_format.tokenizer.decode
        for each in self.episodes:
            # As literals, so that no control character in the text reaches the terminal.
            logger.info("  step %d, score %.3f: %r -> %r", step, each.score, decode(each.prompt), decode(each.answer))


def _mismatch(pool: EpisodeBatch) -> Metrics:
    if not pool.has("sampling_log_probs"):
        return {}
    return mismatch_metrics(pool.padded("log_probs")[pool.mask], pool.padded("sampling_log_probs")[pool.mask])
