"""The Markdown of the speed table, from the saved results."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from agreement import Result, disagreement
from jobs import SUPERVISED
from peers import BF16_WEIGHTS

Sides = dict[str, Result]
OURS = {"bf16": "ours in bf16", "fp32": "ours in fp32"}
PLACE = re.compile(r"(?<=<!-- `make bench` writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)

_NAMES = {"sft": "SFT", "reward": "Reward", "dpo": "DPO", "generation": "Generation", "ppo": "PPO", "grpo": "GRPO"}
# The targets are a CPU's.
_AGAINST_PEERS = {"sft": 1.7, "reward": 2, "dpo": 2.5, "generation": 1, "ppo": 3.2, "grpo": 1.5}
_AGAINST_FP32 = 2
_SHARES = {"sft": 0.8, "reward": 0.75, "dpo": 0.75}
_SECONDS_TO_FAIL = 1


@dataclass
class _Page:
    setup: dict[str, Any]
    speeds: list[list[str]] = field(default_factory=list)
    sides: list[list[str]] = field(default_factory=list)
    unmeasured: list[str] = field(default_factory=list)

    def add(self, work: str, sides: Sides) -> None:
        name = _NAMES[work]
        dtype = self.setup["dtype"]
        self.unmeasured += [f"{name}, {side} ({each['reason']})" for side, each in sides.items() if "reason" in each]
        sides = {side: result for side, result in sides.items() if "steps" in result}
        if not (ours := sides.get(OURS[dtype])):
            self.unmeasured.append(name)
            return
        target = None if work in SUPERVISED and dtype == "fp32" else _AGAINST_PEERS[work]
        peers = [result for side, result in sides.items() if side not in OURS.values()]
        for peer in sorted(peers, key=lambda peer: _ratio(peer, ours)):
            self._compare(work, ours, peer, target)
        if not peers:
            self.speeds.append([f"{name} in {dtype}", _seconds(ours), "", "", ""])
        if fp32 := sides.get(OURS["fp32"]):
            if dtype == "bf16":
                self._compare(work, ours, fp32, _AGAINST_FP32)
            if work in SUPERVISED:
                self._share(work, fp32)
        least = min((peer["above_state"] for peer in peers), default=None)
        for result in [*(sides[side] for side in OURS.values() if side in sides), *peers]:
            star = self._star(result is ours and least is not None and ours["above_state"] > least)
            memory = [f"{result['above_state'] / 1e9:.2f}{star}", f"{result['peak'] / 1e9:.2f}"]
            tokens = sum(len(answer) for step in result["steps"][1:] for answer in step["answers"])
            self.sides.append([name, _label(result), ", ".join(result.get("tuning", ())), *memory, str(tokens or "")])

    def add_mistakes(self, sides: Sides) -> None:
        found = sides.get(OURS[self.setup["dtype"]], {}).get("seconds", {})
        for name, seconds in found.items():
            cell = self._judged(f"{seconds:.2f} s", seconds >= _SECONDS_TO_FAIL, f"{_SECONDS_TO_FAIL} s")
            self.speeds.append([f"A mistyped {name} fails", cell, "", "", ""])
        if not found:
            self.unmeasured.append("mistyped paths and columns")

    def _compare(self, work: str, ours: Result, other: Result, target: float | None) -> None:
        dtype = self.setup["dtype"]
        ratio = _ratio(other, ours)
        cell = f"{ratio:.2f}" if target is None else self._judged(f"{ratio:.2f}", ratio < target, f"{target:g}")
        if difference := disagreement(work, dtype, ours, other):
            cell = f"none: {difference}"
        self.speeds.append([f"{_NAMES[work]} in {dtype}", _seconds(ours), _label(other), _seconds(other), cell])

    def _share(self, work: str, ours: Result) -> None:
        rate = median(step["matmul_rate"] for step in ours["steps"])
        share = median(step["flops"] / step["seconds"] / rate for step in ours["steps"][1:])
        cell = self._judged(f"{share:.0%}", share < _SHARES[work], f"{_SHARES[work]:.0%}")
        self.speeds.append(
            [f"{_NAMES[work]} in fp32", _seconds(ours), "matmul rate", f"{rate / 1e9:.0f} GFLOP/s", cell]
        )

    def _judged(self, figure: str, is_missed: bool, target: str) -> str:
        return figure if self.setup["on_gpu"] else f"{figure}{self._star(is_missed)} ({target})"

    def _star(self, is_missed: bool) -> str:
        return "\\*" if is_missed and not self.setup["on_gpu"] else ""


def render(setup: dict[str, Any], rows: dict[str, Sides]) -> str:
    page = _Page(setup)
    for work in _NAMES:
        page.add(work, rows.get(work, {}))
    page.add_mistakes(rows.get("mistakes", {}))
    if setup["dtype"] != "bf16":
        page.unmeasured.append("bf16, for which this hardware has no instructions")
    if not setup["on_gpu"]:
        if "amx_bf16" not in setup["hardware"]:
            page.unmeasured.append("a CPU with AMX, for which the target against our own fp32 is set")
        page.unmeasured.append("a GPU")
    scale = f", with {setup['scale']} times the batch" if setup["scale"] > 1 else ""
    parts = [
        f"{setup['model'].rstrip('/').rpartition('/')[2]} on {setup['hardware']}{scale}:",
        "\n".join(_table(["Work", "Ours", "Against", "Theirs", "Ratio or share (target)"], page.speeds)),
        "\n".join(
            _table(["Work", "Side", "Fastest tuning", "GB above state", "GB in all", "Tokens sampled"], page.sides)
        ),
    ]
    if any(BF16_WEIGHTS in cells[2] for cells in page.sides):
        parts.append(f"With {BF16_WEIGHTS} TRL keeps no fp32 copy, and so loses small updates that our side keeps.")
    if page.unmeasured:
        parts.append(f"Not measured: {'; '.join(page.unmeasured)}.")
    return "\n\n".join(parts) + "\n"


def placed(text: str, page: str) -> str:
    """`page` with `text` in place of its table."""
    return PLACE.sub(lambda _: f"\n{text}\n", page)


def _table(columns: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    yield from (f"| {' | '.join(cells)} |" for cells in rows)


def _label(result: Result) -> str:
    release = ".".join(result.get("version", "").split(".")[:2])
    name = "Transformers' `generate`" if result["side"] == "generate" else result["side"]
    return f"{name} {release}".strip()


def _ratio(slow: Result, fast: Result) -> float:
    """Step by step, since the steps' rows differ in length."""
    steps = zip(slow["steps"][1:], fast["steps"][1:], strict=True)
    return median(one["seconds"] / other["seconds"] for one, other in steps)


def _seconds(result: Result) -> str:
    return f"{median(step['seconds'] for step in result['steps'][1:]):.3g} s"
