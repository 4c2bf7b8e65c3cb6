"""Stage 2: the reward model."""

from functools import partial
from typing import Any, cast

from data_utils.phases.splits import Phase
from training.config.commands import RewardConfig
from training.engine.rendezvous import all_ranks_or_none
from training.evaluation.audit import audit, log_audit
from training.evaluation.token_audit import TokenAudit
from training.folders.layout import AUDIT
from training.objectives.negatives import LONGER_BY, MOST_TOKENS, Negatives
from training.objectives.reward import PairwiseObjective, RewardObjective, head_gain, length_prior
from training.stages.supervised import DEFAULT_EVAL_ROWS, Row, SupervisedStage
from training.trainer.data.phase_data import sample_rows
from training.trainer.loop import Metrics
from training.trainer.ordering.rows import IS_LATE
from training.trainer.reward_scores import Scale, Scores, group_scores, pair_metrics
from training.trainer.step import Observer, optimizer_step

_ROOM_FOR_PROBES = 128  # tokens beyond the longest pair: few, since the stage's memory was planned for that pair
_ROWS_FOR_THE_PRIOR = 1024
_OF_THE_AUDIT = ("accuracy_interval", "longer_answer_accuracy")


@all_ranks_or_none()
def run_reward(config: RewardConfig, batch_replicas: int | None = None) -> dict[str, Any]:
    """Train, save the model to `config.output_dir`, and return the summary. `batch_replicas` is the pipeline's."""
    stage = SupervisedStage(config, Phase.REWARD, batch_replicas)
    run = stage.run
    if run.finished:
        return run.finished
    config = cast(RewardConfig, stage.config)  # with what a resumed run began with
    objective = _objective(stage, config)
    longest = _limit(stage, LONGER_BY if config.negative_weight else 0)
    trained = stage.load("reward model", longest, MOST_TOKENS if config.negative_weight else 0)
    shares_prefixes = trained.model.shares_prefixes
    negatives = Negatives(stage.chat_format, longest, config.seed, None if shares_prefixes else 1)
    held_out = TokenAudit(stage.eval_rows, stage.chat_format, _limit(stage, _ROOM_FOR_PROBES))
    score = partial(group_scores, trained.weights, trained.ranks, config.per_device_eval_batch_size)
    scores: Scores = []

    def take_step(rows: list[Row], observer: Observer) -> Metrics:
        size = config.per_device_train_batch_size
        if config.negative_weight:
            late = [row for row in rows if row.get(IS_LATE)]  # they weigh too little to be worth negatives
            rows = negatives.added_to([row for row in rows if not row.get(IS_LATE)], run.steps_done) + late
            size = size if shares_prefixes else max(1, 2 * size // 3)  # a row is then three whole sequences
        means = optimizer_step(trained, objective, rows, size, observer)
        return means | {"tokens": sum(map(objective.tokens, rows))}

    def gain() -> float:
        return objective.gain * (stage.row_order.calibration(objective.gain) if stage.row_order else 1)

    def evaluate() -> Metrics:
        nonlocal scores
        if not (run.steps_done or stage.source.score_count):  # a new head is all zeros
            return pair_metrics([[0.0, 0.0]], objective.gain)
        is_last = run.steps_done >= stage.plan.steps  # mended rows may fill fewer steps than were taken
        groups = held_out.groups if is_last else [group[:2] for group in held_out.groups]
        scores = score(groups)
        return pair_metrics(scores, gain())

    with run.running({"model": trained}):
        summary = stage.fit(trained, objective, evaluate, take_step=take_step)
        if not scores:
            rows = sample_rows(stage.data.train, config.data_seed, config.max_eval_rows or DEFAULT_EVAL_ROWS)
            scores = score(list(map(objective.sequences, rows)))
        scale = Scale.of(scores)
        if stage.revision == 1:  # release 0.1.0 began it, and chose its KL weight for the raw unit
            scale = scale._replace(spread=1.0)
        summary.update(score_offset=scale.offset, logit_scale=scale.spread * gain())
        if stage.eval_rows and (standard := scale.applied_to(scores)):
            found = audit(held_out.scored(standard), "tokens", summary["logit_scale"])
            summary |= {name: found[name] for name in _OF_THE_AUDIT}
            log_audit(found, "held-out ")
            run.folder.record(AUDIT, found)
            for warning in found["warnings"]:
                run.warn(warning["kind"], warning["message"])
        stage.finish(trained, summary, scale.in_weights(trained, summary["logit_scale"]))
    return summary


def _objective(stage: SupervisedStage, config: RewardConfig) -> PairwiseObjective:
    source = stage.source
    if config.reward_loss == "pairwise":
        return PairwiseObjective(source.logit_scale)
    gain = source.logit_scale if source.score_count else head_gain(source.width)
    rows = sample_rows(stage.data.train, config.data_seed, _ROWS_FOR_THE_PRIOR)
    return RewardObjective(gain, config.negative_weight, length_prior(rows))


def _limit(stage: SupervisedStage, room: int) -> int:
    """For sequences that may be so many tokens longer than the longest pair."""
    return int(min(stage.max_length, stage.source.position_limit, stage.data.longest + room))
