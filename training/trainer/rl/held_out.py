"""PPO's evaluations: held-out reward, sample answers, and the best actor so far."""

import json
import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from training.errors import UserError
from training.folders.layout import ACTOR, BEST, KEPT_ANSWERS, METRICS, SAMPLES
from training.reporting.intervals import margin_of_mean
from training.rewards.scorer import Prompts, ScoredAnswer, agree, read_answers, write_answers
from training.rollout.experience import ExperienceMaker
from training.trainer.loop import Metrics
from training.trainer.rl.health import AnswerStats, answer_metrics
from training.trainer.stage_run import StageRun

logger = logging.getLogger(__name__)

Line = dict[str, Any]  # of a log
Record = dict[str, Any]  # of an actor, as best.json has it

# Training steps count from 1. Every evaluation takes the same random draws, so they compare pair by pair.
EVALUATION_STEP = 0
LOGGED_ANSWERS = 8
_MOST_EVALUATIONS = 10
_SAMPLED_PER_EVALUATED = 5
_ANSWERS_FOR_TWO_EVALUATIONS = 448


def default_interval(steps: int, pool: int, eval_rows: int, is_guarded: bool = False) -> int:
    """The steps between evaluations, for a `pool` of so many answers."""
    interval = max(math.ceil(steps / _MOST_EVALUATIONS), math.ceil(_SAMPLED_PER_EVALUATED * eval_rows / pool))
    # It takes two on the way to stop early. A run that would just miss the second gets it.
    can_afford_two = steps * pool >= max(_ANSWERS_FOR_TWO_EVALUATIONS, (_SAMPLED_PER_EVALUATED + 2) * eval_rows)
    return math.ceil(steps / 3) if is_guarded and can_afford_two and 2 * interval >= steps else interval


class ActorSavers(NamedTuple):
    """Each takes a subfolder of the run."""

    save: Callable[[str], None]
    save_start: Callable[[str], None]  # the actor as it was before its first step


