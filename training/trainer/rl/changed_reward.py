"""What --resume does about a reward function that has changed. That is told by its values, not by its code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from training.errors import ChangedRunError, RewardError, UserError
from training.folders.layout import ACTOR, KEPT_ANSWERS, SAMPLES
from training.rewards.function import Rewards
from training.rewards.mixture import LENGTH, MISSING_EOS, MODEL, RewardMixture
from training.rewards.sample import Sample
from training.rewards.scorer import Prompts, agree, read_answers
from training.trainer.rl.held_out import EVALUATION_STEP, LOGGED_ANSWERS, HeldOut, Line
from training.trainer.rl.learner import PPOLearner
from training.trainer.rl.setup import PPOSetup

_WAYS_OUT = "Put the function back, or start again with --overwrite in place of --resume."
# How far a reward model's score may move with the batch that it is computed in, as a share of its size.
_DOUBT_IN_FP32 = 1e-3
_DOUBT_IN_HALF = 0.1


class _EarlierScore(NamedTuple):
    sample: Sample
    other_parts: Mapping[str, float | None]  # the model's score and the penalties, before their weights
    reward: float | None
    step: int  # after which it was scored
    doubt: float = 0.0  # how far those parts may be off in the sum


def follow_mended_reward(learner: PPOLearner) -> None:
    """Take anew each figure of a resumed run whose answers now score otherwise."""
    run = learner.run
    held_out = learner.held_out
    scorer = learner.maker.scorer
    if not scorer.mixture.functions:
        return
    best = held_out.best_answers()
    pool = learner.answers
    try:
        samples_differ = not held_out.first_answers and _samples_differ(held_out)
        first_pool_now = learner.rescored(learner.first_pool, 1)
        pool_now = learner.rescored(pool, run.steps_done + 1)
        first_now = scorer.rescore(held_out.first_answers, held_out.rows, 0)
        best_now = scorer.rescore(best, held_out.rows, held_out.best["step"]) if held_out.best else []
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


def check_finished(setup: PPOSetup) -> None:
    """Refuse to pass off a finished run as the result of a reward that it has never seen."""
    run = setup.run
    rows = setup.eval_rows
    mixture = setup.models.mixture

    def differs() -> bool:
        answers = read_answers(run.folder.path / ACTOR / KEPT_ANSWERS)
        if len(answers) != len(rows):
            lines = _logged_samples(run.folder.path)
            last = [line for line in lines if line["step"] == lines[-1]["step"]]
            return _has_changed(_from_text(last, rows, mixture, setup.config.answer_limit), mixture)
        chat_format = setup.models.actor_format
        step = (run.finished or {}).get("chosen", {}).get("step", setup.plan.steps)
        earlier = [
            _EarlierScore(
                each.sample(row, chat_format),
                dict(zip(mixture.weights, each.parts, strict=True)),
                each.score,
                step,
            )
            for row, each in zip(rows[:LOGGED_ANSWERS], answers, strict=False)
        ]
        return _has_changed(earlier, mixture)

    if mixture.functions and run.ranks.on_main(differs):
        raise ChangedRunError(
            f"The run in {run.folder.path} has finished under another reward: --reward_function now gives its last "
            f"answers other values. {_WAYS_OUT}"
        )


def _samples_differ(held_out: HeldOut) -> bool:
    """A checkpoint of the first release keeps no answers, but its log has the text of a few."""
    run = held_out.run
    lines = run.ranks.on_main(lambda: _logged_samples(run.folder.path))
    if not lines:
        return False
    mixture = held_out.maker.scorer.mixture
    from_text = _from_text(lines, held_out.rows, mixture, held_out.maker.config.answer_limit)
    sampled_again = _sampled_again(lines, held_out)
    return run.ranks.on_main(lambda: _has_changed(from_text, mixture) or _has_changed(sampled_again, mixture))


def _has_changed(earlier: Sequence[_EarlierScore], mixture: RewardMixture) -> bool:
    """False too where nothing can be told: a function fails, is random, or compares the answers of a batch."""

    def rewards_now(batch: Sequence[_EarlierScore]) -> Rewards:
        with mixture.trainer.as_at(batch[0].step):
            parts = mixture.function_parts([each.sample for each in batch])
        others = {name: [each.other_parts[name] for each in batch] for name in mixture.weights if name not in parts}
        return mixture.totals(parts | others)

    if not earlier:
        return False
    try:
        together = rewards_now(earlier)
        if agree([each.reward for each in earlier], together, max(each.doubt for each in earlier)):
            return False
        return agree(together, [rewards_now([each])[0] for each in earlier])
    except RewardError:
        return False


def _logged_samples(folder: Path) -> list[Line]:
    try:
        return [json.loads(line) for line in (folder / SAMPLES).read_text().splitlines()]
    except (OSError, ValueError):
        return []


def _from_text(lines: Sequence[Line], rows: Prompts, mixture: RewardMixture, answer_limit: int) -> list[_EarlierScore]:
    """These tell nothing where the reward needs token ids."""
    earlier = []
    for line in () if MODEL in mixture.weights else lines:
        may_be_cut = MISSING_EOS in mixture.weights and line["tokens"] == answer_limit
        if may_be_cut or line["row"] >= len(rows):
            continue
        row = rows[line["row"]]
        sample = Sample(row["turns"], line["answer"], columns=row["columns"], as_messages=row["as_messages"])
        if sample.prompt.strip() == line["prompt"]:
            earlier.append(
                _EarlierScore(sample, {LENGTH: line["tokens"], MISSING_EOS: 0.0}, line["reward"], line["step"])
            )
    return earlier


def _sampled_again(lines: Sequence[Line], held_out: HeldOut) -> list[_EarlierScore]:
    """The reference is the starting policy, so with the first evaluation's draws it gives those answers again."""
    maker = held_out.maker
    if not maker.reference_can_sample:
        return []
    scorer = maker.scorer
    rows = held_out.rows[:LOGGED_ANSWERS]
    answers = maker.scored_answers(maker.collect(rows, EVALUATION_STEP, to_learn=False, by_reference=True))
    share = _DOUBT_IN_FP32 if held_out.run.dtype == torch.float32 else _DOUBT_IN_HALF
    earlier = []
    for line, row, answer in zip(lines, rows, answers, strict=False):
        sample = answer.sample(row, scorer.chat_format)
        if (line["step"], line["answer"], line["tokens"]) == (0, sample.completion, len(answer.ids)):
            parts = dict(zip(scorer.mixture.weights, answer.parts, strict=True))
            doubt = share * abs(scorer.mixture.weights.get(MODEL, 0.0)) * max(1.0, abs(parts.get(MODEL) or 0.0))
            earlier.append(_EarlierScore(sample, parts, line["reward"], 0, doubt))
    return earlier
