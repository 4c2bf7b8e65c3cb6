"""Which of a reward model's pairs stay out of their backward pass. Each costs a second pass, so there is a budget."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from d3.rows.forecast import Forecast, content
from d3.rows.graph import Direction, has_clear_majority, veto_thresholds
from d3.rows.window import Window
from training.objectives.preference import Row
from training.objectives.reward import longer_side
from training.trainer.ordering.taps import PLACE, Veto

_BUDGET = 1 / 8  # of the run's tokens
_MOST_VETOED = 1 / 4  # of a step's rows, on average
_WORTH_A_VETO = 0.15  # of the peak rate
_MINORITY_LEAD = 0.25  # by which its rows are more often outvoted than all rows


def pair_content(row: Row) -> Tensor:
    return content([row["chosen"], row["rejected"][row["prompt_length"] :]])


@dataclass
class _Account:
    steps: int = 0
    tokens: int = 0  # of the pairs, at their first pass
    passed_tokens: int = 0  # the same, with their negatives
    vetoed_tokens: int = 0
    thresholds: list[float] | None = None  # None while nothing is vetoed


class Vetoes:
    def __init__(self, rates: Sequence[float]) -> None:
        """`rates` has each step's learning rate."""
        worth = _WORTH_A_VETO * max(rates)
        self._steps = len(rates)
        self._last_step = max(step for step, rate in enumerate(rates) if rate >= worth)
        self._account = _Account()
        self._outvoted: Forecast | None = None

    def review(self, window: Window, conflict: Tensor, trusts_target: bool | None) -> None:
        """Sets the rule for the next steps, which share what is left of the budget. None stands for no target."""
        account = self._account
        had_majority = account.thresholds is not None
        account.thresholds = self._outvoted = None
        is_clear = has_clear_majority(conflict, window.kinds, had_majority) if trusts_target is None else trusts_target
        if not (is_clear and self._may_veto()):
            return
        share = min(_MOST_VETOED, self._left() * self._steps / (self._last_step + 1 - account.steps))
        account.thresholds = veto_thresholds(conflict, window.kinds, share)
        if trusts_target is None:
            self._outvoted = Forecast.of(window.features, (conflict > 0).float())

    def rule(self, rows: Sequence[Row], direction: Direction) -> Veto | None:
        """For the step of these rows. It is fixed before their passes, so it does not depend on how they are cut up."""
        thresholds = self._account.thresholds
        if not (thresholds and self._may_veto()):
            return None
        limits = torch.tensor([thresholds[1 + longer_side(row)] for row in rows])
        if outvoted := self._outvoted:
            # Rows of a kind that is outvoted as a whole, such as refusals among helpful answers, are no mistakes.
            limits[outvoted(torch.stack(list(map(pair_content, rows)))) > outvoted.mean + _MINORITY_LEAD] = torch.inf
        return lambda own, sketches: direction.conflict(sketches) > limits[[row[PLACE] for row in own]].to(sketches)

    def count(self, tokens: int, passed_tokens: int, vetoed_tokens: int) -> None:
        """After each step, without its late rows."""
        account = self._account
        account.steps += 1
        account.tokens += tokens
        account.passed_tokens += passed_tokens
        account.vetoed_tokens += vetoed_tokens

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What JSON can hold, and the rest."""
        return asdict(self._account), self._outvoted._asdict() if self._outvoted else {}

    def restore(self, account: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._account = _Account(**account)
        self._outvoted = Forecast(*(tensors[name] for name in Forecast._fields)) if "weights" in tensors else None

    def _may_veto(self) -> bool:
        return self._account.steps <= self._last_step and self._left() > 0

    def _left(self) -> float:
        """As a share of the whole run's rows."""
        account = self._account
        return (_BUDGET * account.passed_tokens - account.steps / self._steps * account.vetoed_tokens) / account.tokens
