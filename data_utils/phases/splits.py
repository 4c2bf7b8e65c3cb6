"""Gives every distinct prompt one phase and one side of train and eval."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from data_utils.common.key_sets import Keys
from data_utils.errors import DataError
from data_utils.examples.conversation import Dialogue, Example

PIPELINE_SPLIT = "2,4,4"


class Phase(IntEnum):
    SFT = 1
    REWARD = 2
    PPO = 3

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def sole_split(self) -> str:
        """The `--data_split` that gives this phase everything."""
        return ",".join(str(int(phase is self)) for phase in Phase)


class Holds(IntEnum):
    """The most that a row has to train on."""

    PROMPT = 0
    ANSWER = 1  # or plain text
    PAIR = 2

    @classmethod
    def of(cls, example: Example) -> "Holds":
        if example.tied or (example.rejected_text or "").strip():
            return cls.PAIR
        return cls.ANSWER if example.chosen_text or example.text or example.unanswered else cls.PROMPT


@dataclass(frozen=True)
class SplitPlan:
    """How the prompts are shared among the phases."""

    data_split: str
    # The pairs are split by PIPELINE_SPLIT, and a phase also takes the shares that are 0 here.
    # Other rows go to the phase that can use them.
    by_use: bool = False
    # Dialogues stay together, and a test file is held out. Off only for stored runs that were split without that.
    guards_held_out: bool = True

    @property
    def shares(self) -> tuple[float, ...]:
        return parse_split(self.data_split)


def parse_split(data_split: str) -> tuple[float, ...]:
    """The three phases' shares, summing to 1."""
    try:
        weights = [float(part) for part in data_split.split(",")]
    except ValueError:
        weights = []
    if len(weights) != len(Phase) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise DataError(
            f"--data_split {data_split} is not valid. Give three shares for SFT, reward and PPO, "
            "none negative and not all zero, such as 2,4,4."
        )
    return tuple(weight / sum(weights) for weight in weights)


def prompt_key(prompt: Dialogue, seed: int) -> int:
    """A seeded hash that is the same in every process. Sorting by it shuffles the prompts."""
    text = json.dumps([seed, [(turn.role, turn.content.strip()) for turn in prompt]])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def phase_share(sorted_keys: Keys, shares: Sequence[float], phase: Phase) -> Keys:
    counts = apportion(len(sorted_keys), shares)
    start = sum(counts[: phase - 1])
    return sorted_keys[start : start + counts[phase - 1]]


def hold_out(keys: Keys, eval_fraction: float) -> Keys:
    """The first prompts, for evaluation: at least one if any are asked for, and never all."""
    if eval_fraction == 0 or len(keys) < 2:
        return keys[:0]
    return keys[: apportion(len(keys), (eval_fraction, 1 - eval_fraction))[0]]


def apportion(total: int, shares: Sequence[float]) -> list[int]:
    """Whole counts by largest remainder. No share above zero goes empty while another has one to spare."""
    counts = [int(total * share) for share in shares]
    wanted = [index for index, share in enumerate(shares) if share > 0]
    for index in sorted(wanted, key=lambda index: counts[index] - total * shares[index])[: total - sum(counts)]:
        counts[index] += 1
    for index in wanted:
        if counts[index] == 0 and max(counts) > 1:
            counts[counts.index(max(counts))] -= 1
            counts[index] = 1
    return counts
