"""The health monitor: it compares the latest answers with the run's first, and says what is going wrong."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, pvariance
from typing import Any, NamedTuple

from training.rollout.episodes import Episode

_KL_LIMIT = 25.0
_TIMES_THE_TARGET = 4
_ENTROPY_LEFT = 0.3
_LENGTH_FACTOR = 1.3
_STANDARD_ERRORS = 4
_ADDED_REPETITION = 0.2
_SMALLEST_WINDOW = 16  # in answers
_LARGEST_WINDOW = 128


class AnswerStats(NamedTuple):
    """Of one episode's actions. The last two are those of its whole step. Checkpoints store them in this order."""

    length: int
    stopped: bool
    kl: float | None  # None without a reference
    repetition: float
    clipped: bool = False
    entropy: float = 0.0
    constant: bool = False  # no reward differed from one that it is compared with

    @classmethod
    def of(cls, episode: Episode, stopped: bool) -> "AnswerStats":
        actions = episode.actions.tolist()
        has_kl = len(episode.log_probs) and len(episode.reference_log_probs)
        return cls(len(actions), stopped, episode.kl if has_kl else None, repetition(actions))


def answer_metrics(stats: Sequence[AnswerStats]) -> dict[str, float]:
    """The means that steps and evaluations log."""
    means = _means(stats)
    names = {"kl": "kl", "answer_length": "length", "eos_rate": "stopped", "repetition": "repetition"}
    return {metric: means[name] for metric, name in names.items() if name in means}


def repetition(tokens: Sequence[int]) -> float:
    """The share of an answer's token trigrams that it has had before."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


class HealthMonitor:
    """Each kind of warning is given once."""

    def __init__(self, pool: int, steps: int, target_kl: float | None, masks_truncated: bool = False) -> None:
        self._masks_truncated = masks_truncated
        self._window = max(pool, min(max(pool * steps // 5, _SMALLEST_WINDOW), _LARGEST_WINDOW))
        self._kl_limit = _KL_LIMIT if target_kl is None else _TIMES_THE_TARGET * target_kl
        self._first: list[AnswerStats] = []
        self._latest: list[AnswerStats] = []
        self._given: list[str] = []

    def see(self, stats: Sequence[AnswerStats]) -> dict[str, str]:
        """Take in one step's answers. Returns the new warnings, by their kinds."""
        if len(self._first) < self._window:
            self._first += stats
        else:
            self._latest = [*self._latest, *stats][-self._window :]
        found = {kind: message for kind, message in self._faults() if kind not in self._given}
        self._given += found
        return found

    def forget_rewards(self) -> None:
        """What an earlier reward showed says nothing of a mended one."""
        self._first = [each._replace(clipped=False, constant=False) for each in self._first]
        self._latest = [each._replace(clipped=False, constant=False) for each in self._latest]
        self._given = [kind for kind in self._given if kind not in ("constant-reward", "clipped-rewards")]

    def state(self) -> dict[str, Any]:
        """JSON values, for `restore`."""
        return {"first": self._first, "latest": self._latest, "given": self._given}

    def restore(self, state: dict[str, Any]) -> None:
        self._first = [AnswerStats(*each) for each in state["first"]]
        self._latest = [AnswerStats(*each) for each in state["latest"]]
        self._given = state["given"]

    def _faults(self) -> Iterator[tuple[str, str]]:
        recent = [*self._first, *self._latest][-self._window :]
        if len(recent) < self._window:
            return
        then = _means(self._first)
        now = _means(recent)
        if now["constant"] == 1:
            yield (
                "constant-reward",
                f"The reward did not tell any of the last {len(recent)} answers from another, so it teaches nothing.",
            )
        if self._masks_truncated and now["stopped"] == 0:
            yield (
                "all-answers-masked",
                f"The last {len(recent)} answers all hit a limit, so --mask_truncated_completions masks them all.",
            )
        if now["clipped"] > 0.5:
            yield (
                "clipped-rewards",
                f"{now['clipped']:.0%} of the rewards are beyond --cliprange_reward, where they all look alike.",
            )
        if now.get("kl", 0) > self._kl_limit:
            yield (
                "runaway-kl",
                f"KL is {now['kl']:.3g} per answer: the policy is far from its start, where a reward is easy to fool.",
            )
        if len(self._latest) < self._window:
            return
        if now["entropy"] < _ENTROPY_LEFT * then["entropy"]:
            yield (
                "entropy-collapse",
                f"Entropy fell from {then['entropy']:.2f} to {now['entropy']:.2f}: the answers are becoming the same.",
            )
        has_grown = now["length"] > _LENGTH_FACTOR * then["length"] and self._beyond_chance("length")
        if has_grown or (now["stopped"] < then["stopped"] / 2 and self._beyond_chance("stopped")):
            yield (
                "length-growth",
                f"Answers went from {then['length']:.0f} to {now['length']:.0f} tokens, and {now['stopped']:.0%} stop "
                f"by themselves where {then['stopped']:.0%} did. The reward may be paying for length.",
            )
        if now["repetition"] > then["repetition"] + _ADDED_REPETITION and self._beyond_chance("repetition"):
            yield (
                "repetition",
                f"Answers repeat {now['repetition']:.0%} of their own phrases, up from {then['repetition']:.0%}.",
            )

    def _beyond_chance(self, name: str) -> bool:
        first = [float(getattr(each, name)) for each in self._first]
        latest = [float(getattr(each, name)) for each in self._latest]
        error = math.sqrt(pvariance(first) / len(first) + pvariance(latest) / len(latest))
        return abs(fmean(latest) - fmean(first)) > _STANDARD_ERRORS * error


def _means(stats: Sequence[AnswerStats]) -> dict[str, float]:
    columns = zip(AnswerStats._fields, zip(*stats, strict=True), strict=True)
    return {name: fmean(values) for name, values in columns if None not in values}
