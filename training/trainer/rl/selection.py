"""Which actor a run hands back when a learned reward is part of what it optimises, and when it stops early.

A candidate passes the checks of degeneration.py. The latest one is chosen, unless its length-controlled win rate over
the starting model is clearly below an earlier one's. The starting model is the first candidate.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from training.folders.layout import ACTOR, LAST
from training.reporting.length_control import WinRate, length_controlled_win_rate
from training.rewards.scorer import ScoredAnswer, read_answers, write_answers
from training.trainer.loop import Metrics
from training.trainer.rl.degeneration import FEWEST_PROMPTS, Answer, faults, has_grown
from training.trainer.rl.health import AnswerStats
from training.trainer.rl.held_out import HeldOut, Record

logger = logging.getLogger(__name__)

PART = "selection"  # of a checkpoint
_FIRST_ANSWERS_FILE = "first_evaluation.json"
_FAILURES_TO_STOP = 2
_GROWTH_THAT_MUST_PAY = 1.5
_WIN_RATE_THAT_PAYS = 0.55
_PEAK_OF_THE_START = {"step": 0, "win_rate": 0.5, "at_least": 0.5}


class GuardedHeldOut(HeldOut):
    """`best` is the record of the actor that is chosen so far, and None while that is the starting model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_stats: list[AnswerStats] = []
        self._failed: dict[str, bool] = {}  # by step, so that an evaluation which is repeated counts once
        self._objection = ""  # to the actor of the latest evaluation

    def should_stop(self) -> bool:
        latest = sorted(self._failed, key=int)[-_FAILURES_TO_STOP:]
        return sum(self._failed[step] for step in latest) == _FAILURES_TO_STOP

    def save_state(self, folder: Path) -> dict[str, Any]:
        if self.run.ranks.is_main:
            write_answers(folder / _FIRST_ANSWERS_FILE, self.first_answers)
        return {"first": self._first_stats, "failed": self._failed}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self.first_answers = read_answers(folder / _FIRST_ANSWERS_FILE)
        self._first_stats = [AnswerStats(*each) for each in state["first"]]
        self._failed = state["failed"]

    def hand_back(self) -> dict[str, Any]:
        run = self.run
        last = run.steps_done
        has_best = self.keeps_best or self.best is not None
        if not self._objection:
            self.actors.save(ACTOR)
            self.save_answers(ACTOR)
        else:
            self.actors.save(LAST)
            self.save_answers(LAST)
            if self.best:
                run.on_main(run.folder.take_best_as_actor)
            else:
                self.actors.save_start(ACTOR)
                self.save_answers(ACTOR, self.first_answers)
        is_published = bool(self._objection and self.best)
        if not is_published:
            step, answers = (0, self.first_answers) if self._objection else (last, self._last_answers)
            self.best = self._record(step, answers)
        record = self.best
        assert record
        if has_best and not is_published:
            run.on_main(lambda: run.folder.take_actor_as_best(record))
        chosen = {"chosen": record | {"reason": self._announce(record), "stopped_early": last < self.steps}}
        return chosen | ({"best": record} if has_best else {})

    def _announce(self, record: Record) -> str:
        if not self._objection and len(self.rows) < FEWEST_PROMPTS:
            reason = f"{ACTOR}/ is the last step's, unchecked: that takes {FEWEST_PROMPTS} held-out prompts."
            logger.warning("%s Raise --eval_fraction or add data.", reason)
            return reason
        if not self._objection:
            reason = f"{ACTOR}/ is the last step's: its answers pass the checks, and {_wins(record)}."
            logger.info("  %s", reason)
            return reason
        last = self.run.steps_done
        reason = f"The run stopped at step {last} of {self.steps}. " if last < self.steps else ""
        if record["step"]:
            reason += f"{ACTOR}/ is that of step {record['step']}, whose answers pass the checks and {_wins(record)}."
        else:
            reason += f"No trained actor is fit to use, so {ACTOR}/ is the STARTING model, unchanged."
        reason += f" That of step {last} is in {LAST}/: {self._objection}."
        self.run.warn("earlier-actor", reason)
        return reason

    def _consider(self, answers: Sequence[ScoredAnswer], stats: Sequence[AnswerStats]) -> Metrics:
        step = self.run.steps_done
        if not step:
            self._first_stats = list(stats)
            return {}
        record = self._record(step, answers)
        first = self._described(self.first_answers, self._first_stats)
        now = self._described(answers, stats)
        found = faults(first, now)
        pays = pays_for_length(record["win_rate"], record["win_rate_interval"][0])
        if not (found or pays) and has_grown(first, now, _GROWTH_THAT_MUST_PAY):
            found = ["the answers are over half as long again, and not shown to be better for their length"]
        self._failed[str(step)] = bool(found)
        self._objection = "; ".join(found)
        peak = record["peak"]
        if found:
            self.run.warn("reward-hacking", f"The actor of step {step} fails the held-out checks: {self._objection}.")
        elif record["win_rate_interval"][1] < peak["win_rate"] and record["win_rate"] < peak["at_least"]:
            self._objection = f"its answers {_wins(record)}, clearly less than those of step {peak['step']}"
        # After a kill, the actor in the folder may be from a later step, and was chosen with this one in view.
        elif (self.best["step"] if self.best else 0) < step < self.steps:
            self._publish(record)
        return {"eval_win_rate": record["win_rate"]}

    def _record(self, step: int, answers: Sequence[ScoredAnswer]) -> Record:
        """`peak` is the surest lead so far. A comparison with the chosen actor alone would miss a slow decline."""
        wins = self._win_rate(answers)
        peak = self.best.get("peak", _PEAK_OF_THE_START) if self.best else _PEAK_OF_THE_START
        if wins.interval[0] > peak["at_least"]:
            peak = {"step": step, "win_rate": wins.rate, "at_least": wins.interval[0]}
        figures = {"win_rate": wins.rate, "win_rate_interval": list(wins.interval), "peak": peak}
        return super()._record(step, answers) | figures

    def _win_rate(self, answers: Sequence[ScoredAnswer]) -> WinRate:
        outcomes = [_outcome(*both) for both in zip(answers, self.first_answers, strict=True)]
        lengths, first_lengths = ([len(each.ids) for each in side] for side in (answers, self.first_answers))
        return length_controlled_win_rate(outcomes, lengths, first_lengths)

    def _described(self, answers: Sequence[ScoredAnswer], stats: Sequence[AnswerStats]) -> list[Answer]:
        chat_format = self.maker.scorer.chat_format
        return [
            Answer(answer.sample(row, chat_format).completion, own.length, own.stopped, own.repetition, own.kl)
            for row, answer, own in zip(self.rows, answers, stats, strict=True)
        ]


def pays_for_length(win_rate: float, low_end: float) -> bool:
    """Whether a length-controlled win rate excuses much longer answers. `low_end` is that of its 95% interval."""
    standard_error = (win_rate - low_end) / 2  # it is large where length decides most prompts
    return win_rate >= _WIN_RATE_THAT_PAYS and win_rate - standard_error > 0.5


def _outcome(answer: ScoredAnswer, first: ScoredAnswer) -> float:
    """The same answer is a tie, however its batch has rounded its score."""
    if answer.ids == first.ids or answer.score is None or first.score is None or answer.score == first.score:
        return 0.5
    return float(answer.score > first.score)


def _wins(record: Record) -> str:
    low, high = record["win_rate_interval"]
    return f"outscore step 0's on {record['win_rate']:.0%} of the prompts at equal length ({low:.0%} to {high:.0%})"
