"""Which curves a stage shows, and in what order."""

from training.reporting.report.charts import Chart, Line, line_chart
from training.reporting.report.records import Stage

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


def curves(stage: Stage) -> list[Chart]:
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
        (steps, tokens), seconds = stage.series["tokens"], dict(zip(*stage.series["seconds"], strict=True))
        speeds = [
            count / spent if count and (spent := seconds.get(step)) else 0
            for step, count in zip(steps, tokens, strict=True)
        ]
        charts.append(line_chart("Tokens per second", [Line("training", "training", steps, speeds)]))
    return charts


def _says_nothing(name: str, line: Line) -> bool:
    return (name == "skipped" and not any(line.ys)) or (name == "kl_coef" and len(set(line.ys)) == 1)


def calibration(stage: Stage) -> Chart:
    bins = [each for each in stage.audit["calibration"]["bins"] if each["pairs"]]
    measured = Line("measured", "held-out", [each["confidence"] for each in bins], [each["accuracy"] for each in bins])
    return line_chart("Accuracy by confidence", [Line("ideal", "guide", [0.5, 1], [0.5, 1]), measured], "confidence")
