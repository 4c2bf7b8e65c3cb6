"""A user's environment, by the convention of TRL's `environment_factory`: a class whose methods are the tools."""

import copy
import inspect
import json
import random
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple

import numpy as np

from data_utils.common.time_limit import in_background
from data_utils.common.user_code import load_named, raised
from data_utils.errors import quoted, summary_of
from data_utils.examples.cells import plain
from data_utils.examples.conversation import Dialogue, ToolCall, Tools
from training.config.data import SplitSettings, is_example
from training.config.environments import LONGEST_TIMEOUT, EnvironmentSettings, environment_name
from training.environments.transcript import Transcript
from training.environments.worker import Worker
from training.errors import RewardError, UserError

_NO_TOOLS = ("reset", "get_reward")
_PROMPT_COLUMNS = ("problem", "question", "query", "instruction")
_LEAST_SECONDS_TO_START = 60.0
_SEEDING = threading.Lock()


class UnrepeatableError(RewardError):
    """An episode's calls gave other results when they were made again."""


class Result(NamedTuple):
    text: str
    failed: bool = False

    @classmethod
    def error(cls, message: str) -> "Result":
        return cls(_encodable(str({"error": message})), True)


class Environment:
    """Constructing one runs its file."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        assert settings.environment
        if isinstance(settings, SplitSettings) and is_example(settings.data_path):
            raise UserError(
                "--environment needs --data_path, or it would get the built-in example's prompts. "
                'If its reset sets the task, give a row such as {"seed": 1} for each task that it is to draw.'
            )
        self.seconds = settings.tool_timeout
        self.max_iterations = settings.max_tool_calling_iterations
        self.factory = load_named(*environment_name(settings.environment), "--environment", "class")
        try:
            kind = self.factory if inspect.isclass(self.factory) else type(self.factory())
        except Exception as error:
            raise UserError(f"--environment {settings.environment} raised {raised(error)}.") from None
        self.name = kind.__name__
        self.has_reward = callable(getattr(kind, "get_reward", None))
        methods = inspect.getmembers(kind, inspect.isfunction)
        self.methods = {name: method for name, method in methods if not (name.startswith("_") or name in _NO_TOOLS)}
        if not self.methods:
            raise UserError(f"The environment {self.name} has no tools. Give it a public method.")

    @cached_property
    def tools(self) -> Tools:
        """Their JSON schemas, from the signatures and the docstrings."""
        return tuple(self._schema(name, method) for name, method in self.methods.items())

    def replayed(self, episodes: Sequence[tuple[Transcript, Dialogue, Mapping[str, Any]]]) -> list["Instance"]:
        """New instances in the states in which some episodes ended, from their transcripts, prompts and columns."""

        def replay(instance: Instance, transcript: Transcript) -> bool:
            answers = [turn for turn in transcript.turns if turn.role == "assistant"]
            for turn in answers[: transcript.iterations]:
                for call in turn.tool_calls:
                    instance.call(call)
            return instance.checksum == transcript.checksum

        instances = [Instance(self, prompt, columns, transcript.seed) for transcript, prompt, columns in episodes]
        pairs = zip(instances, episodes, strict=True)
        replays = [in_background(partial(replay, instance, episode[0])) for instance, episode in pairs]
        if [each.result() for each in replays].count(False):
            raise UnrepeatableError(f"The environment {self.name} gives an earlier episode's calls other results.")
        return instances

    def _schema(self, name: str, method: Callable[..., Any]) -> Mapping[str, Any]:
        # Environments are checked before Transformers is imported.
        from transformers.utils.chat_template_utils import DocstringParsingException, get_json_schema

        try:
            try:
                schema = get_json_schema(method)
            except DocstringParsingException:
                schema = get_json_schema(_documented(method))
        except Exception as error:  # evaluating a type hint may raise anything
            raise UserError(
                f"{self.name}.{name} cannot be described as a tool ({summary_of(error)}). "
                "Give each argument a type hint, or start the name with _ if it is no tool."
            ) from None
        return schema | {"function": schema["function"] | {"name": name}}


class Instance:
    """That of one episode, reset with its row. Raises `RewardError` if it cannot be."""

    def __init__(
        self, environment: Environment, prompt: Dialogue, columns: Mapping[str, Any], seed: Sequence[int]
    ) -> None:
        self._environment = environment
        self._worker = Worker()
        run = partial(self._worker.call, seconds=max(environment.seconds, _LEAST_SECONDS_TO_START))
        row = copy.deepcopy({**columns, "prompt": [turn.message() for turn in prompt]})
        try:
            with _seeded(seed):
                self.object = run(environment.factory)
                reset = getattr(self.object, "reset", None)
                observation = run(partial(reset, **_taken_by(reset, row, prompt))) if reset else None
        except (Exception, SystemExit) as error:
            raise self._error(f"raised {raised(error)}", prompt) from None
        observation = _joined(observation)
        if not isinstance(observation, str | None):
            raise self._error(f"returned {quoted(repr(observation))} from reset, not a text or None", prompt)
        self.observation = _encodable(observation or "")
        if not (self.observation.strip() or any(turn.content.strip() for turn in prompt)):
            raise RewardError(
                f"A row has no prompt, and {environment.name}.reset returns no text for it. "
                "Return the task there, or name its column with --data_columns prompt=COLUMN."
            )
        self.checksum = zlib.crc32(self.observation.encode())

    def call(self, call: ToolCall) -> Result:
        """Whatever goes wrong is the result."""
        result = self._result(call.name, json.loads(call.arguments))
        self.checksum = zlib.crc32(result.text.encode(), self.checksum)
        return result

    def reward(self) -> Any:
        """What its `get_reward` returns. The caller has the time limit."""
        return self._worker.call(self.object.get_reward, LONGEST_TIMEOUT)

    def _result(self, name: str, arguments: Mapping[str, Any]) -> Result:
        environment = self._environment
        if name not in environment.methods:
            return Result.error(f"Tool {name} not found. The tools are: {', '.join(environment.methods)}.")
        try:
            returned = self._worker.call(partial(getattr(self.object, name), **arguments), environment.seconds)
            return Result(_encodable(str(_joined(returned))))
        except BaseException as error:  # it comes from the tool's thread, so it is no Ctrl-C of the user's
            return Result.error(str(error) or type(error).__name__)

    def _error(self, fault: str, prompt: Dialogue) -> RewardError:
        row = quoted(prompt[-1].content, 300)
        return RewardError(f"The environment {self._environment.name} {fault}, when it started for the prompt {row}.")


def _documented(method: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for a method whose docstring is missing, or leaves out an argument."""
    stand_in = wraps(method)(lambda: None)
    text = inspect.getdoc(method) or method.__name__.replace("_", " ")
    summary, *sections = re.split("(?=Args:|Returns:|Raises:)", text, maxsplit=1)
    rest = "".join(sections)
    names = [name for name in inspect.signature(method).parameters if not re.search(rf"\b{name}:", rest)]
    missing = "".join(f"\n    {name}: {name}" for name in names)
    stand_in.__doc__ = f"{summary}\nArgs:{missing}\n{rest.removeprefix('Args:')}"
    return stand_in


