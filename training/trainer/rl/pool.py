"""Fills a step's pool. A group with equal rewards has no gradient, so dynamic sampling puts another in its place."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from data_utils.phases.phase_dataset import PhaseDataset
from training.rewards.scorer import ScoredAnswer
from training.rollout.episodes import Episode, Group, in_groups
from training.rollout.experience import ExperienceMaker
from training.trainer.loop import Metrics
from training.trainer.rl.health import AnswerStats, answer_metrics
from training.trainer.rl.prompt_stream import PromptStream, Taken

# A step samples at most so many pools' worth of prompts, in at most so many rounds.
MOST_POOLS = 4
_MOST_ROUNDS = 4
_MEMORY = 0.8  # the share of the earlier steps in the expected yield
_STREAKS_FILE = "streaks.safetensors"


class Pool(NamedTuple):
    episodes: list[Episode]
    rounds: list[list[int]]  # the rows that were sampled and scored together, as indexes in the data
    answers: list[ScoredAnswer]  # of all those
    places: list[int]  # each episode's, among the answers
    figures: Metrics  # of all that was sampled, where that is more than the pool holds


class PoolFiller:
    """Every rank sees every score, so all decide alike. A fill that fails changes nothing here."""

    def __init__(self, maker: ExperienceMaker, prompts: PhaseDataset) -> None:
        self._maker = maker
        self._prompts = prompts
        self._config = config = maker.config
        self._stream = PromptStream(len(prompts), config.seed, skips=config.dynamic_sampling == "skip")
        self._position = 0
        self._yield = 1.0  # the expected share of groups whose rewards differ

    def first_round(self, planned: Sequence[int]) -> list[int]:
        """The rows that the next `fill` will begin with."""
        return list(planned) if self._config.dynamic_sampling == "none" else self._round(len(planned), [], 0).rows

    def fill(self, step: int, planned: Sequence[int]) -> Pool:
        """As many groups as `planned` has rows. While no group is replaced, they are those very rows."""
        if self._config.dynamic_sampling == "none":
            episodes = self._maker.collect([self._prompts[row] for row in planned], step)
            return Pool(episodes, [list(planned)], self._maker.scored_answers(episodes), [*range(len(episodes))], {})
        size = self._config.group_size
        groups: dict[int, Group] = {}
        rounds: list[list[int]] = []
        useful: list[int] = []
        taken = Taken([], self._position, 0)
        skipped = 0
        for _ in range(_MOST_ROUNDS):
            following = self._round(len(planned), list(groups), len(useful), taken.end)
            if not following.rows:
                break
            taken = following
            rounds.append(taken.rows)
            skipped += taken.skipped
            episodes = self._maker.collect([self._prompts[row] for row in taken.rows], step, first=len(groups) * size)
            groups |= zip(taken.rows, in_groups(episodes, size), strict=True)
            useful = [row for row, group in groups.items() if self._teaches(group)]
        self._position = taken.end
        self._yield = _MEMORY * self._yield + (1 - _MEMORY) * len(useful) / len(groups)
        self._stream.record(dict.fromkeys(groups, True) | dict.fromkeys(useful, False))
        # Groups of equal rewards fill what is left, so that a step has the updates that its schedule counts on.
        rows = list(dict.fromkeys([*useful, *groups]))[: len(planned)]
        order = {row: at for at, row in enumerate(groups)}
        places = [order[row] * size + each for row in rows for each in range(size)]
        episodes = [episode for group in groups.values() for episode in group]
        answers = self._maker.scored_answers(episodes)
        figures = self._figures(episodes, answers) | {"prompts_sampled": len(groups), "prompts_skipped": skipped}
        return Pool([episodes[place] for place in places], rounds, answers, places, figures)

    def forget_rewards(self) -> None:
        """What an earlier reward showed says nothing of a mended one."""
        self._stream.streaks[:] = 0
        self._yield = 1.0

    def save_state(self, folder: Path) -> dict[str, Any]:
        if self._maker.actor.ranks.is_main:
            save_file({"streaks": torch.from_numpy(self._stream.streaks)}, folder / _STREAKS_FILE)
        return {"position": self._position, "yield": self._yield}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        streaks = load_file(folder / _STREAKS_FILE)["streaks"].numpy()
        if len(streaks) == len(self._prompts):  # a later release may read more or fewer of the rows
            self._stream.streaks[:] = streaks
        self._position = state["position"]
        self._yield = state["yield"]

    def _round(self, wanted: int, sampled: Sequence[int], useful: int, start: int | None = None) -> Taken:
        """Enough prompts to fill the pool at the expected yield, since each round waits for its longest answer."""
        expected = (self._yield * wanted + useful) / (wanted + len(sampled))
        count = math.floor(max(wanted - useful, 0) / max(expected, 1 / MOST_POOLS))
        count = min(count, MOST_POOLS * wanted - len(sampled))
        return self._stream.take(self._position if start is None else start, count, set(sampled))

    def _teaches(self, group: Group) -> bool:
        is_masked = self._config.mask_truncated_completions and all(episode.is_truncated for episode in group)
        return not (is_masked or has_equal_rewards(group))

    def _figures(self, episodes: Sequence[Episode], answers: Sequence[ScoredAnswer]) -> Metrics:
        """The pool alone would show a middling reward, however well the policy does."""
        stats = [AnswerStats.of(episode, self._maker.has_stopped(episode)) for episode in episodes]
        groups = in_groups(episodes, self._config.group_size)
        return {**self._maker.scorer.means(answers), **answer_metrics(stats), **equal_share(groups)}


def has_equal_rewards(group: Group) -> bool:
    """An answer without a reward is compared with none."""
    return len({score for episode in group if not math.isnan(score := float(episode.score))}) < 2


def equal_share(groups: Sequence[Group]) -> Metrics:
    """Under TRL's name."""
    return {"frac_reward_zero_std": sum(map(has_equal_rewards, groups)) / len(groups)}
