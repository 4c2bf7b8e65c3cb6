"""PPO's evaluations: held-out reward, sample answers, and the best actor so far."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from training.loop import Metrics
from training.reporting.intervals import margin_of_mean
from training.reporting.run_folder import BEST, SAMPLES
from training.stages.ppo.episodes import Episode
from training.stages.ppo.experience import ExperienceMaker
from training.stages.ppo.watch import repetition
from training.stages.stage_run import StageRun

logger = logging.getLogger(__name__)

# Training steps count from 1. Every evaluation takes the same random draws, so they compare pair by pair.
_EVALUATION_STEP = 0
_KEPT_ANSWERS = 8
_MOST_EVALUATIONS, _SAMPLED_PER_EVALUATED = 10, 5


def default_interval(steps: int, pool: int, eval_rows: int) -> int:
    return max(math.ceil(steps / _MOST_EVALUATIONS), math.ceil(_SAMPLED_PER_EVALUATED * eval_rows / pool))


def outcome(episodes: Sequence[Episode], maker: ExperienceMaker) -> Metrics:
    names = maker.scorer.mixture.weights
    parts = {f"reward/{name}": fmean(float(each.parts[at]) for each in episodes) for at, name in enumerate(names)}
    return {
        "reward": fmean(float(episode.score) for episode in episodes),
        "kl": fmean(episode.kl for episode in episodes),
        "answer_length": fmean(len(episode.answer) for episode in episodes),
        "eos_rate": fmean(int(episode.answer[-1]) in maker.stop_ids for episode in episodes),
        "repetition": fmean(repetition(episode.answer.tolist()) for episode in episodes),
        **(parts if len(parts) > 1 else {}),
    }


class HeldOut:
    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        maker: ExperienceMaker,
        run: StageRun,
        save_actor: Callable[[str], None] | None,
    ) -> None:
        """Without `save_actor` no best one is kept."""
        self._rows, self._maker, self._run, self._save_actor = rows, maker, run, save_actor
        # From the folder and not from a checkpoint, which may be older than the model that lies there.
        self.best: dict[str, Any] | None = run.on_main(run.folder.best)

    def evaluate(self) -> Metrics:
        step, scorer = self._run.steps_done, self._maker.scorer
        episodes = self._maker.collect(self._rows, _EVALUATION_STEP, to_learn=False)
        for index, (row, episode) in enumerate(zip(self._rows[:_KEPT_ANSWERS], episodes, strict=False)):
            sample = scorer.sample(row, episode)
            prompt = sample.prompt if sample.turns else scorer.tokenizer.decode(row["prompt"], skip_special_tokens=True)
            texts = {"prompt": prompt.strip(), "answer": sample.completion}
            figures = {"reward": float(episode.score), "tokens": len(episode.answer)}
            self._run.folder.add_line(SAMPLES, {"step": step, "row": index, **texts, **figures})
        found = outcome(episodes, self._maker)
        found["reward_margin"] = margin_of_mean([float(episode.score) for episode in episodes])
        if self._save_actor and step and (self.best is None or found["reward"] > self.best["eval_reward"]):
            self.best = best = {"step": step, "eval_reward": found["reward"]}
            self._save_actor(BEST)
            self._run.on_main(lambda: self._run.folder.publish_best(best))
        return {f"eval_{name}": value for name, value in found.items()}

    def log_outcome(self, before: Metrics, after: Metrics) -> None:
        logger.info(
            f"  held-out reward {before['eval_reward']:.3g} +/- {before['eval_reward_margin']:.2g} -> "
            f"{after['eval_reward']:.3g} +/- {after['eval_reward_margin']:.2g}, "
            f"KL {after['eval_kl']:.2f} per answer"
        )
        if self.best:
            logger.info("  %s is that of step %d, with %.3g", BEST, self.best["step"], self.best["eval_reward"])
