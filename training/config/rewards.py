"""What an answer is scored by, in PPO and in evaluation."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from training.config.fields import Settings, setting
from training.errors import UserError


@dataclass(kw_only=True)
class RewardSettings(Settings):
    """The reward functions, the weights and the penalties."""

    reward_function: list[str] | None = setting(
        None, "FILE.py:NAME of functions f(prompts, completions, **columns) that return a number for each answer"
    )
    reward_function_weights: list[float] | None = setting(
        None, "one for each function (default: 1)", needs="reward_function"
    )
    reward_model_weight: float = setting(1.0, "weight of the reward model's score; 0 leaves it out")
    length_penalty: float = setting(0.0, "taken off the reward for each token of an answer")
    missing_eos_penalty: float = setting(0.0, "taken off the reward of an answer that hit the limit", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        functions = self.reward_function or []
        weights = self.reward_function_weights
        for given in functions:
            split_function(given)
        if weights and len(weights) != len(functions):
            raise UserError(
                f"--reward_function_weights has {len(weights)} numbers for {len(functions)} functions. Give one each."
            )
        if self.reward_model_weight == 0 and not functions:
            raise UserError("--reward_model_weight 0 leaves no reward. Add a --reward_function.")

    @property
    def scores_text(self) -> bool:
        """Then the cache keeps the prompts' turns beside their token ids."""
        return bool(self.reward_function)


@dataclass(kw_only=True)
class RewardModelSettings(RewardSettings):
    """Those, and a reward model that is not the critic."""

    reward_model_name_or_path: str | None = setting(
        None, "a reward model, or any sequence classifier with its own tokenizer"
    )
    reward_label: str | None = setting(
        None, "of a classifier with several labels, the good one: its name or number", needs="reward_model_name_or_path"
    )
    reward_model_input: Literal["dialogue", "answer"] = setting(
        "dialogue",
        "what that model reads: the prompt with the answer, or the answer alone",
        needs="reward_model_name_or_path",
    )

    def __post_init__(self) -> None:
        if type(self.reward_label) is int:  # a label may be given by its number
            self.reward_label = str(self.reward_label)
        super().__post_init__()
        if self.reward_model_name_or_path and self.reward_model_weight == 0:
            raise UserError("--reward_model_name_or_path has no effect at --reward_model_weight 0. Leave one out.")


def split_function(given: str) -> tuple[Path, str]:
    """The file and the name in FILE.py:NAME."""
    file, _, name = given.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise UserError(f"--reward_function takes FILE.py:NAME, such as rewards.py:is_correct, not {given!r}.")
    return Path(os.path.expanduser(file)), name
