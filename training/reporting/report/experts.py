"""What the report shows of a mixture of experts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from training.reporting.report.charts import Chart, Line, load_map
from training.reporting.report.records import Record, Stage


class Load:
    """A line of the log: the tokens of each expert over some steps."""

    def __init__(self, line: Record) -> None:
        self.first_step: int = line["first_step"]
        self.last_step: int = line["last_step"]
        self.layers: list[int] = line["layers"]
        means = line["load"].mean(axis=1, keepdims=True)
        relative: NDArray[np.float64] = line["load"] / np.where(means > 0, means, 1)
        self.experts = relative.shape[1]
        self.image = load_map(relative)
        self.imbalances: list[float] = relative.max(axis=1).tolist()
        place, self.busiest_expert = divmod(int(relative.argmax()), self.experts)
        self.busiest_layer = self.layers[place]
        self.idle = int((relative == 0).sum())

    @property
    def steps(self) -> str:
        if self.first_step == self.last_step:
            return f"step {self.last_step:,}"
        return f"steps {self.first_step:,} to {self.last_step:,}"


class Mixture(NamedTuple):
    name: str
    loads: list[Load]  # the first and the last
    charts: list[Chart]


def mixtures(stage: Stage) -> Iterator[Mixture]:
    """One for each trained model that has experts."""
    for name in dict.fromkeys(line["model"] for line in stage.expert_loads):
        lines = [line for line in stage.expert_loads if line["model"] == name]
        loads = [Load(line) for line in lines[:1] + lines[1:][-1:]]
        roles = ("guide", "training")[-len(loads) :]
        by_layer = [
            Line(load.steps, role, load.layers, load.imbalances) for load, role in zip(loads, roles, strict=True)
        ]
        charts = [Chart("Imbalance of each layer", by_layer, "layer")] if len(loads[0].layers) > 1 else []
        if series := stage.series.get("critic_expert_imbalance" if name == "critic" else "expert_imbalance"):
            charts.insert(0, Chart("Imbalance of each step", [Line("training", "training", *series)]))
        yield Mixture(name, loads, charts)
