"""Which charts a stage shows: its curves, the calibration of its audit, and D3's windows."""

from typing import NamedTuple

import numpy as np

from training.reporting.report.charts import Chart, Line, heat_map, line_chart
from training.reporting.report.records import Record, Stage

_TITLES = {
    "reward": "Reward",
    "kl": "KL to the reference, per answer",
    "answer_length": "Tokens per answer",
    "eos_rate": "Share of answers that stop",
    "repetition": "Repetition",
    "entropy": "Entropy per token",
    "reward_spread": "Spread of the rewards",
    "loss": "Loss",
    "accuracy": "Share of pairs ranked right",
    "margin": "Margin of chosen over rejected",
    "chosen_reward": "Implicit reward of chosen",
    "rejected_reward": "Implicit reward of rejected",
    "value_loss": "Value loss",
    "unsupervised_loss": "Loss on the pre-training text",
    "clip_fraction": "Share of tokens clipped",
    "kl_coef": "KL coefficient",
    "skipped": "Updates skipped as not finite",
    "learning_rate": "Learning rate",
}
_PART = "reward/"
_SHOWN_WINDOWS = 3


def curves(stage: Stage) -> list[Chart]:
    """One for each metric that the stage has logged, in the order of `_TITLES`."""
    names = dict.fromkeys(key.removeprefix("eval_") for key in stage.series)
    parts = {name: f"Reward part: {name.removeprefix(_PART)}" for name in names if name.startswith(_PART)}
    titles = {"reward": _TITLES["reward"]} | parts | _TITLES | ({"loss": "Policy loss"} if stage.name == "ppo" else {})
    charts = []
    for name, title in titles.items():
        sides = (("training", "training", name), ("held out", "held-out", f"eval_{name}"))
        lines = [Line(label, role, *stage.series[key]) for label, role, key in sides if key in stage.series]
        if lines and not _says_nothing(name, lines[0]):
            charts.append(line_chart(title, lines))
    if "tokens" in stage.series and "seconds" in stage.series:
        steps, tokens = stage.series["tokens"]
        seconds = dict(zip(*stage.series["seconds"], strict=True))
        speeds = [
            count / spent if count and (spent := seconds.get(step)) else 0
            for step, count in zip(steps, tokens, strict=True)
        ]
        charts.append(line_chart("Tokens per second", [Line("training", "training", steps, speeds)]))
    return charts


def _says_nothing(name: str, line: Line) -> bool:
    return (name == "skipped" and not any(line.ys)) or (name == "kl_coef" and len(set(line.ys)) == 1)


def calibration(stage: Stage) -> Chart:
    """The audit's accuracy against its confidence."""
    bins = [each for each in stage.audit["calibration"]["bins"] if each["pairs"]]
    measured = Line("measured", "held-out", [each["confidence"] for each in bins], [each["accuracy"] for each in bins])
    return line_chart("Accuracy by confidence", [Line("ideal", "guide", [0.5, 1], [0.5, 1]), measured], "confidence")


class HeatMaps(NamedTuple):
    window: Record
    before: str
    after: str


class Ordering(NamedTuple):
    heat_maps: list[HeatMaps]
    costs: Chart | None
    not_finite: int


def ordering(stage: Stage) -> Ordering:
    """A few of D3's windows as heat maps, and the costs of all as a curve."""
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
    advantage = window["advantage"]
    order = window["order"]
    sizes = np.abs(advantage[advantage != 0])
    limit = float(np.quantile(sizes, 0.9)) if len(sizes) else 0.0  # one outlier would bleach all the other cells
    return HeatMaps(window, heat_map(advantage, limit), heat_map(advantage[np.ix_(order, order)], limit))
