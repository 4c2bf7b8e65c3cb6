"""What a stored audit says of its reward model. The command line reads it, so it needs no heavy library."""

from collections.abc import Mapping
from typing import Any

from training.folders.files import json_object
from training.folders.layout import AUDIT
from training.folders.saved_runs import saved_run

WEAK = "weak-reward-model"  # the warning's kind


def audit_of(model: str) -> dict[str, Any]:
    """That of the run which trained a reward model; empty if there is none."""
    run = saved_run(model)
    audit = json_object(run.folder / AUDIT) if run else {}
    return audit if audit.keys() >= {"pairs", "accuracy", "accuracy_interval", "longer_answer_accuracy"} else {}


def is_convincing(audit: Mapping[str, Any]) -> bool:
    """Whether an audit leaves no doubt. It counts tokens, so it cannot clear labels that nearly follow those."""
    if not audit.get("balanced_accuracy_interval") or not 0.25 < audit["longer_answer_accuracy"] < 0.75:
        return False
    low = audit["balanced_accuracy_interval"][0]
    return bool(audit["accuracy"] > 0.5 and low - 0.5 > (audit["balanced_accuracy"] - low) / 3)


def doubt(audit: Mapping[str, Any]) -> str | None:
    """What to tell the user, if an audit does not show that the model beats chance and length."""
    low, high = audit["accuracy_interval"]
    longer = audit["longer_answer_accuracy"]
    balanced = audit.get("balanced_accuracy_interval")
    if low > 0.5 and (balanced[0] > 0.5 if balanced else low > max(longer, 1 - longer)):
        return None
    return weakness(audit["pairs"], audit["accuracy"], (low, high), longer)


def weakness(pairs: int, accuracy: float, interval: tuple[float, float], longer: float) -> str:
    """The figures, in words. `longer` is the share of the pairs that the longer answer wins."""
    return (
        f"The reward model is not shown to be better than chance or length: it ranks {accuracy:.1%} of {pairs:,} "
        f"unseen pairs right (95% interval {interval[0]:.1%} to {interval[1]:.1%}), and always picking the "
        f"{'longer' if longer >= 0.5 else 'shorter'} answer gets {max(longer, 1 - longer):.1%}."
    )