@dataclass
class HeldOut:
    """For rewards that are not learned: the last actor is handed back, and the best has the highest reward."""

    rows: Prompts
    maker: ExperienceMaker
    run: StageRun
    actors: ActorSavers
    steps: int  # as planned
    keeps_best: bool

    def __post_init__(self) -> None:
        # From the folder and not from a checkpoint, which may be older than the model that lies there.
        self.best: Record | None = self.run.on_main(self.run.folder.best)
        self.first_answers: list[ScoredAnswer] = []
        self._last_answers: list[ScoredAnswer] = []

    def evaluate(self) -> Metrics:
        """Sample an answer to each prompt, log a few, and keep the actor if it is the best so far."""
        step = self.run.steps_done
        chat_format = self.maker.scorer.chat_format
        episodes = self.maker.collect(self.rows, EVALUATION_STEP, to_learn=False)
        self._last_answers = answers = self.maker.scored_answers(episodes)
        if not step:
            self.first_answers = answers
        for index, (row, answer) in enumerate(zip(self.rows[:LOGGED_ANSWERS], answers, strict=False)):
            sample = answer.sample(row, chat_format).observed
            prompt = sample.prompt if sample.turns else chat_format.decode(row["prompt"].tolist())
            line = {"step": step, "row": index, "prompt": prompt.strip(), "answer": sample.completion}
            if sample.transcript:
                line["turns"] = [{"role": turn.role, "text": turn.text} for turn in sample.transcript.turns]
            self.run.folder.add_line(SAMPLES, line | {"reward": answer.score, "tokens": len(answer.ids)})
        stats = [AnswerStats.of(episode, self.maker.has_stopped(episode)) for episode in episodes]
        others = self.maker.scorer.take_logged() | answer_metrics(stats)
        metrics = {f"eval_{name}": value for name, value in others.items()} | self.rewards(answers)
        return metrics | self._consider(answers, stats)

    def should_stop(self) -> bool:
        """Whether the evaluations so far say that more steps would be wasted."""
        return False

    def hand_back(self) -> dict[str, Any]:
        """Save the run's actor, and return what the summary says of it."""
        self.actors.save(ACTOR)
        self.save_answers(ACTOR)
        if self.best and self.best["eval_reward"] is not None:
            logger.info("  %s is that of step %d, with %.3g", BEST, self.best["step"], self.best["eval_reward"])
        return {"best": self.best} if self.best else {}

    def _consider(self, answers: Sequence[ScoredAnswer], stats: Sequence[AnswerStats]) -> Metrics:
        """Keep the actor that gave them if it is the best so far. Returns any further metrics."""
        record = self._record(self.run.steps_done, answers)
        reward = record["eval_reward"]
        to_beat = self.best["eval_reward"] if self.best else None
        if self.keeps_best and record["step"] and reward is not None and (to_beat is None or reward > to_beat):
            self._publish(record)
        return {}

    def _record(self, step: int, answers: Sequence[ScoredAnswer]) -> Record:
        return {"step": step, "eval_reward": self.rewards(answers).get("eval_reward")}

    def _publish(self, record: Record) -> None:
        self.best = record
        self.actors.save(BEST)
        self.save_answers(BEST)
        self.run.on_main(lambda: self.run.folder.publish_best(record))

    def rewards(self, answers: Sequence[ScoredAnswer]) -> Metrics:
        """The figures of an evaluation that depend on the reward."""
        if not answers:
            return {}
        scores = [each.score for each in answers if each.score is not None]
        found = self.maker.scorer.means(answers) | ({"reward_margin": margin_of_mean(scores)} if scores else {})
        return {f"eval_{name}": value for name, value in found.items()}

    def summary(self, of_loop: dict[str, Any]) -> dict[str, Any]:
        """The run's summary, from the loop's. The change in held-out reward is logged."""
        summary: dict[str, Any] = of_loop | {"eval_rows": len(self.rows)}
        if self.rows:
            summary["before"] = _rescored(summary["before"], self.rewards(self.first_answers))
            change = "{eval_reward:.3g} +/- {eval_reward_margin:.2g}".format
            before, after = (
                change(**summary[when]) if "eval_reward" in summary[when] else "none" for when in ("before", "after")
            )
            kl = ", KL {eval_kl:.2f} per answer".format(**summary["after"]) if "eval_kl" in summary["after"] else ""
            logger.info("  held-out reward %s -> %s%s", before, after, kl)
        return summary

    def save_answers(self, subfolder: str, answers: Sequence[ScoredAnswer] = ()) -> None:
        """Write them, by default the last evaluation's, beside the actor that has just been saved there."""
        if self.maker.scorer.mixture.functions:
            path = self.run.folder.model_folder(subfolder) / KEPT_ANSWERS
            self.run.on_main(lambda: write_answers(path, answers or self._last_answers, self.run.folder.data_files))

    def best_answers(self) -> list[ScoredAnswer]:
        """Those beside the best actor, if they are to these prompts."""
        found = self.run.ranks.on_main(lambda: read_answers(self.run.folder.path / BEST / KEPT_ANSWERS))
        return [ScoredAnswer(*answer) for answer in found] if self.best and len(found) == len(self.rows) else []

    def is_score_of_best(self, answers: Sequence[ScoredAnswer]) -> bool:
        """Its record is what counts: the answers beside it keep the scores that they first had."""
        return not (self.best and answers) or agree(
            [self.best["eval_reward"]], [self.rewards(answers).get("eval_reward")]
        )

    def take_scores(self, first: list[ScoredAnswer], best: Sequence[ScoredAnswer]) -> None:
        """Adopt those that a mended reward gives the first evaluation's answers and the best actor's."""
        self.first_answers = first
        by_step: dict[int, Sequence[ScoredAnswer]] = {0: first} if first else {}
        if self.best:
            step = self.best["step"]
            self.best = None  # nothing that the earlier reward said of it holds
            self.best = record = self._record(step, best)
            self.run.folder.rescore_best(record)
            by_step[step] = best

        def in_metrics(line: Line) -> Line:
            return _rescored(line, self.rewards(by_step[line["step"]])) if "eval_eos_rate" in line else line

        def in_samples(line: Line) -> Line:
            return line | {"reward": by_step[line["step"]][line["row"]].score}

        self.run.ranks.on_main(lambda: self._amend(METRICS, by_step, in_metrics))
        self.run.ranks.on_main(lambda: self._amend(SAMPLES, by_step, in_samples))

    def _amend(self, log: str, steps: Collection[int], changes: Callable[[Line], Line]) -> None:
        """The report takes its "before" from the logs."""
        path = self.run.folder.path / log
        try:
            lines = [json.loads(line) for line in path.read_text().splitlines()]
            amended = [changes(line) if line["step"] in steps else line for line in lines]
            # In place: the checkpoint has the log too, and puts it back after a kill.
            path.write_text("".join(json.dumps(line) + "\n" for line in amended))
        except FileNotFoundError:
            return
        except OSError as error:
            raise UserError(f"{path} cannot be written ({error.strerror}). Check its free space.") from None


def _rescored(figures: Line, rewards: Metrics) -> Line:
    """A mended function may no longer apply where it did, so a figure can go as well as change."""
    gone = {name for name in figures if name.startswith(("eval_reward", "eval_unscored"))} - rewards.keys()
    return {name: value for name, value in figures.items() if not (rewards and name in gone)} | rewards
