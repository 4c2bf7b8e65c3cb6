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
from d3.rows.forecast import Forecast, excess_conflict, labelled_content
from d3.rows.graph import Direction
from d3.rows.schedule import RowSchedule, Step, catch_up_steps
from d3.rows.sketches import Whitener, coherence
from d3.rows.window import Window
from training.config.run import SupervisedSettings
from training.engine.trained_model import TrainedModel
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
_MOST_ROWS = 2048
_ROWS_BETWEEN_REVIEWS = 32  # at least
_STEPS_BETWEEN_REVIEWS = 4
_RELIABLE = 0.5  # a target that is less so vetoes nothing
_FEWEST_FOR_A_FORECAST = 16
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
    ) -> None:
        self._plan = plan
        self._rows_of = rows_of
        self._target_rows = target
        self._ranks = model.ranks
        self._objective = objective
        self._batch_size = settings.per_device_train_batch_size
        # SFT's rows have no label that the others could outvote.
        self._has_graph = bool(target) or not isinstance(objective, SFTObjective)
        wanted = settings.d3_window * plan.batch_size if settings.d3_window else _USUAL_ROWS
        self._stretch = max(_ROWS_BETWEEN_REVIEWS // plan.batch_size, _STEPS_BETWEEN_REVIEWS)
        self._stretch = min(self._stretch, settings.d3_window or self._stretch)
        self._capacity = max(min(wanted, _MOST_ROWS), self._stretch * plan.batch_size)
        rates = model.rate_factors(plan.steps)
        self._vetoes = Vetoes(rates) if isinstance(model.model, ScalarModel) else None
        catch_ups = catch_up_steps(plan, rates, self._capacity // plan.batch_size)
        self._schedule = RowSchedule(plan, catch_ups, self._stretch)
        self._sketcher = Sketcher(model, objective, settings.d3_sketch_dim or D3Config.sketch_dim, settings.seed)
        self._counts = _Counts()
        self._conflict = torch.full((plan.rows,), torch.nan)
        self._deferred = torch.zeros(plan.rows, dtype=torch.bool)
        self._margins = torch.zeros(0)
        self._window: Window | None = None
        self._target: Tensor | None = None
        self._direction: Direction | None = None
        self._upcoming: dict[int, tuple[Tensor, int]] = {}  # features and kinds of the last forecast's rows
        self._current: Step
        moved = "conflict with the target" if target else "are outvoted" if self._vetoes else None
        outcome = f"puts off rows that {moved}" if moved else "lists suspect rows; only --d3_target would move any"
        window = f", in a window of {self._capacity:,} rows" * self._has_graph
        logger.info("  order: d3, which %s%s", outcome, window)

    def __iter__(self) -> Iterator[list[int]]:
        while self._counts.steps < self._plan.steps:
            if self._counts.steps % self._stretch == 0:
                self._review()
            self._current = self._schedule.next_step(self._foresee if self._target is not None else None)
            yield self._current.rows

    def step(self, rows: list[Row], take_step: Callable[[list[Row], Observer], Metrics]) -> Metrics:
        """`take_step` on the rows that were last given. Its metrics get the number of rows that were put off."""
        step = self._current
        counts = self._counts
        tap = self._sketcher.tap
        fresh = len(rows) - len(step.late)
        marked = [{**row, PLACE: place, IS_LATE: place >= fresh} for place, row in enumerate(rows)]
        if self._vetoes and self._direction and not step.catches_up:
            tap.veto = self._vetoes.rule(marked, self._direction)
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
        if self._target is None:  # a run may be shorter than a stretch
            self._sketch_target()
        if self._window:
            self._score_window()
        logger.info("  D3 put off %s rows", f"{int(self._deferred.sum()):,}")
        return self._conflict.numpy(), self._deferred.numpy()

    def save_state(self, folder: Path) -> dict[str, Any]:
        account, of_vetoes = self._vetoes.state() if self._vetoes else ({}, {})
        if self._ranks.is_main:
            whitener = self._sketcher.tap.whitener
            tensors = {"scores": self._conflict, "deferred": self._deferred, "margins": self._margins} | of_vetoes
            tensors |= self._window._asdict() if self._window else {}
            tensors |= vars(self._direction) if self._direction else {}
            tensors |= {"moments": whitener.moments} if whitener else {}
            tensors |= {} if self._target is None else {"target": self._target}
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / _FILE)
        return {"schedule": self._schedule.state_dict(), "counts": asdict(self._counts), "vetoes": account}

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        self._schedule.load_state_dict(state["schedule"])
        self._counts = _Counts(**state["counts"])
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / _FILE).items()}
        self._conflict = tensors["scores"]
        self._deferred = tensors["deferred"]
        self._margins = tensors["margins"]
        self._target = tensors.get("target")
        if self._vetoes:
            self._vetoes.restore(state["vetoes"], tensors)
        if "indexes" in tensors:
            self._window = Window(*(tensors[name] for name in Window._fields))
        if "total" in tensors:
            self._direction = Direction(tensors["scales"], tensors["total"])
        if "moments" in tensors:
            self._sketcher.tap.whitener = Whitener(tensors["moments"])

    def _remember(self, rows: list[Row], indexes: Tensor, found: Sketched, fresh: int) -> None:
        """Only the first `fresh` rows join the window: the others were put off, and would tip its vote."""
        is_known = found.sketches.isfinite().all(dim=1) & found.sketches.any(dim=1) & found.margins.isfinite()
        # Only its first epoch scores a row: a wrong label that has been learnt no longer conflicts.
        is_new = self._conflict[indexes].isnan()
        if not self._has_graph:
            unscored = is_known & is_new
            self._conflict[indexes[unscored]] = coherence(found.sketches[unscored], found.counts[unscored])
            return
        is_fresh = torch.arange(len(rows)) < fresh
        if self._direction and (unscored := is_known & is_new & ~is_fresh).any():
            self._conflict[indexes[unscored]] = self._direction.conflict(found.sketches[unscored])
        places = (is_known & is_fresh).nonzero().flatten().tolist()
        if not places:
            return
        new = Window(
            indexes[places],
            found.sketches[places],
            torch.stack([self._features_of(rows[at]) for at in places]),
            torch.tensor([_kind(rows[at]) for at in places]),
            torch.full((len(places),), torch.nan),
            is_new[places],
        )
        self._window = self._window.extended(new, self._capacity) if self._window else new
        # Of the run's second half at most, as the model was another before.
        kept = max(1, min(_MOST_MARGINS, self._counts.rows // 2))
        self._margins = torch.cat([self._margins, found.margins[places]])[-kept:]

    def _review(self) -> None:
        counts = self._counts
        if not self._window:
            return
        cost = sum(map(self._objective.tokens, self._target_rows))
        # Gradients change fastest at the start.
        wait = min(max(3 * counts.tokens_at_target, 4 * cost), _TOKENS_PER_TARGET_TOKEN * cost)
        if self._target is None or counts.tokens >= counts.tokens_at_target + wait:
            self._sketch_target()
        conflict = self._score_window()
        if self._vetoes:
            trusts_target = self._reliability() > _RELIABLE if self._target_rows else None
            self._vetoes.review(self._window, conflict, trusts_target)

    def _reliability(self) -> float:
        if not (self._window and self._direction) or self._target is None:
            return 0.0
        return self._direction.reliability(self._window.sketches, self._target)

    def _sketch_target(self) -> None:
        if self._target_rows:
            sketches = self._sketcher.of_target(self._target_rows, self._batch_size)
            if (is_finite := sketches.isfinite().all(dim=1)).any():
                self._target = sketches[is_finite]
            self._counts.tokens_at_target = self._counts.tokens

    def _score_window(self) -> Tensor:
        """Returns each row's conflict as of now. What is kept of it is of the row's own time, as gradients drift."""
        window = self._window
        assert window
        self._direction = Direction.of(window.sketches, self._target)
        conflict = self._direction.conflict(window.sketches, are_included=self._target is None)
        is_open = window.conflict.isnan()
        if self._target is None:  # until it is past the middle, so that later rows get a vote too
            is_open[-self._capacity // 2 :] = True
        window.conflict[is_open] = conflict[is_open]
        self._conflict[window.indexes[is_open & window.is_new]] = conflict[is_open & window.is_new]
        return conflict

    def _features_of(self, row: Row) -> Tensor:
        if self._target_rows:
            return labelled_content(self._objective.sequences(row), signed_answers(row))
        return pair_content(row) if self._vetoes else torch.zeros(0)

    def _foresee(self, indexes: list[int]) -> list[float]:
        """Rank 0 decides: machines may round differently, and ranks that disagreed would train on other rows."""
        return self._ranks.merge({"excess": self._excess(indexes)} if self._ranks.is_main else {})["excess"].tolist()

    def _excess(self, indexes: list[int]) -> Tensor:
        window = self._window
        if not window or window.conflict.isfinite().sum() < _FEWEST_FOR_A_FORECAST:
            return torch.zeros(len(indexes))
        new = [index for index in indexes if index not in self._upcoming]
        described = ((self._features_of(row), _kind(row)) for row in self._rows_of(new))
        known = self._upcoming | dict(zip(new, described, strict=True))
        self._upcoming = {index: known[index] for index in indexes}
        features, kinds = zip(*(known[index] for index in indexes), strict=True)
        is_scored = window.conflict.isfinite()
        forecast = Forecast.of(window.features[is_scored], window.conflict[is_scored])
        return excess_conflict(forecast, torch.stack(features), torch.tensor(kinds), self._reliability())


def _kind(row: Row) -> int:
    """KTO's label, or which answer of a pair is longer. Putting rows off must not change the kinds' proportions."""
    return longer_side(row) if "chosen" in row else int(row.get("label", 0))
