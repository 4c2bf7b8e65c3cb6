"""One entry of --reward_function: it is loaded, called within a time limit, and held to a number for each answer."""

import inspect
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from data_utils.common.time_limit import OutOfTime, begin_awaiting, call_within, in_background
from data_utils.common.user_code import load_named, place_of, raised
from data_utils.errors import listed, quoted
from training.config.rewards import FunctionName, RewardSettings
from training.environments.environment import Instance
from training.errors import RewardError, UserError
from training.rewards.arguments import Signature, Trainer, column_for
from training.rewards.built_in import BuiltIn, built_in
from training.rewards.sample import Sample

Rewards = list[float | None]  # None where a function does not apply
_FAILURES = (Exception, SystemExit, OutOfTime)


class RewardFunction:
    def __init__(self, given: str, settings: RewardSettings | None = None) -> None:
        self._settings = settings or RewardSettings()
        name = FunctionName.of(given)
        self.name = name.name
        self._function = _load(name) if name.source else built_in(name.name, self._settings)
        self._signature = Signature(self._function)
        self.parameters = self._signature.parameters
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def __call__(self, samples: Sequence[Sample]) -> Rewards:
        return self.begin(samples, Trainer())()

    def begin(self, samples: Sequence[Sample], trainer: Trainer) -> Callable[[], Rewards]:
        """What is returned gives the rewards. Until it is called, an async function goes on beside others."""
        if not samples:
            return list
        names = list(dict.fromkeys(name for sample in samples for name in sample.columns))
        try:
            result = self._begin(samples, names, trainer)
        except _FAILURES as error:
            raise self._failure(error, samples, names, trainer) from None

        def rewards() -> Rewards:
            try:
                returned = result()
            except _FAILURES as error:
                raise self._failure(error, samples, names, trainer) from None
            return self._checked(returned, samples)

        return rewards

    def check_columns(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Refuses data in which no row has what the function needs. It reads only as far as it must."""
        function = self._function
        is_built_in = isinstance(function, BuiltIn)
        missing = list(function.columns[:1]) if isinstance(function, BuiltIn) else self._signature.required
        seen: dict[str, object] = {}
        for row in rows if missing else ():
            seen |= row
            if isinstance(function, BuiltIn):
                function.check(row)
                missing = [] if function.references(row) else missing
            else:
                missing = [name for name in missing if not column_for(name, row)]
            if not (missing or (is_built_in and self.name == "regex")):
                break
        if missing:
            others = f"The columns beside the prompt are {listed(seen)}." if seen else "The data has only prompts."
            advice = (
                f"Add it, or pass {function.flag} or another --reward_function."
                if isinstance(function, BuiltIn)
                else "Add it, or rename one."
            )
            raise UserError(
                f"The reward function {self.name} needs a column {quoted(missing[0])}, and no row has one with a "
                f"value. {others} {advice}"
            )
        self._signature.is_checked = True

    def _begin(self, samples: Sequence[Sample], names: Sequence[str], trainer: Trainer) -> Callable[[], Any]:
        function = self._function
        seconds = self._settings.seconds_for(len(samples))
        if isinstance(function, BuiltIn):
            returned = call_within(seconds, lambda: list(map(function, samples)))
        else:
            arguments = self._signature.arguments(samples, names, trainer)
            returned = call_within(seconds, lambda: function(**arguments))
        return begin_awaiting(seconds, returned) if inspect.isawaitable(returned) else lambda: returned

    def _checked(self, returned: Any, samples: Sequence[Sample]) -> Rewards:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple):
            raise self._error(f"returned {quoted(repr(returned))}, not a list, for {_batch(samples)}")
        if len(values) != len(samples):
            raise self._error(f"returned {len(values)} rewards for {_batch(samples)}")
        for value, sample in zip(values, samples, strict=True):
            if value is not None and not _is_finite_number(value):
                raise self._error(f"returned {quoted(repr(value))}, not a finite number, for {_row(sample)}")
        return [None if value is None else float(value) for value in values]

    def _failure(
        self, error: BaseException, samples: Sequence[Sample], names: Sequence[str], trainer: Trainer
    ) -> RewardError:
        seconds = self._settings.seconds_for(len(samples))
        fault = f"raised {raised(error)}"
        if isinstance(error, OutOfTime):
            fault = f"took over {seconds:g} seconds (--reward_timeout){place_of(error)}"
        deadline = time.monotonic() + seconds
        for tried, sample in enumerate(samples):
            if time.monotonic() > deadline:
                return self._error(f"{fault}, on {_batch(samples)}, and on none of the first {tried} alone")
            try:
                if len(samples) == 1:
                    raise error
                self._begin([sample], names, trainer)()
            except _FAILURES:
                return self._error(f"{fault}, on {_row(sample)}")
        return self._error(f"{fault}, on {_batch(samples)}, and on none of them alone")

    def _error(self, fault: str) -> RewardError:
        return RewardError(f"The reward function {self.name} {fault}.")


class EnvironmentReward(RewardFunction):
    """The environment's own `get_reward`. Each episode's runs on the thread of its tools, beside the others."""

    def __init__(self, name: str, settings: RewardSettings) -> None:
        self._settings = settings
        self.name = name
        self.parameters = Signature(lambda: None).parameters
        self.is_async = False

    def check_columns(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """It takes none."""

    def _begin(self, samples: Sequence[Sample], names: Sequence[str], trainer: Trainer) -> Callable[[], Any]:
        begun = [in_background(each.instance.reward) for each in samples if isinstance(each.instance, Instance)]
        return partial(call_within, self._settings.seconds_for(len(samples)), lambda: [each.result() for each in begun])


def _load(name: FunctionName) -> Callable[..., Any]:
    function = load_named(name.source, name.name, "--reward_function", "function")
    try:
        inspect.signature(function)
    except ValueError:
        raise UserError(f"--reward_function {name} is no reward function: it takes no keywords.") from None
    return function


def _row(sample: Sample) -> str:
    columns = quoted(", ".join(f"{name}={value!r:.80}" for name, value in sample.columns.items()), 300)
    return f"{sample} and the columns {columns}" if sample.columns else str(sample)


def _batch(samples: Sequence[Sample]) -> str:
    return f"{len(samples)} answers, the first of which is {samples[0]}"


def _is_finite_number(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and math.isfinite(value) and abs(value) < 1e30  # fp32 must hold it
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
