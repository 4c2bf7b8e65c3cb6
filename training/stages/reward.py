"""Stage 2: the reward model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from data_utils.batching import last_token, pack
from data_utils.phases.splits import Phase
from training.config.commands import RewardConfig
from training.engine.rendezvous import all_ranks_or_none
from training.engine.trained_model import TrainedModel
from training.evaluation.audit import Groups, audit_tokens, log_audit
from training.folders.layout import AUDIT
from training.models.wrappers import ScalarModel
from training.objectives.preference import RewardObjective
from training.reporting.intervals import share_above_zero, wilson_interval
from training.stages.supervised import DEFAULT_EVAL_ROWS, SupervisedStage
from training.trainer.data.phase_data import sample_rows

_ROOM_FOR_PROBES = 128  # tokens beyond the longest pair: few, since the stage's memory was planned for that pair


@all_ranks_or_none()
def run_reward(config: RewardConfig, batch_replicas: int | None = None) -> dict[str, Any]:
    """Train, save the model to `config.output_dir`, and return the summary. `batch_replicas` is the pipeline's."""
    stage = SupervisedStage(config, Phase.REWARD, batch_replicas)
    objective = RewardObjective()
    if stage.run.finished:
        return stage.run.finished
    trained = stage.load("reward model")
    with stage.run.running({"model": trained}):
        summary = stage.fit(trained, objective)
        final = summary["after"]
        if not final:
            rows = sample_rows(stage.data.train, config.data_seed, config.max_eval_rows or DEFAULT_EVAL_ROWS)
            final = stage.evaluate(trained, objective, rows)
        # The loss fixes only differences of scores, so their level is arbitrary until it is centred.
        summary["score_offset"] = final["eval_score"]
        trained.model.offset.fill_(final["eval_score"])
        if stage.eval_rows:
            summary["accuracy_interval"] = list(wilson_interval(final["eval_accuracy"], len(stage.eval_rows)))
            margins = (len(row["chosen"]) - len(row["rejected"]) for row in stage.eval_rows)
            summary["longer_answer_accuracy"] = share_above_zero(margins)
            _audit(stage, trained, config)
        stage.finish(trained, summary)
    return summary


def _audit(stage: SupervisedStage, trained: TrainedModel[ScalarModel], config: RewardConfig) -> None:
    source = stage.source
    limit = int(min(stage.max_length, source.position_limit, stage.data.longest + _ROOM_FOR_PROBES))
    score = partial(_scores, trained, config.per_device_eval_batch_size)
    if found := audit_tokens(stage.eval_rows, stage.chat_format, limit, score):
        log_audit(found, "held-out ")
        stage.run.folder.record(AUDIT, found)
        for warning in found["warnings"]:
            stage.run.warn(warning["kind"], warning["message"])


@torch.no_grad()
def _scores(trained: TrainedModel[ScalarModel], batch_size: int, groups: Groups) -> list[list[float]]:
    """Each replica scores its share, and every rank gets all the scores."""
    ranks = trained.ranks
    scores: dict[str, Tensor] = {}
    own = sorted(range(len(groups)), key=lambda at: -max(map(len, groups[at])))[ranks.replica :: ranks.replicas]
    with trained.weights.reading() as model:
        while own:
            size = max(1, 2 * batch_size // max(len(groups[at]) for at in own[:batch_size]))  # as many as in evaluation
            batch = own[:size]
            del own[:size]
            flat = model(pack([[last_token(ids) for ids in groups[at]] for at in batch])).cpu()
            scores.update(zip(map(str, batch), flat.split([len(groups[at]) for at in batch]), strict=True))
    merged = ranks.merge(scores)
    return [merged[str(at)].tolist() for at in range(len(groups))]
