"""What the report expects of each file, so that a damaged one is named and not met halfway through a template.

A shape is a type, a list of one shape, or a dict. A key that ends in "?" may be absent or null; `str` is any key.
"""

from types import NoneType
from typing import Any

_NUMBER = (int, float, NoneType)  # null stands for a figure that was not finite
_COUNTS = {str: int}
_FIGURES = {str: _NUMBER}
_DEDUP = {
    "rows": int,
    "layers": {str: {"removed": int, "cut_passages": int}},
    "clusters": int,
    "cluster_sizes": _COUNTS,
    "largest_clusters": [{"rows": int, "kept": str, "removed": str, "layer": str}],
    "diversity": {"before": _FIGURES, "after": _FIGURES},
}
_DATA = {
    "train": int,
    "eval": int,
    "tokens": int,
    "dropped": _COUNTS,
    "cut": _COUNTS,
    "lengths": _COUNTS,
    "sources": [{"name": str, "rows_read": int, "train": int, "eval": int}],
    "dedup?": _DEDUP,
}
SHAPES: dict[str, Any] = {
    "data.json": {"stage": str, "steps": int, **_DATA},
    "summary.json": {
        "stage": str,
        "steps?": int,
        "seconds?": _NUMBER,
        "data?": _DATA,
        "eval_rows?": int,
        "accuracy_interval?": [_NUMBER],
        "best?": {"step": int, "eval_reward": _NUMBER},
        "rule?": {"prompts": int, "sft_pass_rate": _NUMBER, "ppo_pass_rate": _NUMBER},
    },
    "times.json": {"seconds": {str: (int, float)}},
    "audit.json": {
        "pairs": int,
        "accuracy": _NUMBER,
        "accuracy_interval": [_NUMBER],
        "longer_answer_accuracy": _NUMBER,
        "length_correlation": _NUMBER,
        "prefers_longer?": {"reward": _NUMBER, "labels": _NUMBER},
        "calibration": {"error": _NUMBER, "bins": [{"confidence": _NUMBER, "accuracy": _NUMBER, "pairs": int}]},
        "mistakes": [
            {"prompt": str, "chosen": str, "rejected": str, "chosen_score": _NUMBER, "rejected_score": _NUMBER}
        ],
        "probes": [{"name": str, "mean_score": _NUMBER, "beats_chosen": _NUMBER, "beats_rejected": _NUMBER}],
        "warnings": [{"kind": str, "message": str}],
    },
    "metrics.jsonl": {"step": int, str: _NUMBER},
    "samples.jsonl": {"step": int, "row": int, "prompt": str, "answer": str, "reward": _NUMBER, "tokens": int},
    "warnings.jsonl": {"step?": int, "kind": str, "message": str},
    "d3_windows.jsonl": {
        "start": int,
        "order": [int],
        "advantage": list,
        "finite": bool,
        "cost_before": _NUMBER,
        "cost_after": _NUMBER,
        "cyclic_share": _NUMBER,
    },
}


def fits(value: Any, shape: Any) -> bool:
    """Whether `value` has that shape."""
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(each, shape[0]) for each in value)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_has(value, key, inner) for key, inner in shape.items())
    return isinstance(value, shape)


def _has(record: dict[str, Any], key: Any, shape: Any) -> bool:
    if key is str:
        return all(fits(each, shape) for each in record.values())
    if key.endswith("?"):
        return record.get(key[:-1]) is None or fits(record[key[:-1]], shape)
    return key in record and fits(record[key], shape)
