"""The figures of one model's answers or of two models', and how they are shown."""

import logging
import shutil
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from data_utils.errors import harmless, printable, quoted
from training.evaluation.figures import Scale, mean_reward, mean_with_interval, model_figures
from training.reporting.intervals import share_above_zero, wilson_interval
from training.reporting.length_control import length_controlled_win_rate
from training.rewards.mixture import mean_of

logger = logging.getLogger(__name__)

SIDES = ("model", "baseline")
RATES = ("win_rate", "win_rate_interval", "length_controlled_win_rate", "length_controlled_win_rate_interval")
_SHOWN_CHARACTERS = 600
_GUTTER = " | "


def summarise(
    answers: Sequence[dict[str, Any]], samples: int, verdicts: Sequence[str], pass_threshold: float | None
) -> dict[str, Any]:
    """The summary's figures. The `samples` entries of a prompt follow each other, with a judged answer of each side."""
    sides = [side for side in SIDES if side in answers[0]]
    prompts = [answers[start : start + samples] for start in range(0, len(answers), samples)]
    groups = {side: [[entry[side] for entry in prompt] for prompt in prompts] for side in sides}
    scale = Scale.of((entry[side] for entry in answers for side in sides), verdicts, pass_threshold)
    summary = {"prompts": len(prompts), "samples_per_prompt": samples}
    figures = {side: model_figures(groups[side], scale) for side in sides}
    if len(sides) == 1:
        return summary | figures
    means = zip(*(map(mean_reward, groups[side]) for side in sides), strict=True)
    margins = [None if ours is None or theirs is None else ours - theirs for ours, theirs in means]
    lengths = [[fmean(len(answer["text"]) for answer in group) for group in groups[side]] for side in sides]
    rates = _win_rates(margins, *lengths)
    if "judge" in answers[0]:
        judged = [fmean(entry["judge"]["margin"] for entry in prompt) for prompt in prompts]
        rates = _win_rates(judged, *lengths) | {"own_reward": rates}
    log_ratios = (mean_of(entry["log_ratio"] for entry in prompt) for prompt in prompts)
    reach = scale.bounds and scale.bounds[1] - scale.bounds[0]
    differences = [margin for margin in margins if margin is not None]
    return summary | {
        **rates,
        **mean_with_interval("reward_difference", differences, (-reach, reach) if reach else None),
        **mean_with_interval("kl", [each for each in log_ratios if each is not None]),
        **figures,
    }


