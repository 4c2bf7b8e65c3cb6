"""What an answer is scored by, in PPO and in evaluation."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from data_utils.errors import did_you_mean
from training.config.fields import Settings, no_effect, setting
from training.errors import UserError

BUILT_IN_REWARDS = ("math", "exact", "regex", "json", "think_format")
_SECONDS_PER_ANSWER = 10
_SECONDS_PER_CALL = 300


@dataclass(kw_only=True)
class RewardSettings(Settings):
    """The reward functions, the weights and the penalties."""

    reward_function: list[str] | None = setting(
        None,
        f"{', '.join(BUILT_IN_REWARDS)}, or FILE.py:NAME or module:name of functions f(prompts, completions, "
        "**columns) that return a number or None for each answer",
    )
    reward_function_weights: list[float] | None = setting(
        None, "one for each function (default: 1)", needs="reward_function"
    )
    reward_column: str | None = setting(
        None, "the column that math and exact compare with (default: answer, solution or another usual name)"
    )
    reward_pattern: str | None = setting(None, "what regex searches for (default: each row's pattern column)")
    reward_timeout: float | None = setting(
        None,
        f"seconds for one call of a function (default: {_SECONDS_PER_ANSWER} an answer, at least {_SECONDS_PER_CALL})",
        above=0,
        at_most=10**6,
    )
    reward_model_weight: float = setting(1.0, "weight of the reward model's score; 0 leaves it out")
    length_penalty: float = setting(0.0, "taken off the reward for each token of an answer")
    missing_eos_penalty: float = setting(0.0, "taken off the reward of an answer that hit the limit", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        functions = self.reward_function or []
        weights = self.reward_function_weights
        for given in functions:
            FunctionName.of(given)
        for name, takers in (("reward_column", ("math", "exact")), ("reward_pattern", ("regex",))):
            if getattr(self, name) and not set(takers) & set(functions):
                raise no_effect(name, f"--reward_function {' or '.join(takers)}")
        has_functions = functions or getattr(self, "environment", None)
        if self.reward_timeout and not has_functions:
            raise no_effect("reward_timeout", "--reward_function")
        try:
            re.compile(self.reward_pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(f"--reward_pattern {self.reward_pattern} is no regular expression ({error}).") from None
        if weights and len(weights) != len(functions):
            raise UserError(
                f"--reward_function_weights has {len(weights)} numbers for {len(functions)} functions. Give one each."
            )
        if self.reward_model_weight == 0 and not has_functions:
            raise UserError("--reward_model_weight 0 leaves no reward. Add a --reward_function.")

    def seconds_for(self, answers: int) -> float:
        """The time limit of one call of a function."""
        return self.reward_timeout or max(_SECONDS_PER_CALL, _SECONDS_PER_ANSWER * answers)

    @property
    def scores_text(self) -> bool:
        """Then the cache keeps the prompts' turns beside their token ids."""
        return bool(self.reward_function or getattr(self, "environment", None))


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


class FunctionName(NamedTuple):
    """An entry of --reward_function."""

    source: str  # a file or a module; empty for a built-in reward
    name: str

    @classmethod
    def of(cls, given: str) -> "FunctionName":
        source, _, name = given.rpartition(":")
        has_source = source.endswith(".py") or all(map(str.isidentifier, source.split(".")))
        if given not in BUILT_IN_REWARDS and not (has_source and name.isidentifier()):
            raise UserError(
                f"--reward_function takes {', '.join(BUILT_IN_REWARDS)}, FILE.py:NAME or module:name, such as "
                f"rewards.py:is_correct, not {given!r}.{did_you_mean(given.lower(), BUILT_IN_REWARDS)}"
            )
        return cls(source, name)

    @property
    def file(self) -> Path | None:
        return Path(os.path.expanduser(self.source)) if self.source.endswith(".py") else None

    def from_any_folder(self) -> str:
        """With a file's full path."""
        return f"{self.file.resolve()}:{self.name}" if self.file else str(self)

    def __str__(self) -> str:
        return f"{self.source}:{self.name}" if self.source else self.name


def function_files(functions: list[str] | None) -> list[Path]:
    """Those that --reward_function names."""
    return [file for given in functions or () if (file := FunctionName.of(given).file)]
