"""What the actor minimises, and over which tokens."""

from dataclasses import dataclass
from typing import Literal

from training.algorithms.tables import CLIPRANGE, POLICY_LOSSES, Clips, RewardScaling
from training.config.fields import Settings, setting
from training.errors import UserError


@dataclass(kw_only=True)
class PolicyLossSettings(Settings):
    loss_type: str = setting(
        "dapo", "the policy loss; dapo is PPO's clipped loss, averaged over an update's tokens", choices=POLICY_LOSSES
    )
    cliprange: float | None = setting(None, "clip of the policy ratio (default: 0.2; gspo: 0.0003)", above=0)
    epsilon_high: float | None = setting(
        None,
        "the clip above 1 (default: --cliprange; gspo: 0.0004 without that); "
        "for cispo the cap on the ratio itself (default: 5)",
        above=0,
    )
    scale_rewards: Literal["group", "batch", "none"] | None = setting(
        None,
        "whose standard deviation divides GRPO's advantages; also true or false (default: group; dr_grpo: none)",
        spellings={"true": "group", "false": "none"},
    )
    mask_truncated_completions: bool = setting(False, "learn nothing from the tokens of an answer that hit a limit")
    top_p: float = setting(
        1.0, "sample from the fewest tokens with this much probability, and train on those alone", above=0, at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        own = POLICY_LOSSES[self.loss_type]
        if own.caps_ratio and self.cliprange not in (None, CLIPRANGE):
            raise UserError(
                f"--cliprange (--epsilon) has no effect with --loss_type {self.loss_type}, "
                "which has only the cap --epsilon_high. Leave it out."
            )
        if self.epsilon_high is None and (self.cliprange is None or own.caps_ratio):
            self.epsilon_high = own.epsilon_high
        self.cliprange = self.cliprange or own.cliprange

    @property
    def clips(self) -> Clips:
        assert self.cliprange
        return Clips(self.cliprange, self.epsilon_high or self.cliprange)

    @property
    def reward_scaling(self) -> RewardScaling:
        return self.scale_rewards or POLICY_LOSSES[self.loss_type].scale_rewards
