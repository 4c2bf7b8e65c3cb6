"""Whether two sides did the same work. Where they did not, the table gives no ratio."""

import math
from typing import Any

from jobs import SUPERVISED
from meter import ON_GPU

Result = dict[str, Any]
_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}


def disagreement(work: str, dtype: str, ours: Result, other: Result) -> str | None:
    """On given rows all steps must agree, which checks the updates too. Sampled answers are shared in the first."""
    if ours.get("threads") != other.get("threads") and not ON_GPU:
        return f"{ours.get('threads')} threads against {other.get('threads')}"
    tolerance = _TOLERANCES[dtype]
    for mine, theirs in list(zip(ours["steps"], other["steps"], strict=True))[: None if work in SUPERVISED else 1]:
        if work == "generation":
            equal = sum(one == another for one, another in zip(mine["answers"], theirs["answers"], strict=True))
            # Half precision turns a near tie now and then.
            if equal < len(mine["answers"]) * (1 if dtype == "fp32" else 0.5):
                return f"only {equal} of {len(mine['answers'])} greedy answers are the same"
            continue
        # Any pairs have a loss near log 2, so in bf16 the loss alone would not show that the rows are the same.
        if "peers_tokens" in mine and not math.isclose(mine["check"]["tokens"], mine["peers_tokens"], rel_tol=0.02):
            return f"{mine['check']['tokens']:.0f} tokens against {mine['peers_tokens']}"
        for name in ["loss"] if work in SUPERVISED else ["reward", "log_prob"]:
            values = mine["check"][name], theirs["check"][name]
            if not math.isclose(*values, rel_tol=tolerance, abs_tol=tolerance):
                return f"the {name} is {values[0]:.4g} against {values[1]:.4g}"
    return None
