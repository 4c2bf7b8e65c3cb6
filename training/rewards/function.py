"""A user's reward function, called as TRL calls one."""

import asyncio
import copy
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from data_utils.common.user_code import load_module, raised
from data_utils.errors import did_you_mean, quoted
from training.config.rewards import split_function
from training.errors import RewardError, UserError
from training.rewards.sample import Sample


class RewardFunction:
    def __init__(self, given: str) -> None:
        path, self.name = split_function(given)
        module = load_module(str(path), "--reward_function", again_if_edited=True)
        self._function: Any = getattr(module, self.name, None)
        if not callable(self._function):
            known = [name for name, value in vars(module).items() if callable(value)]
            raise UserError(f"{path} has no function {self.name}.{did_you_mean(self.name, known)}")
        self.parameters = inspect.signature(self._function).parameters
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        if not samples:
            return []
        names = list(dict.fromkeys(name for sample in samples for name in sample.columns))
        try:
            returned = self._call(samples, names)
        except (Exception, SystemExit) as error:
            raise self._error(f"raised {raised(error)}, on {self._culprit(samples, names)}") from None
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple):
            raise self._error(f"returned {quoted(repr(returned))}, not a list, for {_batch(samples)}")
        if len(values) != len(samples):
            raise self._error(f"returned {len(values)} rewards for {_batch(samples)}")
        for value, sample in zip(values, samples, strict=True):
            if not _is_finite_number(value):
                raise self._error(f"returned {quoted(repr(value))}, not a finite number, for {sample}")
        return [float(value) for value in values]

    def _call(self, samples: Sequence[Sample], names: Sequence[str]) -> Any:
        arguments: dict[str, Any] = {name: [sample.columns.get(name) for sample in samples] for name in names}
        arguments["prompts"] = [_prompt(sample) for sample in samples]
        arguments["completions"] = [_completion(sample) for sample in samples]
        if all(sample.completion_ids is not None for sample in samples):
            arguments["completion_ids"] = [sample.completion_ids for sample in samples]
        taken = {name: value for name, value in arguments.items() if self._takes_all or name in self.parameters}
        returned = self._function(**copy.deepcopy(taken))  # it may edit them, and other functions come after it
        return _awaited(returned) if inspect.isawaitable(returned) else returned

    def _culprit(self, samples: Sequence[Sample], names: Sequence[str]) -> str:
        for sample in samples:
            try:
                self._call([sample], names)
            except (Exception, SystemExit):
                return str(sample)
        return f"{_batch(samples)}, and on none of them alone"

    def _error(self, fault: str) -> RewardError:
        return RewardError(f"The reward function {self.name} {fault}.")


def _prompt(sample: Sample) -> str | list[Mapping[str, str]]:
    return [turn.message() for turn in sample.turns] if sample.as_messages else sample.prompt


def _completion(sample: Sample) -> str | list[Mapping[str, str]]:
    return [{"role": "assistant", "content": sample.completion}] if sample.as_messages else sample.completion


def _batch(samples: Sequence[Sample]) -> str:
    return f"{len(samples)} answers, the first of which is {samples[0]}"


def _is_finite_number(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and math.isfinite(value) and abs(value) < 1e30  # fp32 must hold it
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's clients bind to it; in a thread, since a notebook's has a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reward functions", daemon=True).start()
    return loop


def _awaited(result: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await result

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop()).result()
