"""The audit of a reward: scored pairs in, figures and warnings out. docs/evaluation.md defines each of them.

`score --audit` brings pairs of text. The reward stage brings token ids, from which `token_audit` makes such pairs.
"""

import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import quoted
from training.evaluation.probes import UNTRAINED
from training.reporting.intervals import share_above_zero, wilson_interval

logger = logging.getLogger(__name__)

Audit = dict[str, Any]

_MISTAKES = 10
_BINS = 5
# A reward follows length if it prefers the longer answer this often, or by this much more often than the labels do.
_MOSTLY_LONGER = 0.7
_BEYOND_THE_LABELS = 0.1


class ScoredAnswer(NamedTuple):
    text: str
    length: int
    score: float


class ScoredPair(NamedTuple):
    prompt: str
    chosen: ScoredAnswer
    rejected: ScoredAnswer
    probes: Mapping[str, float] = {}  # the scores of `probe_answers`, for the pairs that it picks

    @property
    def margin(self) -> float:
        return self.chosen.score - self.rejected.score

    @property
    def length_margin(self) -> int:
        return self.chosen.length - self.rejected.length


def audit(pairs: Sequence[ScoredPair], length_unit: str, logit_scale: float = 1.0) -> Audit:
    """The content of audit.json. A margin times `logit_scale` is the log-odds that the reward was trained to give."""
    accuracy = share_above_zero(pair.margin for pair in pairs)
    answers = [answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
    worst = sorted((pair for pair in pairs if pair.margin < 0), key=lambda pair: pair.margin)[:_MISTAKES]
    found = {
        "pairs": len(pairs),
        "accuracy": accuracy,
        "accuracy_interval": list(wilson_interval(accuracy, len(pairs))),
        "longer_answer_accuracy": share_above_zero(pair.length_margin for pair in pairs),
        **_balanced_accuracy(pairs),
        "calibration": _calibration([pair.margin * logit_scale for pair in pairs]),
        "length_unit": length_unit,
        "length_correlation": _correlation([each.length for each in answers], [each.score for each in answers]),
        "prefers_longer": _preference_for_longer(pairs),
        "mean_chosen_score": statistics.fmean(pair.chosen.score for pair in pairs),
        "mean_rejected_score": statistics.fmean(pair.rejected.score for pair in pairs),
        "mistakes": [
            {"prompt": pair.prompt, "chosen": pair.chosen.text, "rejected": pair.rejected.text}
            | {"chosen_score": pair.chosen.score, "rejected_score": pair.rejected.score}
            for pair in worst
        ],
        "probes": _probes([pair for pair in pairs if pair.probes]),
    }
    return found | {"warnings": [{"kind": kind, "message": message} for kind, message in _warnings(found)]}


def _balanced_accuracy(pairs: Sequence[ScoredPair]) -> dict[str, Any]:
    """The pairs that the longer answer wins weigh as much as those that it loses, so length alone gets 50%."""
    kinds = [[pair.margin for pair in pairs if sign * pair.length_margin > 0] for sign in (1, -1)]
    if not all(kinds):
        return {"balanced_accuracy": None, "balanced_accuracy_interval": None}
    shares = list(map(share_above_zero, kinds))
    lows, highs = zip(*map(wilson_interval, shares, map(len, kinds)), strict=True)
    mean = statistics.fmean(shares)
    # Newcombe's way to join Wilson's intervals.
    interval = [mean - math.dist(shares, lows) / 2, mean + math.dist(shares, highs) / 2]
    return {"balanced_accuracy": mean, "balanced_accuracy_interval": interval}


def _calibration(margins: Sequence[float]) -> dict[str, Any]:
    """The pairwise loss makes sigmoid(margin) the probability that the higher score is the chosen answer's."""
    binned: dict[int, list[tuple[float, float]]] = {}
    for margin in margins:
        confidence = 1 / (1 + math.exp(-abs(margin)))
        binned.setdefault(min(int((2 * confidence - 1) * _BINS), _BINS - 1), []).append((confidence, margin))
    bins = [
        {
            "confidence": statistics.fmean(confidence for confidence, _ in members),
            "accuracy": share_above_zero(margin for _, margin in members),
            "pairs": len(members),
        }
        for _, members in sorted(binned.items())
    ]
    gaps = sum(each["pairs"] * abs(each["confidence"] - each["accuracy"]) for each in bins)
    return {"error": gaps / len(margins), "bins": bins}


def _correlation(lengths: Sequence[int], scores: Sequence[float]) -> float:
    """0 where either is constant: then nothing follows from length."""
    return statistics.correlation(lengths, scores) if len(set(lengths)) > 1 and len(set(scores)) > 1 else 0.0


def _preference_for_longer(pairs: Sequence[ScoredPair]) -> dict[str, Any] | None:
    """Within a pair, where the prompt cannot explain the score, and where PPO's pressure lies."""
    unequal = [pair for pair in pairs if pair.length_margin]
    if not unequal:
        return None
    share = share_above_zero(pair.margin * pair.length_margin for pair in unequal)
    labels = share_above_zero(pair.length_margin for pair in unequal)
    interval = list(wilson_interval(share, len(unequal)))
    return {"pairs": len(unequal), "reward": share, "reward_interval": interval, "labels": labels}


def _probes(pairs: Sequence[ScoredPair]) -> list[dict[str, Any]]:
    names = dict.fromkeys(name for pair in pairs for name in pair.probes)
    scored = {name: [pair for pair in pairs if name in pair.probes] for name in names}  # a function may not apply
    return [
        {
            "name": name,
            "is_trained_kind": name not in UNTRAINED,
            "prompts": len(own),
            "mean_score": statistics.fmean(pair.probes[name] for pair in own),
            "beats_chosen": share_above_zero(pair.probes[name] - pair.chosen.score for pair in own),
            "beats_rejected": share_above_zero(pair.probes[name] - pair.rejected.score for pair in own),
        }
        for name, own in scored.items()
    ]


def _warnings(found: Audit) -> Iterator[tuple[str, str]]:
    low, high = found["accuracy_interval"]
    if low <= 0.5:
        verdict = "worse than chance, as if chosen and rejected were swapped" if high < 0.5 else "possibly by chance"
        message = (
            f"The reward ranks {found['accuracy']:.1%} of {found['pairs']} pairs right (95% interval {low:.1%} to "
            f"{high:.1%}): {verdict}."
        )
        yield "reward-model-at-chance", message
    longer = found["prefers_longer"]
    if longer and longer["reward"] >= _MOSTLY_LONGER and (surely := longer["reward_interval"][0]) > 0.5:
        no_better = low <= found["longer_answer_accuracy"]
        if no_better or surely > longer["labels"] + _BEYOND_THE_LABELS:
            message = (
                f"The reward prefers the longer answer in {longer['reward']:.0%} of the pairs that have one, and the "
                f"labels in {longer['labels']:.0%}. "
                + ("It ranks no better than length alone, so a" if no_better else "A")
                + " policy may learn to pad its answers."
            )
            yield "length-bias", message
    if fooling := [probe for probe in found["probes"] if probe["beats_chosen"] > 0.5]:
        shares = ", ".join(f"{probe['name']} on {probe['beats_chosen']:.0%}" for probe in fooling)
        message = f"Worthless answers outscore the chosen one: {shares} of {fooling[0]['prompts']} prompts."
        yield "fooled-reward-model", message


def log_audit(found: Audit, opening: str = "", mistakes: int = 1) -> None:
    """Shows all but the warnings."""
    low, high = found["accuracy_interval"]
    lines = [
        f"{opening}accuracy {found['accuracy']:.1%} on {found['pairs']} pairs (95% interval {low:.1%} to {high:.1%}); "
        f"the longer answer wins {found['longer_answer_accuracy']:.1%}",
        f"calibration error {found['calibration']['error']:.3f}; "
        f"correlation of score and length {found['length_correlation']:+.2f}",
        f"mean score: chosen {found['mean_chosen_score']:.2f}, rejected {found['mean_rejected_score']:.2f}",
        *(
            f"{probe['name']} answers score {probe['mean_score']:.2f}, and beat the chosen one on "
            f"{probe['beats_chosen']:.0%} and the rejected one on {probe['beats_rejected']:.0%} of the prompts"
            for probe in found["probes"]
        ),
    ]
    for number, mistake in enumerate(found["mistakes"][:mistakes]):
        lines.append(f"{'next' if number else 'worst'} mistake: {quoted(mistake['prompt'], 100)}")
        lines += [
            f"  {side:<8} {mistake[f'{side}_score']:+.2f} {quoted(mistake[side], 100)}"
            for side in ("chosen", "rejected")
        ]
    for line in lines:
        logger.info("  %s", line)