def _taken_by(function: Callable[..., Any], row: Mapping[str, Any], prompt: Dialogue) -> dict[str, Any]:
    """The column that was read as the prompt is no longer in the row, so it is put back if it is asked for.

    An argument finds its column in any letter case.
    """
    parameters = inspect.signature(function).parameters
    as_read = {name: prompt[-1].content for name in _PROMPT_COLUMNS if name in parameters}
    by_plain_name = {plain(name): value for name, value in row.items()}
    respelt = {name: by_plain_name[plain(name)] for name in parameters if plain(name) in by_plain_name}
    row = {**as_read, **respelt, **row}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


@contextmanager
def _seeded(seed: Sequence[int]) -> Iterator[None]:
    """So that a task which is drawn at random is the same within a group, on any rank and after --resume."""
    number = zlib.crc32(repr(list(seed)).encode())
    with _SEEDING:
        states = random.getstate(), np.random.get_state()
        random.seed(number)
        np.random.seed(number)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _joined(returned: object) -> object:
    """TRL takes a list of content blocks for a text."""
    blocks = returned if isinstance(returned, list) else []
    if blocks and all(isinstance(block, dict) and block.get("type") == "text" and "text" in block for block in blocks):
        return "".join(str(block["text"]) for block in blocks)
    return returned


def _encodable(text: str) -> str:
    """A tokenizer refuses half of a surrogate pair."""
    return text.encode(errors="replace").decode()
