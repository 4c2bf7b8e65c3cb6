"""One PPO step: fill the pool, then learn from it for some epochs."""

from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from data_utils import MiniDataset
from training.algorithms.kl import KLController
from training.config.commands import PPOConfig
from training.loop import Metrics
from training.reporting.intervals import margin_of_mean
from training.stages.ppo.experience import Episode, ExperienceMaker
from training.stages.ppo.objectives import Experience, PolicyObjective, ValueObjective, with_advantages
from training.step import optimizer_step

# Training steps count from 1. Every evaluation takes the same random draws, so they compare pair by pair.
_EVALUATION_STEP = 0


def batch_sizes(config: PPOConfig, ranks: int) -> tuple[int, int]:
    """The rows of a generation batch and of an optimizer step, over all ranks."""
    training = config.per_device_training_batch_size * config.gradient_accumulation_steps
    return config.per_device_generation_batch_size * ranks, training * ranks


class PPOLearner:
    def __init__(self, config: PPOConfig, maker: ExperienceMaker) -> None:
        self._config, self._maker = config, maker
        self._generation_batch, training_batch = batch_sizes(config, maker.actor.ranks.size)
        self._pool = MiniDataset(config.generation_batches, training_batch)
        self._kl = KLController(config.kl_coef, config.target_kl, config.kl_horizon)
        self._centre: float | None = None

    def step(self, step: int, prompts: Sequence[Tensor]) -> Metrics:
        config, actor, critic = self._config, self._maker.actor, self._maker.critic
        episodes = self._maker.collect(prompts, step)
        experiences = with_advantages(episodes, self._centre_on_first(episodes), self._kl.coefficient, config)
        pieces = self._fill_pool(experiences)
        settings = {"kl_coef": self._kl.coefficient, "learning_rate": actor.learning_rate}
        updates = []
        for epoch in range(config.ppo_epochs):
            for rows in self._pool.reshuffle(pieces, (config.seed, step, epoch)):
                policy = optimizer_step(actor, PolicyObjective(config), rows, config.per_device_training_batch_size)
                value = optimizer_step(critic, ValueObjective(config), rows, config.per_device_training_batch_size)
                updates.append(policy | {"value_loss": value["loss"]})
        outcome = self._outcome(episodes)
        self._kl.update(outcome["kl"], len(episodes))
        means = {name: fmean(update[name] for update in updates) for name in updates[0]}
        tokens = sum(len(episode.prompt) + len(episode.answer) for episode in episodes)
        return means | outcome | settings | {"answers": len(episodes), "updates": len(updates), "tokens": tokens}

    def evaluate(self, prompts: Sequence[Tensor]) -> Metrics:
        episodes = self._maker.collect(prompts, _EVALUATION_STEP, with_values=False)
        margin = margin_of_mean([float(episode.score) for episode in episodes])
        return {f"eval_{name}": value for name, value in (self._outcome(episodes) | {"reward_margin": margin}).items()}

    def _centre_on_first(self, episodes: Sequence[Episode]) -> float:
        """The starting policy's mean score. If its answers all score far from 0, clipping would leave no signal."""
        if self._centre is None:
            self._centre = fmean(float(episode.score) for episode in episodes)
            # The critic starts as the reward model, so it moves by the same amount.
            self._maker.critic.model.offset.add_(self._centre)
            for episode in episodes:
                episode.values = episode.values - self._centre
        return self._centre

    def _fill_pool(self, experiences: list[Experience]) -> list[list[Experience]]:
        for start in range(0, len(experiences), self._generation_batch):
            if pieces := self._pool.add(experiences[start : start + self._generation_batch]):
                return pieces
        return self._pool.drain()  # an epoch's last pool may be part-filled

    def _outcome(self, episodes: Sequence[Episode]) -> Metrics:
        return {
            "reward": fmean(float(episode.score) for episode in episodes),
            "kl": fmean(episode.kl for episode in episodes),
            "answer_length": fmean(len(episode.answer) for episode in episodes),
            "eos_rate": fmean(int(episode.answer[-1]) in self._maker.stop_ids for episode in episodes),
        }
