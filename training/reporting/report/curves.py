"""Which charts a stage shows: its curves, the calibration of its audit, and D3's windows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from training.reporting.report.charts import Chart, Line, heat_map
from training.reporting.report.records import Record, Stage

_TITLES = {
    "reward": "Reward",
    "win_rate": "Share of answers that outscore step 0's, at equal length",
    "kl": "KL to the reference, per answer",
    "answer_length": "Tokens per answer",
    "tools/call_frequency": "Tool calls per episode",
    "tools/failure_frequency": "Share of tool calls that fail",
    "eos_rate": "Share of answers that stop",
    "repetition": "Repetition",
    "entropy": "Entropy per token",
    "reward_spread": "Spread of the rewards",
    "frac_reward_zero_std": "Share of groups with equal rewards",
    "prompts_sampled": "Prompts sampled to fill the pool",
    "prompts_skipped": "Prompts skipped before generation",
    "loss": "Loss",
    "pairwise_loss": "Loss on the pairs alone",
    "negative_loss": "Loss on the negatives",
    "accuracy": "Share of pairs ranked right",
    "pair_accuracy": "The same, among answers to one prompt",
    "margin": "Margin of chosen over rejected",
    "chosen_reward": "Implicit reward of chosen",
    "rejected_reward": "Implicit reward of rejected",
    "value_loss": "Value loss",
    "unsupervised_loss": "Loss on the pre-training text",
    "router_aux_loss": "Load-balancing loss",
    "critic_router_aux_loss": "Load-balancing loss of the critic",
    "clip_fraction": "Share of tokens clipped",
    "sampling/sampling_logp_difference/mean": "Sampler's distance from the trainer, in log-prob per token",
    "sampling/frac_modified_importance_sampling_ratio": "Share of importance weights truncated",
    "kl_coef": "KL coefficient",
    "deferred": "Rows put off to the last steps",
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
            charts.append(Chart(title, lines))
    if "tokens" in stage.series and "seconds" in stage.series:
        steps, tokens = stage.series["tokens"]
        seconds = dict(zip(*stage.series["seconds"], strict=True))
        speeds = [
            count / spent if count and (spent := seconds.get(step)) else 0
            for step, count in zip(steps, tokens, strict=True)
        ]
        charts.append(Chart("Tokens per second", [Line("training", "training", steps, speeds)]))
    return charts


def _says_nothing(name: str, line: Line) -> bool:
    if name == "win_rate":  # step 0 has none
        return len(line.ys) == 1
    return (name == "skipped" and not any(line.ys)) or (name == "kl_coef" and len(set(line.ys)) == 1)


def calibration(stage: Stage) -> Chart:
    """The audit's accuracy against its confidence."""
    bins = [each for each in stage.audit["calibration"]["bins"] if each["pairs"]]
    measured = Line("measured", "held-out", [each["confidence"] for each in bins], [each["accuracy"] for each in bins])
    return Chart("Accuracy by confidence", [Line("ideal", "guide", [0.5, 1], [0.5, 1]), measured], "confidence")


def orderable(stage: Stage) -> list[Record]:
    """The windows that were solved. A run's last may hold a single batch, which has no order."""
    return [window for window in stage.windows if window["finite"] and len(window["order"]) > 1]


def costs(windows: list[Record]) -> Chart:
    """Of D3's windows, before and after ordering."""
    steps = [window["start"] + 1 for window in windows]
    before = Line("before", "guide", steps, [window["cost_before"] for window in windows])
    after = Line("after", "training", steps, [window["cost_after"] for window in windows])
    return Chart("Violation cost of each window", [before, after])


class HeatMaps(NamedTuple):
    window: Record
    before: str
    after: str


def heat_maps(windows: list[Record]) -> Iterator[HeatMaps]:
    """Of a few of them, evenly spread."""
    for place in np.linspace(0, len(windows) - 1, min(_SHOWN_WINDOWS, len(windows))).round().astype(int):
        advantage = windows[place]["advantage"]
        order = windows[place]["order"]
        sizes = np.abs(advantage[advantage != 0])
        limit = float(np.quantile(sizes, 0.9)) if len(sizes) else 0.0  # one outlier would bleach all the other cells
        yield HeatMaps(windows[place], heat_map(advantage, limit), heat_map(advantage[np.ix_(order, order)], limit))
