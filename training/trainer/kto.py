"""A step and an evaluation of KTO. Its reference point is the KL of a whole global batch, however that is cut up.

The KL is estimated on mismatched rows: each prompt with the answer of another row, its partner.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.models.wrappers import LanguageModel
from training.objectives.preference import TIE_DECIMALS, KTOObjective, Labelled
from training.trainer.loop import Metrics
from training.trainer.step import Observer, optimizer_step, passes_by_replica, unobserved


def partners(steps: Iterable[list[int]], training_rows: int, held_out_rows: int, data_seed: int) -> list[int]:
    """By row, the held-out ones last: the row before it in the first batch that has it, as in TRL.

    A row keeps its partner in later epochs, so that their reference log-prob is computed once.
    """
    # In a file's order, neighbours often share their prompt.
    held_out = (training_rows + np.random.default_rng(abs(data_seed)).permutation(held_out_rows)).tolist()
    found = [-1] * (training_rows + held_out_rows)
    previous = training_rows - 1
    for batch in filter(None, [*steps, held_out]):
        before = [batch[-1] if len(batch) > 1 else previous, *batch[:-1]]
        for index, partner in zip(batch, before, strict=True):
            if found[index] < 0:
                found[index] = partner
        previous = batch[-1]
    return found


def mismatched(row: Labelled, partner: Labelled, max_length: int) -> dict[str, Any]:
    """The row's prompt, with as much of its partner's answer as fits."""
    return {"prompt": row["prompt"], "answer": partner["answer"][: max_length - len(row["prompt"])]}


@dataclass(frozen=True)
class KTOLearner:
    """Each row that it is given has its "reference", and its "mismatched" row with that one's own."""

    model: TrainedModel[LanguageModel]
    objective: KTOObjective
    settings: SupervisedSettings

    def step(self, rows: Sequence[Labelled], observer: Observer = unobserved) -> Metrics:
        """Train on one global batch, which every rank passes whole."""
        objective = self._objective_for(rows)
        means = optimizer_step(self.model, objective, rows, self.settings.per_device_train_batch_size, observer)
        return _by_label(means, rows) | {"kl": objective.kl}

    def evaluate(self, rows: Sequence[Labelled]) -> Metrics:
        """The figures of a step, and how well the implicit rewards rank good answers above bad ones."""
        objective = self._objective_for(rows)
        log_ratios = self._log_ratios(rows)
        means = {name: float(total) / len(rows) for name, total in objective.sums_of(log_ratios, rows).items()}
        metrics = _by_label(means, rows) | {"kl": objective.kl}
        rewards = (objective.beta * log_ratios).round(decimals=TIE_DECIMALS)
        labels = torch.tensor([row["label"] for row in rows])
        by_prompt = defaultdict(list)
        for place, row in enumerate(rows):
            by_prompt[row["prompt"].numpy().tobytes()].append(place)
        for name, groups in (("accuracy", [list(range(len(rows)))]), ("pair_accuracy", list(by_prompt.values()))):
            if couples := sum(int(labels[group].sum() * (~labels[group]).sum()) for group in groups):
                metrics[name] = sum(_wins(rewards[group], labels[group]) for group in groups) / couples
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _objective_for(self, rows: Sequence[Labelled]) -> KTOObjective:
        kl = self._log_ratios([row["mismatched"] for row in rows]).mean().clamp(min=0)
        return replace(self.objective, kl=float(kl))

    @torch.no_grad()
    def _log_ratios(self, rows: Sequence[Labelled]) -> Tensor:
        """[rows], on every rank. The passes are those that gave the reference log-probs."""
        ranks = self.model.ranks
        tokens = list(map(self.objective.tokens, rows))
        values = torch.zeros(len(rows), dtype=torch.float64)
        for places in passes_by_replica(self.model, tokens, self.settings.per_device_eval_batch_size)[ranks.replica]:
            # ZeRO needs every rank in every pass, so a rank without rows runs the shortest one for nothing.
            found = self.objective.log_ratios(self.model, [rows[at] for at in places or [tokens.index(min(tokens))]])
            values[places] = found[: len(places)].to(values)
        return ranks.total(values).cpu()


def _by_label(means: Metrics, rows: Sequence[Labelled]) -> Metrics:
    """A reward's mean over all rows becomes one over the rows with its label, and is left out if there are none."""
    good = sum(row["label"] for row in rows)
    metrics = dict(means)
    for name, count in (("chosen_reward", good), ("rejected_reward", len(rows) - good)):
        total = metrics.pop(name) * len(rows)
        if count:
            metrics[name] = total / count
    if 0 < good < len(rows):
        metrics["margin"] = metrics["chosen_reward"] - metrics["rejected_reward"]
    return metrics


def _wins(rewards: Tensor, labels: Tensor) -> float:
    """Among all couples of a good and a bad answer, those in which the good has the higher reward. A tie is half."""
    bad = rewards[~labels].sort().values
    return sum(float(torch.searchsorted(bad, rewards[labels], right=right).sum()) for right in (False, True)) / 2
