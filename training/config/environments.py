"""The settings of episodes with tools."""

from contextlib import suppress
from dataclasses import dataclass

from training.config.fields import Settings, setting
from training.config.rewards import FunctionName
from training.errors import UserError

LONGEST_TIMEOUT = 10**6


@dataclass(kw_only=True)
class EnvironmentSettings(Settings):
    environment: str | None = setting(None, "FILE.py:NAME of a class whose public methods are the model's tools")
    max_tool_calling_iterations: int | None = setting(
        None, "turns of an episode whose calls are run (default: as many as fit)", at_least=1, needs="environment"
    )
    tool_timeout: float = setting(
        60.0,
        "seconds after which a call gets an error for its result",
        above=0,
        at_most=LONGEST_TIMEOUT,
        needs="environment",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.environment:
            environment_name(self.environment)
        if self.environment and getattr(self, "tensor_parallel_size", 1) > 1:
            raise UserError(
                "--environment does not work with --tensor_parallel_size: each rank would call the tools. Use ZeRO-3."
            )

    @property
    def has_reward_model(self) -> bool:
        """Without one, the reward must come from the environment or a function."""
        return bool(getattr(self, "reward_model_name_or_path", None))


def environment_name(given: str) -> FunctionName:
    """It is written as a reward function's is."""
    with suppress(UserError):
        if (name := FunctionName.of(given)).source:
            return name
    raise UserError(f"--environment takes FILE.py:NAME or module:name, such as shop.py:Shop, not {given!r}.")
