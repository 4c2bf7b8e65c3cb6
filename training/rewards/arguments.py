"""The keyword arguments of a user's reward function, as TRL passes them."""

import copy
import inspect
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.examples.cells import plain, text_of
from training.environments.environment import Instance
from training.rewards.sample import Sample

logger = logging.getLogger(__name__)

_OF_THE_ANSWERS = ("prompts", "completions", "completion_ids", "environments")
_OF_THE_TRAINER = ("trainer_state", "log_metric", "log_extra")
_SYNONYMS = {"answer": "solution", "solution": "answer"}
_MESSAGES = re.compile(r"(typing\.)?list\[(typing\.)?list\[(typing\.)?dict[^|]*", re.IGNORECASE)


class TrainerState(NamedTuple):
    """What schedules read of Transformers' class of that name."""

    global_step: int  # the steps that are done
    max_steps: int
    epoch: float


@dataclass
class Trainer:
    """What a function may ask of its caller, and tell it."""

    steps_done: Callable[[], int] = int
    max_steps: int = 1
    epochs_per_step: float = 0.0
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @contextmanager
    def as_at(self, step: int) -> Iterator[None]:
        """To score answers again as they were scored then, or a schedule would pass for a mended function."""
        steps_done = self.steps_done
        self.steps_done = lambda: step
        try:
            yield
        finally:
            self.steps_done = steps_done
            self.logged.clear()

    def arguments(self) -> dict[str, object]:
        step = self.steps_done()
        return {
            "trainer_state": TrainerState(step, self.max_steps, step * self.epochs_per_step),
            "log_metric": lambda name, value: self.logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: logger.debug("%s: %r", column, values),
        }


class Signature:
    """Gives a function what it takes."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.parameters = inspect.signature(function).parameters
        named = [each for each in self.parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._columns = [each for each in named if each.name not in (*_OF_THE_ANSWERS, *_OF_THE_TRAINER)]
        self.required = [each.name for each in self._columns if each.default is each.empty]
        self.is_checked = False  # the data is known to have those, though a batch may not
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())
        # A function that takes **columns may expect nothing else there, so these go only where the code names them.
        code = _code_of(function) if self._takes_all else ""
        self._of_the_trainer = [name for name in _OF_THE_TRAINER if name in self.parameters or name in code]

    def arguments(self, samples: Sequence[Sample], names: Collection[str], trainer: Trainer) -> dict[str, Any]:
        """`names` are the batch's columns. The values are copies, as other functions come after this one."""
        found: dict[str, Any] = {name: [sample.columns.get(name) for sample in samples] for name in names}
        for name in self.required:
            columns = [column_for(name, sample.columns) for sample in samples]
            if self.is_checked or any(columns):
                found[name] = [each.columns.get(column or name) for each, column in zip(samples, columns, strict=True)]
        for name in (each.name for each in self._columns if self._annotation(each.name) == "list[str]"):
            if name in found:  # JSON and Excel have numbers where CSV has text
                found[name] = [text_of(each, name) if type(each) in (int, float) else each for each in found[name]]
        as_messages = bool(_MESSAGES.fullmatch(self._annotation("completions")))
        found["prompts"] = [_prompt(sample, as_messages) for sample in samples]
        found["completions"] = [_completion(sample, as_messages) for sample in samples]
        if all(sample.completion_ids is not None for sample in samples):
            found["completion_ids"] = [sample.completion_ids for sample in samples]
        taken = {name: value for name, value in found.items() if self._takes_all or name in self.parameters}
        given = {name: trainer.arguments()[name] for name in self._of_the_trainer} | copy.deepcopy(taken)
        environments = [sample.instance.object for sample in samples if isinstance(sample.instance, Instance)]
        if environments and (self._takes_all or "environments" in self.parameters):
            given["environments"] = environments
        return given

    def _annotation(self, name: str) -> str:
        return str(self.parameters[name].annotation) if name in self.parameters else ""


def column_for(parameter: str, row: Mapping[str, Any]) -> str | None:
    """That of its very name, else of another spelling."""
    if parameter in row:
        return parameter
    by_plain_name = {plain(name): name for name in row}
    return by_plain_name.get(plain(parameter)) or by_plain_name.get(_SYNONYMS.get(parameter, ""))


def _code_of(function: Callable[..., object]) -> str:
    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    with suppress(OSError):
        return Path(getattr(module, "__file__", None) or "").read_text(errors="replace")
    return ""


def _prompt(sample: Sample, as_messages: bool) -> str | list[Mapping[str, str]]:
    as_messages = as_messages or sample.as_messages or sample.transcript is not None
    return [turn.message() for turn in sample.turns] if as_messages else sample.prompt


def _completion(sample: Sample, as_messages: bool) -> str | list[Mapping[str, str]]:
    if sample.transcript:
        return [turn.message() for turn in sample.transcript.turns]
    if as_messages or sample.as_messages:
        return [{"role": "assistant", "content": sample.completion}]
    return sample.completion
