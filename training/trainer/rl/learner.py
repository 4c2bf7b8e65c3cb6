"""One PPO step: fill the pool, then learn from it for some epochs."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_utils import MiniDataset
from data_utils.phases.text_blocks import TextBlocks
from training.algorithms.kl import KLController
from training.config.commands import PPOConfig
from training.engine.ema import MovingAverage
from training.engine.trained_model import TrainedModel
from training.objectives.language import SFTObjective
from training.objectives.policy import Experience, PolicyObjective, ValueObjective, returns_of, with_advantages
from training.rewards.mixture import LENGTH, MISSING_EOS, MODEL
from training.rollout.episodes import Episode, as_episodes, as_tensors, group_tokens, in_groups
from training.rollout.experience import ExperienceMaker
from training.trainer.loop import Metrics
from training.trainer.rl.health import Signs, Watch, repetition
from training.trainer.rl.held_out import HeldOut, outcome
from training.trainer.rl.kept_answers import KeptAnswer, kept, read_answers, write_answers
from training.trainer.rl.pretraining import text_rows
from training.trainer.stage_run import StageRun
from training.trainer.step import accumulate, step_together

logger = logging.getLogger(__name__)

_POOL_FILE = "pool.safetensors"
_FIRST_POOL_FILE = "first_pool.json"
_FIRST_EVALUATION_FILE = "first_evaluation.json"


class Extras(NamedTuple):
    average: MovingAverage | None
    text: TextBlocks | None
    watch: Watch
    held_out: HeldOut


class PPOLearner:
    def __init__(
        self, config: PPOConfig, maker: ExperienceMaker, pool: int, update: int, extras: Extras, run: StageRun
    ) -> None:
        """`pool` and `update` are prompts over all ranks."""
        self._config, self._maker, self._extras, self._run = config, maker, extras, run
        self._generation_batch = -(-pool // config.generation_batches)
        self._pool, self._update_size = MiniDataset(config.generation_batches, update), update
        self._kl = KLController(config.kl_coef, config.target_kl, config.kl_horizon)
        self._centre: float | None = None
        self.first_pool: list[KeptAnswer] = []  # what the centre is the mean of
        self._value_shift, self._blocks_taken = 0.0, 0
        # The step in progress.
        self.episodes: list[Episode] = []
        self._updates: list[Metrics] = []
        self._learning_rate = 0.0

    def step(self, step: int, rows: Sequence[Mapping[str, Any]]) -> Metrics:
        config = self._config
        if not self.episodes:
            self.episodes = self._maker.collect(rows, step, with_values=not self._training_gives_values(len(rows)))
            self._learning_rate = self._maker.actor.learning_rate
            if config.print_answers and step % config.print_answers_interval == 0:
                self._print_answers(step)
        episodes, updates = self.episodes, self._updates
        centre = self._centre_on_first(episodes)
        value_loss = None
        if self._maker.critic and not len(episodes[0].values):
            self._run.checkpoints.reached(step - 1, 0)  # here, as a checkpoint holds no gradient
            value_loss = self._learn_values(self._maker.critic, episodes, centre)
        pieces = self._fill_pool(with_advantages(episodes, centre, self._kl.coefficient, config))
        epochs = (self._pool.reshuffle(pieces, (config.seed, step, epoch)) for epoch in range(config.ppo_epochs))
        for batch in [batch for epoch in epochs for batch in epoch][len(updates) :]:
            if value_loss is None:
                self._run.checkpoints.reached(step - 1, len(updates))
            updates.append(self._update(batch, value_loss))
        self.episodes, self._updates = [], []
        found = {name: fmean(update[name] for update in updates) for name in updates[0]}
        found |= outcome(episodes, self._maker) | {"reward_spread": self._spread([each.score for each in episodes])}
        found |= {"kl_coef": self._kl.coefficient, "learning_rate": self._learning_rate}
        self._kl.update(found["kl"], len(episodes))
        self._watch(step, episodes, centre, found)
        tokens = sum(map(group_tokens, in_groups(episodes, config.group_size)))
        skipped = sum(update["skipped"] for update in updates)
        return found | {"answers": len(episodes), "updates": len(updates), "skipped": skipped, "tokens": tokens}

    def save_state(self, folder: Path) -> dict[str, Any]:
        if self.episodes and self._maker.actor.ranks.is_main:
            tensors = as_tensors(dict(enumerate(self.episodes)))
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / _POOL_FILE)
        if self._maker.scorer.mixture.functions and self._maker.actor.ranks.is_main:
            write_answers(folder / _FIRST_POOL_FILE, self.first_pool)
            write_answers(folder / _FIRST_EVALUATION_FILE, self._extras.held_out.first_answers)
        lasting = {"kl_coef": self._kl.coefficient, "centre": self._centre, "value_shift": self._value_shift}
        lasting |= {"text_blocks": self._blocks_taken}
        under_way = {"pool": len(self.episodes), "updates": self._updates, "learning_rate": self._learning_rate}
        return {**lasting, **under_way, "watch": self._extras.watch.state()}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self._kl.coefficient, self._blocks_taken = state["kl_coef"], state["text_blocks"]
        self._updates, self._learning_rate = state["updates"], state["learning_rate"]
        self._set_centre(state["centre"], state["value_shift"])
        self._extras.watch.restore(state["watch"])
        if state["pool"]:
            self.episodes = as_episodes(load_file(folder / _POOL_FILE), state["pool"])
        self.first_pool = read_answers(folder / _FIRST_POOL_FILE)
        self._extras.held_out.first_answers = read_answers(folder / _FIRST_EVALUATION_FILE)

    def take_scores(self, first_pool: list[KeptAnswer], pool: Sequence[KeptAnswer]) -> None:
        """Those that a mended reward gives the first pool and the one under way."""
        self.first_pool = first_pool
        self._centre = fmean(answer.score for answer in first_pool) if first_pool else None
        for episode, answer in zip(self.episodes, pool, strict=True):
            episode.score = torch.tensor(answer.score)
            episode.parts = torch.tensor(answer.parts)
        self._extras.watch.forget_rewards()

    def _training_gives_values(self, prompts: int) -> bool:
        """If the pool is one update, the critic's training pass computes the very values that scoring would."""
        is_one_update = self._config.ppo_epochs == 1 and prompts <= self._update_size
        # The first pool's values set the critic's level before it learns.
        return is_one_update and self._centre is not None and not self._config.critic_dropout

    def _learn_values(self, critic: TrainedModel[Any], episodes: Sequence[Episode], centre: float) -> float:
        """Take the critic's gradient, and leave its values in the episodes of every rank."""
        config = self._config
        objective = ValueObjective(
            config, partial(returns_of, centre=centre, kl_coef=self._kl.coefficient, config=config)
        )
        rows = [Experience(group) for group in in_groups(episodes, config.group_size)]
        loss = accumulate(critic, objective, rows, config.per_device_training_batch_size)["loss"]
        values = critic.ranks.merge({str(at): each.values for at, each in enumerate(episodes) if len(each.values)})
        for at, episode in enumerate(episodes):
            episode.values = values[str(at)]
        return loss

    def _update(self, rows: Sequence[Experience], value_loss: float | None) -> Metrics:
        """With `value_loss`, the critic has its gradient already."""
        config, actor, critic = self._config, self._maker.actor, self._maker.critic
        size = config.per_device_training_batch_size
        means = accumulate(actor, PolicyObjective(config, self._kl.coefficient), rows, size)
        actor_loss = means["loss"]
        if self._extras.text:
            text = text_rows(self._extras.text, config.seed, self._blocks_taken, len(rows))
            self._blocks_taken += len(rows)
            means["unsupervised_loss"] = accumulate(actor, SFTObjective(), text, size, config.unsup_coef)["loss"]
            actor_loss += means["unsupervised_loss"]
        losses: list[tuple[Any, float]] = [(actor, actor_loss)]
        if critic:
            if value_loss is None:
                value_loss = accumulate(critic, ValueObjective(config), rows, size)["loss"]
            means["value_loss"] = value_loss
            losses.append((critic, value_loss))
        applied = step_together(losses)
        if applied and self._extras.average:
            self._extras.average.update()
        return means | {"skipped": int(not applied)}

    def _centre_on_first(self, episodes: Sequence[Episode]) -> float:
        """The starting policy's mean score. It is taken off every score, so that their level does not matter."""
        if self._centre is not None:
            return self._centre
        self.first_pool = kept(episodes, self._maker.stop_ids)
        centre = fmean(answer.score for answer in self.first_pool)
        shift = 0.0
        if self._maker.critic:
            # The critic moves to the same level. A reward model, which it may start as, is read on the last token.
            is_whole_reward = (
                self._maker.scorer.mixture.weights == {MODEL: 1} and not self._config.reward_model_name_or_path
            )
            shift = centre if is_whole_reward else fmean(float(episode.values[-1]) for episode in episodes)
        self._set_centre(centre, shift)
        for episode in episodes:
            episode.values = episode.values - shift
        return centre

    def _set_centre(self, centre: float | None, value_shift: float) -> None:
        self._centre, self._value_shift = centre, value_shift
        if self._maker.critic:
            self._maker.critic.model.offset.add_(value_shift)

    def _spread(self, values: Sequence[Tensor]) -> float:
        """The standard deviation among the answers that are compared with each other."""
        scores = torch.stack(list(values)).double()
        size = len(scores) if self._maker.critic else self._config.group_size
        return fmean(float(group.std(correction=0)) for group in scores.split(size))

    def _watch(self, step: int, episodes: Sequence[Episode], centre: float, metrics: Metrics) -> None:
        limit = self._config.cliprange_reward or float("inf")
        # A lone answer can be compared only with those of earlier steps.
        constant = metrics["reward"] == centre
        if len(episodes) > 1:  # the penalties aside, which would hide that all else is dead
            parts = [
                at for at, name in enumerate(self._maker.scorer.mixture.weights) if name not in (LENGTH, MISSING_EOS)
            ]
            constant = not any(self._spread([episode.parts[at] for episode in episodes]) for at in parts)
        signs = [
            Signs(
                length=len(episode.answer),
                stopped=int(episode.answer[-1]) in self._maker.stop_ids,
                kl=episode.kl,
                repetition=repetition(episode.answer.tolist()),
                clipped=abs(float(episode.score) - centre) > limit,
                entropy=metrics["entropy"],
                constant=constant,
            )
            for episode in episodes
        ]
        for kind, message in self._extras.watch.see(signs).items():
            self._run.warn(kind, message, step)

    def _fill_pool(self, experiences: list[Experience]) -> list[list[Experience]]:
        for start in range(0, len(experiences), self._generation_batch):
            if pieces := self._pool.add(experiences[start : start + self._generation_batch]):
                return pieces
        return self._pool.drain()  # an epoch's last pool may be part-filled

    def _print_answers(self, step: int) -> None:
        for episode in self.episodes:
            # As literals, so that no control character in the text reaches the terminal.
            prompt, answer = map(self._maker.scorer.tokenizer.decode, (episode.prompt, episode.answer))
            logger.info("  step %d, score %.3f: %r -> %r", step, float(episode.score), prompt, answer)
