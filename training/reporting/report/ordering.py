"""D3's windows: a few as heat maps, and all of them as a curve."""

from typing import NamedTuple

import numpy as np

from training.reporting.report.charts import Chart, Line, heat_map, line_chart
from training.reporting.report.records import Record, Stage

_SHOWN_WINDOWS = 3


class HeatMaps(NamedTuple):
    window: Record
    before: str
    after: str


class Ordering(NamedTuple):
    heat_maps: list[HeatMaps]
    costs: Chart | None
    not_finite: int


def ordering(stage: Stage) -> Ordering:
    solved = [window for window in stage.windows if window["finite"]]
    # A run's last window may hold a single batch, which has no order.
    orderable = [window for window in solved if len(window["order"]) > 1]
    places = np.linspace(0, len(orderable) - 1, min(_SHOWN_WINDOWS, len(orderable))).round().astype(int)

    def line(label: str, role: str, key: str) -> Line:
        return Line(label, role, [window["start"] + 1 for window in orderable], [window[key] for window in orderable])

    chart = None
    if len(orderable) > 1:
        costs = [line("before", "guide", "cost_before"), line("after", "training", "cost_after")]
        chart = line_chart("Violation cost of each window", costs)
    return Ordering([_heat_maps(orderable[place]) for place in places], chart, len(stage.windows) - len(solved))


def _heat_maps(window: Record) -> HeatMaps:
    advantage, order = window["advantage"], window["order"]
    sizes = np.abs(advantage[advantage != 0])
    limit = float(np.quantile(sizes, 0.9)) if len(sizes) else 0.0  # one outlier would bleach all the other cells
    return HeatMaps(window, heat_map(advantage, limit), heat_map(advantage[np.ix_(order, order)], limit))
