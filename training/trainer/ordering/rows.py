"""--data_order d3: scores each row from its training pass, and puts off those that harm the rest or the target.

A row is put off in one of two ways. A forecast does it before the row's pass, for nothing. A veto does it between the
forward and the backward pass, and so costs a second pass later; only a reward model's rows show enough by then.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor

from d3 import D3Config
from d3.rows.calibration import temperature_scaling
from d3.rows.forecast import excess_conflict, labelled_content
from d3.rows.schedule import RowSchedule, Step, catch_up_steps
from d3.rows.sketches import Whitener, coherence
from d3.rows.window import RowScores
from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
from training.models.overriding import overriding
from training.models.wrappers import ScalarModel
from training.objectives.language import SFTObjective
from training.objectives.reward import longer_side
from training.trainer.loop import Metrics, StepPlan
from training.trainer.ordering.sketching import Sketched, Sketcher
from training.trainer.ordering.taps import PLACE, signed_answers
from training.trainer.ordering.veto import Vetoes, pair_content
from training.trainer.step import Objective, Observer

logger = logging.getLogger(__name__)

Row = dict[str, Any]

IS_LATE = "is_late"  # a key of each row: whether it was put off until this step
_FILE = "window.safetensors"
_USUAL_ROWS = 512  # in the window
_FEWEST_ROWS = 64
_MOST_ROWS = 2048
_ROWS_BETWEEN_REVIEWS = 32  # at least
_STEPS_BETWEEN_REVIEWS = 4
_RELIABLE = 0.5  # a target that is less so vetoes nothing
_TOKENS_PER_TARGET_TOKEN = 24  # between two passes of the target, once the run has settled
_MOST_MARGINS = 1024


@dataclass
class _Counts:
    steps: int = 0
    rows: int = 0  # not counting late ones
    tokens: int = 0  # of those
    tokens_at_target: int = 0  # when it was last sketched


class RowOrder:
    """Iterating gives each step's rows, and `step` must follow each. All ranks do both together."""

    def __init__(
        self,
        plan: StepPlan,
        rows_of: Callable[[list[int]], list[Row]],
        target: list[Row],
        model: TrainedModel[Any],
        objective: Objective[Any],
        settings: SupervisedSettings,
        pass_tokens: int,
    ) -> None:
        """Memory was planned for passes of `pass_tokens`, which rows that have moved must not exceed."""
        self._plan = plan
        self._rows_of = rows_of
        # Its even and odd rows are compared, so each half needs both of KTO's labels.
        self._target_rows = sorted(target, key=lambda row: row.get("label", 0))
        self._model = model.model
        self._pass_tokens = min(pass_tokens, model.model.tokens_per_pass)
        self._ranks = model.ranks
        self._objective = objective
        self._batch_size = settings.per_device_train_batch_size
        # SFT's rows have no label that the others could outvote.
        self._has_graph = bool(target) or not isinstance(objective, SFTObjective)
        wanted = settings.d3_window * plan.batch_size if settings.d3_window else _USUAL_ROWS
        self._stretch = max(_ROWS_BETWEEN_REVIEWS // plan.batch_size, _STEPS_BETWEEN_REVIEWS)
        self._stretch = min(self._stretch, settings.d3_window or self._stretch)
        capacity = max(min(wanted, _MOST_ROWS), _FEWEST_ROWS, self._stretch * plan.batch_size)
        rates = model.rate_factors(plan.steps)
        self._vetoes = Vetoes(rates) if isinstance(model.model, ScalarModel) else None
        catch_ups = catch_up_steps(plan, rates, capacity // plan.batch_size)
        self._schedule = RowSchedule(plan, catch_ups, self._stretch)
        self._sketcher = Sketcher(model, objective, settings.d3_sketch_dim or D3Config.sketch_dim, settings.seed)
        self._counts = _Counts()
        self._scores = RowScores(plan.rows, capacity)
        self._deferred = torch.zeros(plan.rows, dtype=torch.bool)
        self._margins = torch.zeros(0)
        self._upcoming: dict[int, tuple[Tensor, int]] = {}  # features and kinds of the last forecast's rows
        self._current: Step
        moved = "conflict with the target" if target else "are outvoted" if self._vetoes else None
        outcome = f"puts off rows that {moved}" if moved else "lists suspect rows; only --d3_target would move any"
        window = f", in a window of {capacity:,} rows" * self._has_graph
        logger.info("  order: d3, which %s%s", outcome, window)

    def __iter__(self) -> Iterator[list[int]]:
        while self._counts.steps < self._plan.steps:
            if self._counts.steps % self._stretch == 0:
                self._review()
            self._current = self._schedule.next_step(self._foresee if self._target_rows else None)
            yield self._current.rows

    def step(self, rows: list[Row], take_step: Callable[[list[Row], Observer], Metrics]) -> Metrics:
        """`take_step` on the rows that were last given. Its metrics get the number of rows that were put off."""
        step = self._current
        counts = self._counts
        tap = self._sketcher.tap
        fresh = len(rows) - len(step.late)
        marked = [{**row, PLACE: place, IS_LATE: place >= fresh} for place, row in enumerate(rows)]
        if self._vetoes and self._scores.direction and not step.catches_up:
            tap.veto = self._vetoes.rule(marked, self._scores.direction)
        limit = self._pass_tokens if step.late or self._target_rows else self._model.tokens_per_pass
        with overriding(self._model, "tokens_per_pass", limit):
            metrics = take_step(marked, tap.watching)
        tap.veto = None
        found = self._sketcher.of_passes(len(rows), updates_whitener=not step.late)
        indexes = torch.tensor(step.rows)
        tokens = torch.tensor(list(map(self._objective.tokens, rows)))
        self._remember(rows, indexes, found, fresh)
        vetoed = indexes[found.vetoed].tolist()
        self._schedule.put_off(vetoed)
        self._deferred[vetoed + step.foreseen] = True
        counts.steps += 1
        counts.rows += fresh
        counts.tokens += (own_tokens := int(tokens[:fresh].sum()))
        if self._vetoes:
            passed = int(metrics["tokens"]) - int(tokens[fresh:].sum())
            self._vetoes.count(own_tokens, passed, int(tokens[found.vetoed].sum()))
        return metrics | {"deferred": len(vetoed) + len(step.foreseen), "late_rows": len(step.late)}

    def calibration(self, gain: float) -> float:
        """A factor on a reward model's log-odds, which are `gain` times its margins. It is 1 if no row has moved."""
        return temperature_scaling(gain * self._margins) if self._deferred.any() else 1.0

    def finish(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """By row: its conflict, or NaN if no step took it, and whether it was put off."""
        if self._scores.target is None:  # a run may be shorter than a stretch
            self._sketch_target()
        if self._scores.window:
            self._scores.review()
        logger.info("  D3 put off %s rows", f"{int(self._deferred.sum()):,}")
        return self._scores.scores.numpy(), self._deferred.numpy()

    def save_state(self, folder: Path) -> dict[str, Any]:
        account, of_vetoes = self._vetoes.state() if self._vetoes else ({}, {})
        if self._ranks.is_main:
            whitener = self._sketcher.tap.whitener
            tensors = {"deferred": self._deferred, "margins": self._margins} | self._scores.state_dict() | of_vetoes
            tensors |= {"moments": whitener.moments} if whitener else {}
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / _FILE)
        return {"schedule": self._schedule.state_dict(), "counts": asdict(self._counts), "vetoes": account}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self._counts = _Counts(**state["counts"])
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / _FILE).items()}
        if len(tensors["deferred"]) != self._plan.rows:  # mended rows have other numbers, so they are judged anew
            self._schedule.load_state_dict(state["schedule"] | {"ready": [], "waiting": []})
            return
        self._schedule.load_state_dict(state["schedule"])
        self._scores.load_state_dict(tensors)
        self._deferred = tensors["deferred"]
        self._margins = tensors["margins"]
        if self._vetoes:
            self._vetoes.restore(state["vetoes"], tensors)
        if "moments" in tensors:
            self._sketcher.tap.whitener = Whitener(tensors["moments"])

    def _remember(self, rows: list[Row], indexes: Tensor, found: Sketched, fresh: int) -> None:
        """Only the first `fresh` rows join the window: the others were put off, and would tip its vote."""
        is_known = found.sketches.isfinite().all(dim=1) & found.sketches.any(dim=1) & found.margins.isfinite()
        scores = self._scores
        if not self._has_graph:
            scores.record(indexes[is_known], coherence(found.sketches[is_known], found.counts[is_known]))
            return
        is_fresh = torch.arange(len(rows)) < fresh
        if scores.direction and (is_late := is_known & ~is_fresh).any():
            scores.record(indexes[is_late], scores.direction.conflict(found.sketches[is_late]))
        places = (is_known & is_fresh).nonzero().flatten().tolist()
        if not places:
            return
        features = torch.stack([self._features_of(rows[at]) for at in places])
        scores.add(indexes[places], found.sketches[places], features, torch.tensor([_kind(rows[at]) for at in places]))
        # Of the run's second half at most, as the model was another before.
        kept = max(1, min(_MOST_MARGINS, self._counts.rows // 2))
        self._margins = torch.cat([self._margins, found.margins[places]])[-kept:]

    def _review(self) -> None:
        counts = self._counts
        scores = self._scores
        if not scores.window:
            return
        cost = sum(map(self._objective.tokens, self._target_rows))
        # Gradients change fastest at the start.
        wait = min(max(3 * counts.tokens_at_target, 4 * cost), _TOKENS_PER_TARGET_TOKEN * cost)
        if scores.target is None or counts.tokens >= counts.tokens_at_target + wait:
            self._sketch_target()
        conflict = scores.review()
        if self._vetoes:
            trusts_target = scores.reliability() > _RELIABLE if self._target_rows else None
            self._vetoes.review(scores.window, conflict, trusts_target)

    def _sketch_target(self) -> None:
        if self._target_rows:
            sketches = self._sketcher.of_target(self._target_rows, self._batch_size)
            if (is_finite := sketches.isfinite().all(dim=1)).any():
                self._scores.target = sketches[is_finite]
            self._counts.tokens_at_target = self._counts.tokens

    def _features_of(self, row: Row) -> Tensor:
        if self._target_rows:
            return labelled_content(self._objective.sequences(row), signed_answers(row))
        return pair_content(row) if self._vetoes else torch.zeros(0)

    def _foresee(self, indexes: list[int]) -> list[float]:
        """Rank 0 decides: machines may round differently, and ranks that disagreed would train on other rows."""
        return self._ranks.merge({"excess": self._excess(indexes)} if self._ranks.is_main else {})["excess"].tolist()

    def _excess(self, indexes: list[int]) -> Tensor:
        if not (forecast := self._scores.forecast()):
            return torch.zeros(len(indexes))
        new = [index for index in indexes if index not in self._upcoming]
        described = ((self._features_of(row), _kind(row)) for row in self._rows_of(new))
        known = self._upcoming | dict(zip(new, described, strict=True))
        self._upcoming = {index: known[index] for index in indexes}
        features, kinds = zip(*(known[index] for index in indexes), strict=True)
        return excess_conflict(forecast, torch.stack(features), torch.tensor(kinds), self._scores.reliability())


def _kind(row: Row) -> int:
    """KTO's label, or which answer of a pair is longer. Putting rows off must not change the kinds' proportions."""
    return longer_side(row) if "chosen" in row else int(row.get("label", 0))
