"""The three phases, and the plan by which prompts are shared among them."""

import math
from dataclasses import dataclass
from enum import IntEnum

from data_utils.errors import DataError

PIPELINE_SPLIT = "2,4,4"


class Phase(IntEnum):
    """Numbered as DeepSpeed-Chat's `train_phase`. DPO trains on the reward phase's pairs."""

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
