"""PPO's evaluations: held-out reward, sample answers, and the best actor so far."""

import json
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from training.errors import UserError
from training.folders.layout import BEST, SAMPLES
from training.reporting.intervals import margin_of_mean
from training.rewards.witnesses import agree
from training.rollout.episodes import Episode
from training.rollout.experience import ExperienceMaker
from training.trainer.loop import Metrics
from training.trainer.rl.health import repetition
from training.trainer.rl.kept_answers import KeptAnswer, kept, read_answers, write_answers
from training.trainer.stage_run import StageRun

logger = logging.getLogger(__name__)

Line = dict[str, Any]

# Training steps count from 1. Every evaluation takes the same random draws, so they compare pair by pair.
EVALUATION_STEP = 0
KEPT_ANSWERS = 8
ANSWERS = "held_out_answers.json"  # beside an actor, where functions have scored it
_METRICS = "metrics.jsonl"
_MOST_EVALUATIONS, _SAMPLED_PER_EVALUATED = 10, 5


def default_interval(steps: int, pool: int, eval_rows: int) -> int:
    return max(math.ceil(steps / _MOST_EVALUATIONS), math.ceil(_SAMPLED_PER_EVALUATED * eval_rows / pool))


def outcome(episodes: Sequence[Episode], maker: ExperienceMaker) -> Metrics:
    return {
        **_rewards(kept(episodes, maker.stop_ids), maker),
        "kl": fmean(episode.kl for episode in episodes),
        "answer_length": fmean(len(episode.answer) for episode in episodes),
        "eos_rate": fmean(int(episode.answer[-1]) in maker.stop_ids for episode in episodes),
        "repetition": fmean(repetition(episode.answer.tolist()) for episode in episodes),
    }


def _rewards(answers: Sequence[KeptAnswer], maker: ExperienceMaker) -> Metrics:
    names = maker.scorer.mixture.weights
    parts = {f"reward/{name}": fmean(answer.parts[at] for answer in answers) for at, name in enumerate(names)}
    return {"reward": fmean(answer.score for answer in answers), **(parts if len(parts) > 1 else {})}


class HeldOut:
    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        maker: ExperienceMaker,
        run: StageRun,
        save_actor: Callable[[str], None] | None,
    ) -> None:
        """Without `save_actor` no best one is kept."""
        self.rows, self._maker, self._run, self._save_actor = rows, maker, run, save_actor
        # From the folder and not from a checkpoint, which may be older than the model that lies there.
        self.best: dict[str, Any] | None = run.on_main(run.folder.best)
        self.first_answers: list[KeptAnswer] = []
        self._last_answers: list[KeptAnswer] = []

    def evaluate(self) -> Metrics:
        step, scorer = self._run.steps_done, self._maker.scorer
        episodes = self._maker.collect(self.rows, EVALUATION_STEP, to_learn=False)
        for index, (row, episode) in enumerate(zip(self.rows[:KEPT_ANSWERS], episodes, strict=False)):
            sample = scorer.sample(row, episode)
            prompt = sample.prompt if sample.turns else scorer.tokenizer.decode(row["prompt"], skip_special_tokens=True)
            texts = {"prompt": prompt.strip(), "answer": sample.completion}
            figures = {"reward": float(episode.score), "tokens": len(episode.answer)}
            self._run.folder.add_line(SAMPLES, {"step": step, "row": index, **texts, **figures})
        self._last_answers = kept(episodes, self._maker.stop_ids)
        if not step:
            self.first_answers = self._last_answers
        found = outcome(episodes, self._maker)
        if self._save_actor and step and (self.best is None or found["reward"] > self.best["eval_reward"]):
            self.best = best = {"step": step, "eval_reward": found["reward"]}
            self._save_actor(BEST)
            self.save_answers(BEST)
            self._run.on_main(lambda: self._run.folder.publish_best(best))
        return {f"eval_{name}": value for name, value in found.items()} | self.rewards(self._last_answers)

    def rewards(self, answers: Sequence[KeptAnswer]) -> Metrics:
        """The figures of an evaluation that depend on the reward."""
        if not answers:
            return {}
        found = _rewards(answers, self._maker)
        found["reward_margin"] = margin_of_mean([answer.score for answer in answers])
        return {f"eval_{name}": value for name, value in found.items()}

    def save_answers(self, subfolder: str) -> None:
        """The last evaluation's, beside the actor that has just been saved there."""
        if self._maker.scorer.mixture.functions:
            path = self._run.folder.model_folder(subfolder) / ANSWERS
            self._run.on_main(lambda: write_answers(path, self._last_answers, self._run.folder.data_files))

    def best_answers(self) -> list[KeptAnswer]:
        found = self._run.ranks.on_main(lambda: read_answers(self._run.folder.path / BEST / ANSWERS))
        return [KeptAnswer(*answer) for answer in found] if self.best and len(found) == len(self.rows) else []

    def is_score_of_best(self, answers: Sequence[KeptAnswer]) -> bool:
        """Its record is what counts: the answers beside it keep the scores that they first had."""
        return not (self.best and answers) or agree([self.best["eval_reward"]], [self.rewards(answers)["eval_reward"]])

    def take_scores(self, first: list[KeptAnswer], best: Sequence[KeptAnswer]) -> None:
        """Those that a mended reward gives the first evaluation's answers and the best actor's."""
        self.first_answers = first
        by_step: dict[int, Sequence[KeptAnswer]] = {0: first} if first else {}
        if self.best:
            self.best = record = {"step": self.best["step"], "eval_reward": self.rewards(best)["eval_reward"]}
            self._run.folder.rescore_best(record)
            by_step[record["step"]] = best

        def in_metrics(line: Line) -> Line:
            return self.rewards(by_step[line["step"]]) if "eval_reward" in line else {}

        def in_samples(line: Line) -> Line:
            return {"reward": by_step[line["step"]][line["row"]].score}

        self._run.ranks.on_main(lambda: self._amend(_METRICS, by_step, in_metrics))
        self._run.ranks.on_main(lambda: self._amend(SAMPLES, by_step, in_samples))

    def _amend(self, log: str, steps: Collection[int], changes: Callable[[Line], Line]) -> None:
        """The report takes its "before" from the logs."""
        path = self._run.folder.path / log
        try:
            lines = [json.loads(line) for line in path.read_text().splitlines()]
            amended = [line | changes(line) if line["step"] in steps else line for line in lines]
            # In place: the checkpoint has the log too, and puts it back after a kill.
            path.write_text("".join(json.dumps(line) + "\n" for line in amended))
        except FileNotFoundError:
            return
        except OSError as error:
            raise UserError(f"{path} cannot be written ({error.strerror}). Check its free space.") from None

    def log_outcome(self, before: Metrics, after: Metrics) -> None:
        logger.info(
            f"  held-out reward {before['eval_reward']:.3g} +/- {before['eval_reward_margin']:.2g} -> "
            f"{after['eval_reward']:.3g} +/- {after['eval_reward_margin']:.2g}, "
            f"KL {after['eval_kl']:.2f} per answer"
        )
        if self.best:
            logger.info("  %s is that of step %d, with %.3g", BEST, self.best["step"], self.best["eval_reward"])