def _win_rates(margins: Sequence[float | None], ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """Raw, and at equal length. That is in characters, which mean the same for any two models."""
    judged = [at for at, margin in enumerate(margins) if margin is not None]
    outcomes = [share_above_zero([margin]) for margin in margins if margin is not None]
    rates: dict[str, Any] = dict.fromkeys(RATES)
    if outcomes:
        raw = fmean(outcomes)
        controlled = length_controlled_win_rate(outcomes, [ours[at] for at in judged], [theirs[at] for at in judged])
        figures = raw, list(wilson_interval(raw, len(outcomes))), controlled.rate, list(controlled.interval)
        rates = dict(zip(RATES, figures, strict=True))
    return rates | {"wins": outcomes.count(1), "ties": outcomes.count(0.5), "losses": outcomes.count(0)}


def notes_on_verdicts(summary: dict[str, Any]) -> Iterator[str]:
    """Of a judge that goes by place, a reward that sees clearly more of a gain than the judge does, and a loss."""
    agreement = summary["judge"].get("order_agreement")
    own = (summary.get("own_reward") or {}).get("win_rate_interval")
    if agreement is not None and agreement < 0.5:
        yield "The judge mostly picks an answer by its place. That cancels, but leaves weak verdicts. Take another."
    elif own and own[0] > max(0.5, summary["win_rate_interval"][1]):
        yield "The run's own reward sees more wins than the judge does, which is the sign of reward hacking."
    if (interval := summary.get("win_rate_interval")) and interval[1] < 0.5:
        yield "The baseline wins, beyond chance."


def log_answers(answers: Sequence[dict[str, Any]], count: int) -> None:
    """Evenly spread, and not picked by who won."""
    count = min(count, len(answers))
    width = shutil.get_terminal_size().columns - 2
    for row in (answers[number * len(answers) // count] for number in range(count)):
        logger.info("\n%s", quoted(row["prompt"], _SHOWN_CHARACTERS))
        left, *right = (
            f"{side}, reward {_number(row[side]['reward'])}\n{row[side]['text'][:_SHOWN_CHARACTERS]}"
            + ("..." if len(row[side]["text"]) > _SHOWN_CHARACTERS else "")
            for side in SIDES
            if side in row
        )
        for line in side_by_side(left, right[0], width) if right else _wrapped(left, max(20, width)):
            logger.info("  %s", line)


def log_summary(summary: dict[str, Any], reward: str) -> None:
    """A table with a column for each model, and below it how they compare."""
    columns = {side: _column(summary[side]) for side in SIDES if side in summary}
    table = {"": list(columns)} | {
        name: [each.get(name, "-") for each in columns.values()] for name in columns["model"]
    }
    samples = summary["samples_per_prompt"]
    judges = {"judge": summary["judge"]["model"], "reward": reward} if "own_reward" in summary else {"judge": reward}
    answers = f"{samples} answer{'s' * (samples > 1)} each"
    answers += f", the model's the best of {summary['best_of']}" * (summary["best_of"] > 1)
    lines = [
        "",
        *(f"{side:<9} {printable(summary[side]['name'])}" for side in columns),
        *(f"{role:<9} {printable(name)}" for role, name in judges.items() if name),
        f"{'prompts':<9} {summary['prompts']:,}, with {answers}; 95% intervals",
        "",
        *(f"{name:<21} {' '.join(f'{cell:<27}' for cell in cells)}".rstrip() for name, cells in table.items()),
        "",
        *_comparison(summary),
        f"overlap with the rows that these models are known to be trained on: {summary['overlap'] or 'none'}",
        *map(printable, summary["notes"]),
    ]
    logger.info("%s", "\n".join(lines))


def _column(figures: dict[str, Any]) -> dict[str, str]:
    distinct = (figures[f"distinct_{size}"] for size in (1, 2, 3))
    parts = figures["reward_parts"]
    calls = "{tools/call_frequency:.2f}, {tools/failure_frequency:.0%} failed"
    passes = [name for name in figures if name.startswith("pass@") and not name.endswith("_interval")]
    return {
        "mean reward": _with_interval(figures, "reward"),
        **{f"  {name}": _number(mean) for name, mean in parts.items() if len(parts) > 1},
        **{name: _with_interval(figures, name, ".1%") for name in passes},
        **({"without a reward": f"{figures['unscored']:,} answers"} if figures["unscored"] and parts else {}),
        **({"tool calls per answer": calls.format_map(figures)} if "tools/call_frequency" in figures else {}),
        "tokens per answer": f"{figures['answer_length']:.1f}",
        "stop rate": f"{figures['eos_rate']:.1%}",
        "distinct 1/2/3-grams": " / ".join("-" if share is None else f"{share:.0%}" for share in distinct),
    }


def _comparison(summary: dict[str, Any]) -> Iterator[str]:
    judge = summary["judge"]
    if summary.get("win_rate") is not None:
        yield from _rates(summary)
        if judge["model_labelled"]:
            standing = "independent" if judge["independent"] else "not independent"
            yield f"these verdicts are model-labelled, by a judge that is {standing} of the run"
    if (agreement := judge.get("order_agreement")) is not None:
        yield f"the judge picks the same answer in both orders in {agreement:.1%} of the pairs that differ"
    if (own := summary.get("own_reward")) and own["win_rate"] is not None:
        yield "under the run's own reward:"
        yield from (f"  {line}" for line in _rates(own))
    if summary.get("reward_difference") is not None:
        yield f"reward difference {_with_interval(summary, 'reward_difference')}"
    if summary.get("kl") is not None:
        yield f"KL from the baseline {_with_interval(summary, 'kl')} nats per answer"


def _rates(rates: dict[str, Any]) -> Iterator[str]:
    low, high = rates["win_rate_interval"]
    wins, ties, losses = (rates[name] for name in ("wins", "ties", "losses"))
    yield (
        f"win rate {rates['win_rate']:.1%} on {wins + ties + losses} prompts (95% interval {low:.1%} to "
        f"{high:.1%}): {wins} won, {ties} tied, {losses} lost" + "; that may be chance" * (low <= 0.5 <= high)
    )
    low, high = rates["length_controlled_win_rate_interval"]
    doubt = "; the difference cannot be told from length or chance" * (low <= 0.5 <= high)
    yield f"length-controlled win rate {_with_interval(rates, 'length_controlled_win_rate', '.1%')}{doubt}"


def _with_interval(figures: dict[str, Any], name: str, style: str = "") -> str:
    if figures[name] is None:
        return "-"
    interval = figures[f"{name}_interval"]
    style = style or (".2g" if 0 < max(map(abs, [figures[name], *(interval or ())])) < 0.1 else ".2f")
    return f"{figures[name]:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def _number(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.2f}"


def side_by_side(left: str, right: str, width: int) -> Iterator[str]:
    """Two texts as columns, wrapped, with their control characters escaped."""
    column = max(20, (width - len(_GUTTER)) // 2)
    for first, second in zip_longest(_wrapped(left, column), _wrapped(right, column), fillvalue=""):
        yield (first + " " * (column - _cells(first)) + _GUTTER + second).rstrip()


def _wrapped(text: str, width: int) -> Iterator[str]:
    for paragraph in harmless(text).split("\n"):
        has_wide_characters = _cells(paragraph) > len(paragraph)
        yield from textwrap.wrap(paragraph, width // 2 if has_wide_characters else width) or [""]


def _cells(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text if not unicodedata.combining(each))
