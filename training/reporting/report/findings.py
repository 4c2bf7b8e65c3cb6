"""What the page says in words and bars, and how it shows figures and users' text."""

import math
import re
from typing import NamedTuple

from data_utils.errors import by_its_ends
from training.reporting.report.records import Record, Run, Stage

_HEADLINES = {
    "sft": ("eval_perplexity", "held-out perplexity"),
    "reward": ("eval_accuracy", "held-out accuracy"),
    "dpo": ("eval_accuracy", "held-out accuracy"),
    "kto": ("eval_accuracy", "held-out accuracy"),
    "ppo": ("eval_reward", "held-out reward"),
}
_NO_FIGURE = "\u2013"
_SHOWN_AT_EACH_END = 600
_SHOWN_OF_A_NAME = 30
# Controls, lone surrogates, and the marks that turn the direction of what follows them.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class Headline(NamedTuple):
    title: str
    measure: str
    before: str | None
    after: str
    notes: list[str]


class Bar(NamedTuple):
    label: str
    amount: float
    role: str


class Answers(NamedTuple):
    before: Record | None
    after: Record | None
    prompt: str


def headlines(run: Run) -> list[Headline]:
    """Each stage's first and latest held-out figure."""
    found = [_headline(stage) for stage in run.stages]
    if rule := run.summary.get("rule"):
        before = percent(rule["sft_pass_rate"])
        after = percent(rule["ppo_pass_rate"])
        notes = [f"SFT against PPO, on {rule['prompts']:,} unseen prompts"]
        found.append(Headline("The example's rule", "pass rate", before, after, notes))
    for stage in run.stages:
        found += [_win_rate(stage, each) for each in stage.comparisons if each["independent"]]
    return found


def _win_rate(stage: Stage, comparison: Record) -> Headline:
    interval = " to ".join(map(percent, comparison["length_controlled_win_rate_interval"]))
    notes = [f"95% interval {interval}", f"judged by {by_its_ends(comparison['judge'], _SHOWN_OF_A_NAME)}"]
    rate = percent(comparison["length_controlled_win_rate"])
    return Headline(contender(stage, comparison), "length-controlled win rate", None, rate, notes)


def contender(stage: Stage, comparison: Record) -> str:
    """The model whose win rate it is."""
    name = stage.title if comparison["model"] in (".", "actor") else f"{stage.title} ({comparison['model']})"
    return name + f", best of {comparison['best_of']}" * (comparison["best_of"] > 1)


def about_verdicts(comparison: Record) -> list[str]:
    """What a reader must know to weigh them."""
    about = [f"{comparison['prompts']:,} prompts", "independent" if comparison["independent"] else "not independent"]
    if comparison["model_labelled"]:
        about.append("model-labelled")
    if comparison["order_agreement"] is not None:
        about.append(f"both orders agree in {percent(comparison['order_agreement'])}")
    return about


def _headline(stage: Stage) -> Headline:
    key, measure = _HEADLINES.get(stage.name, ("eval_loss", "held-out loss"))
    done = max((steps[-1] for steps, _ in stage.series.values()), default=stage.summary.get("steps") or 0)
    planned = stage.data.get("steps")
    notes = [] if stage.summary else [f"unfinished: step {done:,}" + (f" of {planned:,}" if planned else "")]
    if key not in stage.series:
        key = "reward" if stage.name == "ppo" else "loss"
        measure = f"training {key}; nothing was evaluated"
    if key not in stage.series:
        return Headline(stage.title, "no metrics", None, number(None), notes)
    style = percent if key == "eval_accuracy" else number
    steps, values = stage.series[key]
    if stage.summary:
        notes.append(f"after {done:,} steps")
    elif key.startswith("eval_"):
        notes.append(f"last evaluated at step {steps[-1]:,}")
    if interval := stage.summary.get("accuracy_interval"):
        notes.append("95% interval " + " to ".join(map(percent, interval)))
    if margins := stage.series.get("eval_reward_margin"):
        kl = f", at a KL of {number(stage.series['eval_kl'].values[-1])}" if "eval_kl" in stage.series else ""
        notes.append(f"\u00b1{number(margins.values[-1])} (95%){kl}")
    if (chosen := stage.summary.get("chosen")) and chosen["step"] != done:
        notes.append(f"handed back: step {chosen['step']:,}, with {number(chosen['eval_reward'])}")
    elif (best := stage.summary.get("best")) and best["step"] != done:
        notes.append(f"best: {number(best['eval_reward'])} at step {best['step']:,}")
    return Headline(stage.title, measure, style(values[0]) if len(values) > 1 else None, style(values[-1]), notes)


def concerns(stage: Stage) -> dict[str, list[Record]]:
    """The warnings by kind, with those that only the audit has."""
    logged = {each["kind"] for each in stage.warnings}
    audited = [each for each in stage.audit.get("warnings", ()) if each["kind"] not in logged]
    kinds = dict[str, list[Record]]()
    for warning in (*stage.warnings, *audited):
        kinds.setdefault(warning["kind"], []).append(warning)
    return kinds


def funnel(data: Record) -> list[Bar]:
    """The bars after the first add up to it. Blending, which repeats and thins rows, comes later."""
    read, train, held_out = (sum(source[key] for source in data["sources"]) for key in ("rows_read", "train", "eval"))
    elsewhere = read - train - held_out - sum(data["dropped"].values())
    return [
        Bar("read", read, "guide"),
        *([Bar("left to other stages", elsewhere, "guide")] if elsewhere > 0 else []),
        *(Bar(f"dropped: {reason}", count, "dropped") for reason, count in data["dropped"].items()),
        Bar("held out", held_out, "held-out"),
        Bar("for training", train, "training"),
    ]


def answers(stage: Stage) -> list[Answers]:
    """PPO's answers to the same prompts, at step 0 and at the trained step that was handed back, or else the latest."""
    last = stage.summary.get("chosen", {}).get("step") or max((sample["step"] for sample in stage.samples), default=0)
    before = {sample["row"]: sample for sample in stage.samples if sample["step"] == 0}
    after = {sample["row"]: sample for sample in stage.samples if last and sample["step"] == last}
    return [Answers(before.get(row), after.get(row), sample["prompt"]) for row, sample in (before | after).items()]


def place(suspect: Record) -> str:
    """Where the row is, as a message about a bad row would say it."""
    sheet = f", sheet {suspect['sheet']}" if suspect.get("sheet") else ""
    column = f", column {suspect['column']}" if suspect.get("column") else ""
    return f"{suspect['source']}{sheet}, {suspect['unit']} {suspect['row']}{column}"


def number(value: float | None) -> str:
    """Three significant digits, or a dash."""
    if value is None or not math.isfinite(value):
        return _NO_FIGURE
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return _NO_FIGURE if share is None else f"{share:.1%}"


def duration(seconds: float) -> str:
    if not 59.95 <= seconds < math.inf:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def excerpt(text: str) -> str:
    return by_its_ends(text.strip(), _SHOWN_AT_EACH_END)


def visible(text: str) -> str:
    """Spells out the characters that would be unseen, or would mislead."""
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
