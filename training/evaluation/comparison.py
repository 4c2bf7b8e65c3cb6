"""The figures that compare two models' answers, and how they are shown."""

import logging
import re
import shutil
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from data_utils.errors import harmless, printable, quoted
from training.reporting.intervals import interval_of_mean, share_above_zero, wilson_interval

logger = logging.getLogger(__name__)

SIDES = ("model", "baseline")
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese a character stands in for a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_SHOWN_CHARACTERS = 600
_GUTTER = " | "


def distinct_share(texts: Sequence[str], size: int) -> float | None:
    """Distinct word n-grams among all of them. Words and not tokens, so that any two models compare."""
    words = [_WORD.findall(text.casefold()) for text in texts]
    grams = [tuple(each[at : at + size]) for each in words for at in range(len(each) - size + 1)]
    return len(set(grams)) / len(grams) if grams else None


def compare(answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The summary's figures, from each prompt's two judged answers."""
    margins = [row["model"]["reward"] - row["baseline"]["reward"] for row in answers]
    log_ratios = [row["log_ratio"] for row in answers if row["log_ratio"] is not None]
    win_rate = share_above_zero(margins)
    return {
        "prompts": len(answers),
        "win_rate": win_rate,
        "win_rate_interval": list(wilson_interval(win_rate, len(answers))),
        "wins": sum(margin > 0 for margin in margins),
        "ties": margins.count(0),
        "losses": sum(margin < 0 for margin in margins),
        **_mean("reward_difference", margins),
        **_mean("kl", log_ratios),
        **{side: _figures([row[side] for row in answers]) for side in SIDES},
    }


def _mean(name: str, values: Sequence[float]) -> dict[str, Any]:
    return {name: fmean(values) if values else None, f"{name}_interval": interval_of_mean(values) if values else None}


def _figures(answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    texts = [answer["text"] for answer in answers]
    return {
        **_mean("reward", [answer["reward"] for answer in answers]),
        "reward_parts": {
            name: fmean(answer["reward_parts"][name] for answer in answers) for name in answers[0]["reward_parts"]
        },
        "answer_length": fmean(answer["length"] for answer in answers),
        "answer_characters": fmean(map(len, texts)),
        "eos_rate": fmean(answer["stopped"] for answer in answers),
        **{f"distinct_{size}": distinct_share(texts, size) for size in (1, 2, 3)},
    }


def log_answers(answers: Sequence[dict[str, Any]], count: int) -> None:
    """Evenly spread, and not picked by who won."""
    count = min(count, len(answers))
    for row in (answers[number * len(answers) // count] for number in range(count)):
        logger.info("\n%s", quoted(row["prompt"], _SHOWN_CHARACTERS))
        left, right = (
            f"{side}, reward {row[side]['reward']:.2f}\n{row[side]['text'][:_SHOWN_CHARACTERS]}"
            + ("..." if len(row[side]["text"]) > _SHOWN_CHARACTERS else "")
            for side in SIDES
        )
        for line in side_by_side(left, right, shutil.get_terminal_size().columns - 2):
            logger.info("  %s", line)


def log_comparison(summary: dict[str, Any], judge: str) -> None:
    def with_interval(figures: dict[str, Any], name: str) -> str:
        interval = figures[f"{name}_interval"]
        style = ".2g" if 0 < max(map(abs, [figures[name], *(interval or ())])) < 0.1 else ".2f"
        return f"{figures[name]:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")

    def column(figures: dict[str, Any]) -> dict[str, str]:
        distinct = (figures[f"distinct_{size}"] for size in (1, 2, 3))
        return {
            "mean reward": with_interval(figures, "reward"),
            "tokens per answer": f"{figures['answer_length']:.1f}",
            "stop rate": f"{figures['eos_rate']:.1%}",
            "distinct 1/2/3-grams": " / ".join("-" if share is None else f"{share:.0%}" for share in distinct),
        }

    ours, theirs = (column(summary[side]) for side in SIDES)
    low, high = summary["win_rate_interval"]
    lines = [
        "",
        *(f"{side:<9} {printable(summary[side]['name'])}" for side in SIDES),
        f"{'judge':<9} {printable(judge)}",
        "",
        f"{'':<22}{'model':<27} baseline",
        *(f"{name:<22}{ours[name]:<27} {theirs[name]}" for name in ours),
        "",
        f"win rate {summary['win_rate']:.1%} on {summary['prompts']} prompts (95% interval {low:.1%} to {high:.1%}): "
        f"{summary['wins']} won, {summary['ties']} tied, {summary['losses']} lost"
        + ("; that may be chance" if low <= 0.5 <= high else ""),
        f"reward difference {with_interval(summary, 'reward_difference')}",
        *([] if summary["kl"] is None else [f"KL from the baseline {with_interval(summary, 'kl')} nats per answer"]),
        f"overlap with the rows that these models are known to be trained on: {summary['overlap'] or 'none'}",
        *map(printable, summary["notes"]),
    ]
    logger.info("%s", "\n".join(lines))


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
