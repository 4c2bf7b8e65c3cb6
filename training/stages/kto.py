"""KTO, on the reward phase's share of the labelled answers."""

import logging
from typing import Any

from data_utils.phases.splits import Phase
from training.algorithms.preferences import KTOWeights
from training.config.commands import KTOConfig
from training.engine.rendezvous import all_ranks_or_none
from training.errors import UserError
from training.objectives.preference import KTOObjective
from training.stages.supervised import Row, SupervisedStage
from training.trainer.kto import KTOLearner, mismatched, partners

logger = logging.getLogger(__name__)


@all_ranks_or_none()
def run_kto(config: KTOConfig) -> dict[str, Any]:
    """Train on answers that are labelled good or bad, save to `config.output_dir`, and return the summary."""
    stage = SupervisedStage(config, Phase.REWARD, None, label="kto")
    if stage.run.finished:
        return stage.run.finished
    count = len(stage.data.train)
    good = int(stage.data.train.labels().sum())
    objective = KTOObjective(config.beta, _weights(config, good, count - good))
    # A prompt with another row's answer may be longer than any row.
    longest = stage.data.longest
    limit = min(2 * longest, stage.max_length, max(stage.source.context, longest))
    partner = partners(stage.plan, count, len(stage.eval_rows), config.data_seed)

    def mismatched_at(index: int) -> Row:
        return mismatched(stage.row_at(index), stage.row_at(partner[index]), limit)

    trained = stage.load("model", limit)
    reference = stage.reference_log_probs(trained, objective, stage.row_at)
    kl_reference = stage.reference_log_probs(trained, objective, mismatched_at, is_trained=False)

    def row_at(index: int) -> Row:
        for_kl = mismatched_at(index) | {"reference": kl_reference[index]}
        return stage.row_at(index) | {"reference": reference[index], "mismatched": for_kl}

    learner = KTOLearner(trained, objective, config)
    held_out = [row_at(count + place) for place in range(len(stage.eval_rows))]
    with stage.run.running({"model": trained}):
        summary = stage.fit(trained, objective, lambda: learner.evaluate(held_out), row_at, learner.step)
        summary |= {"desirable_rows": good, "undesirable_rows": count - good}
        summary |= {f"{label}_weight": weight for label, weight in objective.weights._asdict().items()}
        if after := summary["after"]:
            accuracy = after.get("eval_accuracy")
            ranked = "" if accuracy is None else f"a good one gained more than a bad one in {accuracy:.1%}; "
            losses = f"loss {summary['before']['eval_loss']:.3f} -> {after['eval_loss']:.3f}"
            logger.info("  on %d held-out answers, %s%s", len(held_out), ranked, losses)
        stage.finish(trained, summary)
    return summary


def _weights(config: KTOConfig, good: int, bad: int) -> KTOWeights:
    """Those that were given, with 1 for the other; else those that balance so many good and bad answers."""
    given = {"desirable": config.desirable_weight, "undesirable": config.undesirable_weight}
    for (label, weight), rows in zip(given.items(), (good, bad), strict=True):
        if weight and not rows:
            raise UserError(f"--{label}_weight has no effect, as no training row is {label}. Check the labels.")
    balanced = KTOWeights.balancing(good, bad)
    weights = KTOWeights(*(weight or 1.0 for weight in given.values())) if any(given.values()) else balanced
    logger.info("  %s good and %s bad answers, with weights of %.3g and %.3g", f"{good:,}", f"{bad:,}", *weights)
    if not (good and bad):
        logger.warning("All training rows have the same label, so nothing pulls the other way. Check the labels.")
    elif not weights.balance(good, bad):
        logger.warning(
            "With these weights one label outweighs the other. Without the two flags, they would be %.3g and %.3g.",
            *balanced,
        )
    return weights
