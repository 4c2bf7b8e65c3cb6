"""Reorders a stream of batches, window by window, from the weights as they are when each window starts."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from d3 import solvers
from d3.config import D3Config
from d3.influence import Measured, WindowProbe, advantage_matrix, stacked
from d3.probe import Loss, Probe

logger = logging.getLogger(__name__)

STATE_VERSION = 1
Batch = TypeVar("Batch")
Merge = Callable[[dict[str, Tensor]], dict[str, Tensor]]


@dataclass(frozen=True)
class Window:
    """One solved window. Indexes count its batches as they came."""

    start: int  # the batches that came before it
    order: list[int]
    advantage: solvers.Matrix  # all 0 if a probe was not finite
    finite: bool
    cost_before: float
    cost_after: float
    cyclic_share: float
    seconds: float


class D3Scheduler:
    """docs/d3.md has an example, and what `loss`, `parameters` and `merge` must be."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        config: D3Config | None = None,
        *,
        parameters: Iterable[nn.Parameter] | None = None,
        on_window: Callable[[Window], None] | None = None,
        rank: int = 0,
        world_size: int = 1,
        merge: Merge | None = None,
    ) -> None:
        if not 0 <= rank < world_size or (world_size > 1 and merge is None):
            raise ValueError("Several ranks need a `merge` function, and `rank` must be below `world_size`.")
        self.config = config or D3Config()
        self._probe = Probe(model, loss, parameters)
        self._on_window = on_window
        self._rank = rank
        self._world_size = world_size
        self._merge = merge or (lambda tensors: tensors)
        self._windows = 0  # solved so far, over all passes
        # The window in progress.
        self._start = self._done = 0
        self._order: list[int] = []

    def reorder(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields every batch once. After a break or `load_state_dict`, give it the same batches from their start."""
        remaining = islice(batches, self._start, None)
        while window := list(islice(remaining, self.config.window)):
            if not self._order:
                self._order = self.solve(window).order
            elif len(window) != len(self._order):
                raise ValueError(f"The unfinished window had {len(self._order)} batches, and now has {len(window)}.")
            while self._done < len(window):
                self._done += 1
                yield window[self._order[self._done - 1]]
            self._start += len(window)
            self._order = []
            self._done = 0
        if self._order:
            raise ValueError("The batches end before the unfinished window. Give the same ones, from their start.")
        self._start = 0

    def solve(self, batches: Sequence[Any]) -> Window:
        """Probes and orders one window. All ranks call it together, with the same batches."""
        started = time.perf_counter()
        size = len(batches)
        measured = self._measure(batches) if size > 1 else [{}] * size
        advantage = advantage_matrix(measured, self.config.gamma).numpy()
        probes = (each for row in measured for each in row.values())
        finite = bool(np.isfinite(advantage).all()) and all(each.isfinite().all() for each in probes)
        order = list(range(size))
        if not finite:
            logger.warning(
                "A D3 probe was not finite, so the %d batches after batch %d keep their order.", size, self._start
            )
            advantage = np.zeros((size, size))
        elif size > 1:
            # Rank 0 decides: machines may round differently, and ranks that disagreed would train on other batches.
            own = {"order": torch.tensor(self._solved(advantage, measured))} if self._rank == 0 else {}
            order = self._merge(own)["order"].tolist()
        before = solvers.violation_cost(advantage, range(size))
        after = solvers.violation_cost(advantage, order)
        cycles = solvers.cyclic_share(advantage)
        window = Window(self._start, order, advantage, finite, before, after, cycles, time.perf_counter() - started)
        self._windows += 1
        if self._on_window:
            self._on_window(window)
        return window

    def state_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold. A batch counts as done once it has been yielded."""
        position = {"windows": self._windows, "start": self._start, "order": list(self._order), "done": self._done}
        return {"format_version": STATE_VERSION, "config": asdict(self.config), **position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict`, which must have the same config."""
        if (version := state.get("format_version")) != STATE_VERSION:
            raise ValueError(f"This D3 state has format version {version}; this release reads {STATE_VERSION}.")
        for name, value in state["config"].items():
            if getattr(self.config, name) != value:
                raise ValueError(f"This D3 state was saved with {name}={value}, not {getattr(self.config, name)}.")
        self._windows = state["windows"]
        self._start = state["start"]
        self._done = state["done"]
        self._order = list(state["order"])

    def _measure(self, batches: Sequence[Any]) -> list[Measured]:
        with self._probe.evaluating():
            probe = WindowProbe(self._probe, self.config, batches, self._windows)
            own = {
                f"{index}/{name}": value
                for index in range(self._rank, len(batches), self._world_size)
                for name, value in probe.measure(index).items()
            }
        measured: list[Measured] = [{} for _ in batches]
        for key, value in self._merge(own).items():
            index, name = key.split("/")
            measured[int(index)][name] = value
        return measured

    def _solved(self, advantage: solvers.Matrix, measured: Sequence[Measured]) -> list[int]:
        choices: dict[str, Callable[[], list[int]]] = {
            "rsr": lambda: solvers.random_swap_order(advantage, seed=self.config.seed + self._windows),
            "greedy_insertion": lambda: solvers.greedy_insertion_order(advantage),
            "row_sum": lambda: solvers.row_sum_order(advantage),
            "balanced": lambda: solvers.balanced_order(
                stacked(measured, "step").numpy(), advantage, stacked(measured, "count").numpy()
            ),
            "keep": lambda: list(range(len(advantage))),
        }
        return choices[self.config.solver]()
