"""What --resume does about a reward function that has changed. That is told by its values, not by its code."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from data_utils.phases.phase_dataset import PhaseDataset
from training.errors import ChangedRunError, UserError
from training.folders.layout import SAMPLES
from training.rewards.mixture import LENGTH, MISSING_EOS, MODEL, RewardMixture
from training.rewards.sample import Sample
from training.rewards.witnesses import Witness, show_a_change
from training.rollout.experience import ExperienceMaker
from training.trainer.loop import StepPlan
from training.trainer.rl.held_out import ANSWERS, EVALUATION_STEP, KEPT_ANSWERS, HeldOut
from training.trainer.rl.kept_answers import Rows, kept, read_answers, scored_again
from training.trainer.rl.learner import PPOLearner
from training.trainer.stage_run import StageRun

Line = Mapping[str, Any]
_WAYS_OUT = "Put the function back, or start again with --overwrite in place of --resume."
# How far a reward model's score may move with the batch that it is computed in, as a share of its size.
_DOUBT_IN_FP32, _DOUBT_IN_HALF = 1e-3, 0.1


def follow_mended_reward(
    learner: PPOLearner, held_out: HeldOut, maker: ExperienceMaker, run: StageRun, plan: StepPlan, prompts: PhaseDataset
) -> None:
    """Take anew each figure of a resumed run whose answers now score otherwise."""

    def rows_of(step: int) -> Rows:
        return [prompts[row] for row in next(itertools.islice(plan, step - 1, None))]

    scorer = maker.scorer
    if not scorer.mixture.functions:
        return
    best = held_out.best_answers()
    pool = kept(learner.episodes, maker.stop_ids)
    try:
        samples_differ = not held_out.first_answers and _samples_differ(held_out.rows, maker, run)
        first_pool_now = scored_again(learner.first_pool, rows_of(1), scorer)
        pool_now = scored_again(pool, rows_of(run.steps_done + 1), scorer) if pool else []
        first_now = scored_again(held_out.first_answers, held_out.rows, scorer)
        best_now = scored_again(best, held_out.rows, scorer)
    except UserError as error:
        raise UserError(f"{error} The checkpoint stays; mend that, and --resume goes on from it.") from None
    is_same = (first_pool_now, pool_now, first_now) == (learner.first_pool, pool, held_out.first_answers)
    if is_same and not samples_differ and held_out.is_score_of_best(best_now):
        return
    has_begun = run.steps_done or pool
    if (held_out.best and not best) or (held_out.rows and not first_now) or (has_begun and not first_pool_now):
        raise ChangedRunError(
            f"The run in {run.folder.path} cannot be resumed: --reward_function has changed its values, and the run "
            f"has not kept the answers from which its baseline and best score could be taken anew. {_WAYS_OUT}"
        )
    learner.take_scores(first_pool_now, pool_now)
    held_out.take_scores(first_now, best_now)
    run.warn(
        "changed-reward",
        "The reward now gives other values, so its baseline, the first evaluation and the best actor's score were "
        f"taken anew. The other rewards logged up to step {run.steps_done} are the earlier ones.",
    )


def check_finished(run: StageRun, rows: Rows, mixture: RewardMixture, tokenizer: Any, answer_limit: int | None) -> None:
    """Refuse to pass off a finished run as the result of a reward that it has never seen."""

    def has_changed() -> bool:
        answers = read_answers(run.folder.path / "actor" / ANSWERS)
        if len(answers) != len(rows):
            lines = _logged_samples(run.folder.path)
            last = [line for line in lines if line["step"] == lines[-1]["step"]]
            return show_a_change(_from_text(last, rows, mixture, answer_limit), mixture)
        witnesses = [
            Witness(answer.sample(row, tokenizer), dict(zip(mixture.weights, answer.parts, strict=True)), answer.score)
            for row, answer in zip(rows[:KEPT_ANSWERS], answers, strict=False)
        ]
        return show_a_change(witnesses, mixture)

    if mixture.functions and run.ranks.on_main(has_changed):
        raise ChangedRunError(
            f"The run in {run.folder.path} has finished under another reward: --reward_function now gives its last "
            f"answers other values. {_WAYS_OUT}"
        )


def _samples_differ(rows: Rows, maker: ExperienceMaker, run: StageRun) -> bool:
    """A checkpoint of the first release keeps no answers, but its log has the text of a few."""
    lines = run.ranks.on_main(lambda: _logged_samples(run.folder.path))
    if not lines:
        return False
    mixture = maker.scorer.mixture
    groups = _from_text(lines, rows, mixture, maker.config.answer_limit), _sampled_again(lines, rows, maker, run)
    return run.ranks.on_main(lambda: any(show_a_change(witnesses, mixture) for witnesses in groups))


def _logged_samples(folder: Path) -> list[Line]:
    try:
        return [json.loads(line) for line in (folder / SAMPLES).read_text().splitlines()]
    except (OSError, ValueError):
        return []


def _from_text(lines: Sequence[Line], rows: Rows, mixture: RewardMixture, answer_limit: int | None) -> list[Witness]:
    """These tell nothing where the reward needs token ids."""
    witnesses = []
    for line in () if MODEL in mixture.weights else lines:
        may_be_cut = MISSING_EOS in mixture.weights and line["tokens"] == answer_limit
        if may_be_cut or line["row"] >= len(rows):
            continue
        row = rows[line["row"]]
        sample = Sample(row["turns"], line["answer"], columns=row["columns"], as_messages=row["as_messages"])
        if sample.prompt.strip() == line["prompt"]:
            witnesses.append(Witness(sample, {LENGTH: line["tokens"], MISSING_EOS: 0.0}, line["reward"]))
    return witnesses


def _sampled_again(lines: Sequence[Line], rows: Rows, maker: ExperienceMaker, run: StageRun) -> list[Witness]:
    """The reference is the starting policy, so with the first evaluation's draws it gives those answers again."""
    if not maker.reference_can_sample:
        return []
    scorer, rows = maker.scorer, rows[:KEPT_ANSWERS]
    answers = kept(maker.collect(rows, EVALUATION_STEP, to_learn=False, by_reference=True), maker.stop_ids)
    share = _DOUBT_IN_FP32 if run.dtype == torch.float32 else _DOUBT_IN_HALF
    witnesses = []
    for line, row, answer in zip(lines, rows, answers, strict=False):
        sample = answer.sample(row, scorer.tokenizer)
        if (line["step"], line["answer"], line["tokens"]) == (0, sample.completion, len(answer.ids)):
            parts = dict(zip(scorer.mixture.weights, answer.parts, strict=True))
            doubt = share * abs(scorer.mixture.weights.get(MODEL, 0.0)) * max(1.0, abs(parts.get(MODEL, 0.0)))
            witnesses.append(Witness(sample, parts, line["reward"], doubt))
    return witnesses
