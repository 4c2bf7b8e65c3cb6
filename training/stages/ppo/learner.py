"""One PPO step: fill the pool, then learn from it for some epochs."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor

from data_utils import MiniDataset
from data_utils.text_blocks import TextBlocks
from training.algorithms.kl import KLController
from training.config.commands import PPOConfig
from training.engine.ema import MovingAverage
from training.loop import Metrics
from training.reporting.intervals import margin_of_mean
from training.stages.language_loss import SFTObjective
from training.stages.ppo.experience import Episode, ExperienceMaker, as_episodes, as_tensors
from training.stages.ppo.objectives import Experience, PolicyObjective, ValueObjective, with_advantages
from training.stages.ppo.pretraining import text_rows
from training.step import accumulate, step_together

logger = logging.getLogger(__name__)

# Training steps count from 1. Every evaluation takes the same random draws, so they compare pair by pair.
_EVALUATION_STEP = 0
_POOL_FILE = "pool.safetensors"


class Extras(NamedTuple):
    average: MovingAverage | None
    text: TextBlocks | None
    decode: Callable[[Tensor], str]


class PPOLearner:
    def __init__(
        self,
        config: PPOConfig,
        maker: ExperienceMaker,
        pool: int,
        update: int,
        extras: Extras,
        reached: Callable[..., None],
    ) -> None:
        """`pool` and `update` are rows over all ranks. `reached` is told of each point that can be resumed from."""
        self._config, self._maker, self._extras, self._reached = config, maker, extras, reached
        self._generation_batch = -(-pool // config.generation_batches)
        self._pool = MiniDataset(config.generation_batches, update)
        self._kl = KLController(config.kl_coef, config.target_kl, config.kl_horizon)
        self._centre: float | None = None
        self._blocks_taken = 0
        # The step in progress.
        self._episodes: list[Episode] = []
        self._updates: list[Metrics] = []
        self._learning_rate = 0.0

    def step(self, step: int, prompts: Sequence[Tensor]) -> Metrics:
        config = self._config
        if not self._episodes:
            self._episodes, self._learning_rate = self._maker.collect(prompts, step), self._maker.actor.learning_rate
            if config.print_answers and step % config.print_answers_interval == 0:
                self._print_answers(step)
        episodes, updates = self._episodes, self._updates
        experiences = with_advantages(episodes, self._centre_on_first(episodes), self._kl.coefficient, config)
        pieces = self._fill_pool(experiences)
        epochs = (self._pool.reshuffle(pieces, (config.seed, step, epoch)) for epoch in range(config.ppo_epochs))
        for rows in [rows for epoch in epochs for rows in epoch][len(updates) :]:
            self._reached(step - 1, len(updates))
            updates.append(self._update(rows))
        self._episodes, self._updates = [], []
        outcome = self._outcome(episodes) | {"kl_coef": self._kl.coefficient, "learning_rate": self._learning_rate}
        self._kl.update(outcome["kl"], len(episodes))
        means = {name: fmean(update[name] for update in updates) for name in updates[0]}
        tokens = sum(len(episode.prompt) + len(episode.answer) for episode in episodes)
        skipped = sum(update["skipped"] for update in updates)
        return (
            means | outcome | {"answers": len(episodes), "updates": len(updates), "skipped": skipped, "tokens": tokens}
        )

    def evaluate(self, prompts: Sequence[Tensor]) -> Metrics:
        episodes = self._maker.collect(prompts, _EVALUATION_STEP, with_values=False)
        margin = margin_of_mean([float(episode.score) for episode in episodes])
        return {f"eval_{name}": value for name, value in (self._outcome(episodes) | {"reward_margin": margin}).items()}

    def save_state(self, folder: Path) -> dict[str, Any]:
        if self._episodes and self._maker.actor.ranks.is_main:
            tensors = as_tensors(dict(enumerate(self._episodes)))
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / _POOL_FILE)
        lasting = {"kl_coef": self._kl.coefficient, "centre": self._centre, "text_blocks": self._blocks_taken}
        return lasting | {"pool": len(self._episodes), "updates": self._updates, "learning_rate": self._learning_rate}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self._kl.coefficient, self._blocks_taken = state["kl_coef"], state["text_blocks"]
        self._updates, self._learning_rate = state["updates"], state["learning_rate"]
        if state["centre"] is not None:
            self._set_centre(state["centre"])
        if state["pool"]:
            self._episodes = as_episodes(load_file(folder / _POOL_FILE), state["pool"])

    def _update(self, rows: Sequence[Experience]) -> Metrics:
        config, actor, critic = self._config, self._maker.actor, self._maker.critic
        size = config.per_device_training_batch_size
        means = accumulate(actor, PolicyObjective(config), rows, size)
        actor_loss = means["loss"]
        if self._extras.text:
            text = text_rows(self._extras.text, config.seed, self._blocks_taken, len(rows))
            self._blocks_taken += len(rows)
            means["unsupervised_loss"] = accumulate(actor, SFTObjective(), text, size, config.unsup_coef)["loss"]
            actor_loss += means["unsupervised_loss"]
        means["value_loss"] = accumulate(critic, ValueObjective(config), rows, size)["loss"]
        applied = step_together([(actor, actor_loss), (critic, means["value_loss"])])
        if applied and self._extras.average:
            self._extras.average.update()
        return means | {"skipped": int(not applied)}

    def _centre_on_first(self, episodes: Sequence[Episode]) -> float:
        """The starting policy's mean score. If its answers all score far from 0, clipping would leave no signal."""
        if self._centre is not None:
            return self._centre
        centre = fmean(float(episode.score) for episode in episodes)
        self._set_centre(centre)
        for episode in episodes:
            episode.values = episode.values - centre
        return centre

    def _set_centre(self, centre: float) -> None:
        self._centre = centre
        self._maker.critic.model.offset.add_(centre)  # the critic starts as the reward model, so it moves as much

    def _fill_pool(self, experiences: list[Experience]) -> list[list[Experience]]:
        for start in range(0, len(experiences), self._generation_batch):
            if pieces := self._pool.add(experiences[start : start + self._generation_batch]):
                return pieces
        return self._pool.drain()  # an epoch's last pool may be part-filled

    def _print_answers(self, step: int) -> None:
        for episode in self._episodes:
            # As literals, so that no control character in the text reaches the terminal.
            prompt, answer = map(self._extras.decode, (episode.prompt, episode.answer))
            logger.info("  step %d, score %.3f: %r -> %r", step, float(episode.score), prompt, answer)

    def _outcome(self, episodes: Sequence[Episode]) -> Metrics:
        return {
            "reward": fmean(float(episode.score) for episode in episodes),
            "kl": fmean(episode.kl for episode in episodes),
            "answer_length": fmean(len(episode.answer) for episode in episodes),
            "eos_rate": fmean(int(episode.answer[-1]) in self._maker.stop_ids for episode in episodes),
        }
